"""Inputs and spies for the tests of the linear functions."""

import torch

from fused_softmax.linear import chunks, gradients, matmul


def make_dyadic(*shape, denominator=16):
    """Returns multiples of `1 / denominator`, whose float32 matmul is exact in any order."""
    return (torch.randn(shape) * (13 / 16 * denominator)).round() / denominator


def make_layer(token_shape=(3, 7), feature_count=16, class_count=301, dtype=torch.float32):
    """Returns `(hidden, weight, bias, target)`, with about 30% of the targets ignored."""
    shapes = (*token_shape, feature_count), (class_count, feature_count), (class_count,)
    tensors = [make_dyadic(*shape).to(dtype).requires_grad_() for shape in shapes]
    target = torch.randint(class_count, token_shape)
    return *tensors, target.masked_fill(torch.rand(token_shape) < 0.3, -100)


def record_matmuls(monkeypatch):
    """Returns a list that receives the operands `(a, b)` of each matmul in the chunk loop."""
    operands = []

    def record_matmul(out, a, b, **options):
        operands.append((a, b))
        matmul.matmul(out, a, b, **options)

    for module in chunks, gradients:
        monkeypatch.setattr(module, "matmul", record_matmul)
    return operands


def count_multiplications(operands):
    return sum(a.numel() * b.shape[1] for a, b in operands)
