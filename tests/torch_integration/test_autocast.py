"""Mixed precision."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fused_softmax as fs
from support.functions import FUNCTIONS, compute_value_and_grads, make_arguments


@pytest.mark.usefixtures("kernels")
def test_autocast_matches_pytorch_dtypes_without_float32_copy(device):
    x, w, t = make_arguments(device, dtype=torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        logits = F.linear(x, w)
        for name in "softmax", "log_softmax", "logsumexp", "loss", "softmax_with_loss":
            assert_close(*(f(logits, w, t) for f in FUNCTIONS[name]), rtol=0.02, atol=0.02)
        loss = fs.cross_entropy(logits, t)
        assert loss.grad_fn.saved_tensors[0].dtype == torch.bfloat16
        actual = compute_value_and_grads(fs.linear_cross_entropy, x, w, t)
        expected = compute_value_and_grads(
            lambda x, w, t: F.cross_entropy(F.linear(x, w), t), x, w, t
        )
    assert_close(actual, expected, rtol=0.02, atol=0.005)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("chunk_size", [2, None])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_linear_gradients_of_float32_weights_match_under_autocast(device, chunk_size, dtype):
    x, w, t = make_arguments(device, dtype=torch.float32)
    with torch.autocast(device.type, dtype):
        loss = fs.linear_cross_entropy(x, w, t, chunk_size=chunk_size)
    actual, expected = (torch.autograd.grad(f, (x, w)) for f in (loss, F.cross_entropy(x @ w.T, t)))
    assert_close(actual, expected, rtol=0, atol=2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("is_linear", [False, True])
def test_grad_scaler_backs_off_and_then_steps(device, is_linear):
    x, w, t = make_arguments(device, dtype=torch.float32)
    x = x.detach().half().requires_grad_()
    expected = torch.autograd.grad(F.cross_entropy(F.linear(x.float(), w), t), w)[0]
    scaler, optimizer = torch.amp.GradScaler(device.type, 2.0**24), torch.optim.SGD([w], lr=1)
    initial_weight, gate = w.detach().clone(), torch.ones((), device=device, requires_grad=True)
    optimizer.add_param_group({"params": [gate]})
    while torch.equal(w, initial_weight) and scaler.get_scale() > 1:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16):
            h = x * gate
            loss = (
                fs.linear_cross_entropy(h, w, t)
                if is_linear
                else fs.cross_entropy(F.linear(h, w), t)
            )
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2**24
    assert_close(initial_weight - w, expected, rtol=0.01, atol=0.002)
