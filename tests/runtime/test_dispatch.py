"""Selection of the backend and of the dispatch path."""

import torch
from torch.testing import assert_close

import fused_softmax as fs
from support.functions import make_arguments


def test_backward_uses_backend_of_forward(launches):
    with fs.backend("torch"):
        loss = fs.cross_entropy(*make_arguments("cpu")[::2])
    loss.backward()
    assert launches == [("reference", "row_stats_forward"), ("reference", "row_stats_backward")]


def test_tensor_subclass_and_negative_bit_are_respected():
    class TensorSubclass(torch.Tensor):
        pass

    x = torch.randn(300, 300)
    assert type(fs.softmax(x.as_subclass(TensorSubclass), 1)) is TensorSubclass
    assert_close(fs.softmax(torch.complex(x, x).conj().imag, 1), (-x).softmax(1))


def test_only_small_softmax_without_options_falls_back_to_pytorch(launches):
    x = torch.randn(32, 10)
    fs.softmax(x), fs.log_softmax(x)
    assert not launches
    fs.softmax(x, temperature=2.0), fs.log_softmax(x.bfloat16()), fs.softmax(x.repeat(100, 1))
    assert launches == [("cpu", "softmax_forward")] * 3
