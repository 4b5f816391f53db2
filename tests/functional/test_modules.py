"""The modules, compared with their `torch.nn` counterparts."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fused_softmax as fs

CASES = {
    "Softmax": ((1,), {}),
    "LogSoftmax": ((), {"dim": 0}),
    "CrossEntropyLoss": ((torch.ones(8),), {"label_smoothing": 0.1, "ignore_index": 2}),
    "LinearCrossEntropyLoss": ((8, 5), {"bias": True, "weight": torch.ones(5), "reduction": "sum"}),
    "LinearCrossEntropyLoss, K-dimensional": ((8, 5), {"out_features": (3,)}),
}


@pytest.mark.parametrize("case", CASES)
def test_module_is_interchangeable_with_torch_nn_counterpart(case):
    name, (args, kwargs) = case.split(",")[0], copy.deepcopy(CASES[case])
    if not hasattr(nn, name):
        pytest.skip(f"this PyTorch has no {name}")
    fused_module, torch_module = (
        getattr(fs, name)(*args, **kwargs),
        getattr(nn, name)(*args, **kwargs),
    )
    assert isinstance(fused_module, type(torch_module)) or name == "LinearCrossEntropyLoss"
    state = {key: torch.rand_like(t) for key, t in torch_module.state_dict().items()}
    torch_module.load_state_dict(state)
    fused_module.load_state_dict(copy.deepcopy(state))
    target = torch.randint(5, (6, *kwargs.get("out_features", ())))
    inputs = (torch.randn(6, 8), target) if "Loss" in name else (torch.randn(6, 8),)
    for module in (
        fused_module,
        copy.deepcopy(fused_module),
        pickle.loads(pickle.dumps(fused_module)),
    ):
        assert_close(module(*inputs), torch_module(*inputs))
    compiled = torch.compile(fused_module, fullgraph=True, backend="aot_eager")
    assert_close(compiled(*inputs), torch_module(*inputs))
    assert_close(torch.export.export(fused_module, inputs).module()(*inputs), torch_module(*inputs))


def test_linear_hooks_run_with_out_features():
    loss = fs.LinearCrossEntropyLoss(8, 5, out_features=(3,))
    loss.linear.register_forward_hook(lambda module, inputs, logits: logits * 0)
    assert_close(loss(torch.randn(6, 8), torch.randint(5, (6, 3))), torch.tensor(5.0).log())


def test_state_dict_has_pytorch_keys_and_learned_temperature():
    assert not fs.Softmax(temperature=torch.tensor(2.0)).state_dict()
    assert list(fs.Softmax(temperature=nn.Parameter(torch.ones(()))).state_dict()) == [
        "temperature"
    ]
    head = fs.LinearCrossEntropyLoss(8, 5, bias=True, weight=torch.ones(5))
    assert list(head.state_dict()) == ["weight", "linear.weight", "linear.bias"]


def test_repr_shows_options():
    assert repr(fs.Softmax(1, temperature=2)) == "Softmax(dim=1, temperature=2.0)"
    assert "softcap=30.0, z_loss=0.0" in repr(fs.CrossEntropyLoss(softcap=30))
    assert "chunk_size=64" in repr(fs.LinearCrossEntropyLoss(8, 5, chunk_size=64))


class Attention(nn.Module):
    def __init__(self, library):
        super().__init__()
        self.embed, self.qkv, self.head = nn.Embedding(20, 32), nn.Linear(32, 96), nn.Linear(32, 20)
        self.softmax, self.loss = library.Softmax(-1), library.CrossEntropyLoss()

    def forward(self, tokens, labels):
        x = self.embed(tokens)
        q, k, v = self.qkv(x).chunk(3, -1)
        return self.loss(self.head(x + self.softmax(q @ k.mT / 32**0.5) @ v).mT, labels)


@pytest.mark.parametrize("compiled", [False, True])
def test_training_matches_pytorch_loss_curve(device, launches, compiled):
    tokens = torch.randint(20, (32, 24)).to(device)
    labels = tokens.amin(1, keepdim=True).add(tokens) % 20

    def train_model(library, compile=False):
        torch.manual_seed(1)
        model = Attention(library).to(device)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        step, losses = torch.compile(model, fullgraph=True, disable=not compile), []
        for _ in range(30):
            optimizer.zero_grad()
            losses.append(step(tokens, labels))
            losses[-1].backward()
            optimizer.step()
        return torch.stack(losses)

    with fs.backend("triton" if device.type == "cuda" else "numba"):
        fused_losses = train_model(fs, compiled)
    assert len(launches) == 4 * 30 and fused_losses[-1] < fused_losses[0] / 2
    assert_close(fused_losses, train_model(nn), rtol=1e-4, atol=0)
