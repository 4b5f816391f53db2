"""Trains a digit classifier with the fused loss and with PyTorch's, then times softmax."""

import statistics
import timeit

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import fused_softmax as fs

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
pixels, digits = load_digits(return_X_y=True)
x, x_test, y, y_test = (
    torch.tensor(part, device=device)
    for part in train_test_split((pixels / 16).astype("float32"), digits, random_state=0)
)


def compute_pytorch_output(logits, target):
    return logits.softmax(1), F.cross_entropy(logits, target)


def train_classifier(output_layer):
    """Returns the trained model's probabilities for the test images."""
    torch.manual_seed(0)
    layers = torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10)
    model = torch.nn.Sequential(*layers).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(200):
        _, loss = output_layer(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    with torch.no_grad():
        return output_layer(model(x_test), y_test)[0]


def measure_speedup(logits):
    def measure_seconds(softmax):
        def run_batch():
            for _ in range(5):
                softmax(logits, 1)
            torch.get_device_module(device).synchronize()

        return timeit.timeit(run_batch, number=1)

    return statistics.median(
        measure_seconds(torch.softmax) / measure_seconds(fs.softmax) for _ in range(9)
    )


def compute_accuracy(probabilities):
    return (probabilities.argmax(1) == y_test).float().mean().item()


def main():
    fused_probs, torch_probs = (
        train_classifier(fs.softmax_with_cross_entropy),
        train_classifier(compute_pytorch_output),
    )
    accuracies = compute_accuracy(fused_probs), compute_accuracy(torch_probs)
    print("Test accuracy: {:.1%} with fused_softmax, {:.1%} with PyTorch\n".format(*accuracies))
    for probabilities, digit in zip(fused_probs[:5], y_test, strict=False):
        values, classes = probabilities.topk(2)
        predictions = ", ".join(f"{c} at {p:.4f}" for p, c in zip(values, classes, strict=True))
        print(f"Digit {digit}: {predictions}")

    print(f"\nSpeedup over torch.softmax on this {device.type.upper()}, float32, classes in dim 1")
    for shape in (100_000, 10), (1000, 1000), (256, 50_257), (1, 128_256), (8, 21, 128, 128):
        print(f"{shape!s:>20}  {measure_speedup(torch.randn(shape, device=device)):5.1f}x")


if __name__ == "__main__":
    main()
