"""Inputs of over 2^31 elements, or very wide rows. Broadcast inputs take no memory."""

import math

import pytest
import torch

import fused_softmax as fs


def test_last_row_beyond_int32_elements_is_correct(device):
    row = torch.randn(32_771).to(device, torch.bfloat16)
    y = fs.softmax(row.expand(65_540, -1), 1)
    assert y.numel() > 2**31
    torch.testing.assert_close(y[-1], row.softmax(0))
    assert torch.equal(y[-1], y[0])


def test_class_count_beyond_int32_is_correct(device):
    class_count = 2**31 + 77
    x = (
        torch.zeros(1, 1, dtype=torch.bfloat16, device=device)
        .expand(1, class_count)
        .requires_grad_()
    )
    loss = fs.cross_entropy(x, torch.tensor([class_count - 2], device=device))
    assert loss.item() == pytest.approx(math.log(class_count), rel=1e-6)
    (grad,) = torch.autograd.grad(loss, x)
    assert grad[0, -3:].tolist() == [2**-31, -1, 2**-31] and grad[0, 75] == 2**-31


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="its workspace takes 16 GB")
def test_topk_and_sample_in_last_row_beyond_int32_elements():
    row = torch.randn(8200, device="cuda")
    x = row.expand(1_400_000, -1)
    assert torch.equal(fs.topk(x, 3).indices[-1], row.topk(3).indices)
    assert fs.sample(x, top_k=1).indices[-1] == row.argmax()


def test_sample_with_class_count_that_float32_rounds_up():
    samples = fs.sample(torch.zeros(1).expand(2**24 + 3), top_p=0.5)
    assert samples.log_probs.item() == pytest.approx(-math.log(2**24 + 3))


def test_topk_and_sample_above_kernel_class_limit(device):
    x = torch.randn(2, 2**20 + 77).to(device)
    x[:, [-1, 5]] = 9
    expected = x.sort(descending=True, stable=True).indices[:, :4]
    topk_result = fs.topk(x, 4)
    assert torch.equal(topk_result.indices, expected)
    torch.testing.assert_close(
        topk_result.values, x.double().softmax(1).gather(1, expected).float()
    )
    for settings in {"top_k": 1}, {"top_p": 1e-3}, {"min_p": 0.9}, {"temperature": 0.01}:
        samples = fs.sample(x, **settings)
        assert set(samples.indices.tolist()) <= {5, 2**20 + 76}
        assert samples.log_probs.tolist() == pytest.approx([-math.log(2)] * 2)
