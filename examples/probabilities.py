"""Plots the calibration of three classifiers' probabilities on scikit-learn's digits.

python examples/probabilities.py [reliability.png]
"""

import sys

import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.calibration import calibration_curve
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeClassifier

import fused_softmax as fs

pixels, digits = load_digits(return_X_y=True)
pixels = (pixels / 16).astype("float32")
train, held_out, test = np.split(np.random.default_rng(0).permutation(len(digits)), [400, 900])


def normalize_counts(counts, model):
    """Returns `softmax(log(counts))`, which is `counts / total`. A count of 0 stays exactly 0."""
    with np.errstate(divide="ignore"):
        probabilities = fs.special.softmax(np.log(counts), axis=1)
    np.testing.assert_allclose(probabilities, model.predict_proba(pixels[test]))
    return probabilities


def minimize_loss(parameters, compute_loss):
    optimizer = torch.optim.Adam(parameters, lr=0.03)
    for _ in range(200):
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()


knn = KNeighborsClassifier(15).fit(pixels[train], digits[train])
neighbor_indices = knn.kneighbors(pixels[test], return_distance=False)
votes = np.eye(10)[digits[train][neighbor_indices]].sum(axis=1)

tree = DecisionTreeClassifier(min_samples_leaf=8, random_state=0).fit(pixels[train], digits[train])
leaf_counts = np.zeros((tree.tree_.node_count, 10))
np.add.at(leaf_counts, (tree.apply(pixels[train]), digits[train]), 1)

torch.manual_seed(0)
x, y = torch.from_numpy(pixels), torch.from_numpy(digits)
network = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
minimize_loss(network.parameters(), lambda: fs.cross_entropy(network(x[train]), y[train]))
# The network is overconfident. A temperature that is learned on held-out images calibrates it.
logits, log_t = network(x).detach(), torch.zeros((), requires_grad=True)
minimize_loss(
    [log_t], lambda: fs.cross_entropy(logits[held_out], y[held_out], temperature=log_t.exp())
)
temperature = log_t.exp().item()

methods = {
    "15 nearest neighbors": normalize_counts(votes, knn),
    "decision tree": normalize_counts(leaf_counts[tree.apply(pixels[test])], tree),
    f"network, temperature {temperature:.2f}": fs.softmax(
        logits[test], temperature=temperature
    ).numpy(),
}
figure = Figure((5, 5), layout="constrained")
axes = figure.subplots()
axes.plot([0, 1], [0, 1], ":", color="grey")
for name, probabilities in methods.items():
    is_correct, confidence = probabilities.argmax(1) == digits[test], probabilities.max(1)
    accuracy, bin_confidence = calibration_curve(
        is_correct, confidence, n_bins=8, strategy="quantile"
    )
    axes.plot(bin_confidence, accuracy, "o-", label=name)
    print(f"{name:28} accuracy {is_correct.mean():.1%}, mean confidence {confidence.mean():.1%}")
axes.set(xlabel="confidence", ylabel="accuracy", title="Reliability")
axes.legend()
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "reliability.png")
