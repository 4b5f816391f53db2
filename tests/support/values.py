"""Constants and assertions for tests with known expected values."""

import torch
from torch import tensor

X, T = [[1.0, 2, 3], [1, 0, -1]], [2, 1]


def assert_values_close(actual, expected, rtol=2e-6):
    expected = torch.as_tensor(expected, dtype=torch.float64).expand(actual.shape)
    torch.testing.assert_close(
        actual.detach().double(), expected, rtol=rtol, atol=0, equal_nan=True
    )


def make_leaf(values):
    return tensor(values, requires_grad=True)


def compute_gradient(result, x, upstream=None):
    return torch.autograd.grad(result, x, upstream, retain_graph=True)[0]
