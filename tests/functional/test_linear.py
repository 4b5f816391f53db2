"""`linear_cross_entropy` and `linear_token_stats`, on each strategy."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import fused_softmax as fs
from fused_softmax.linear import chunks, matmul
from support import reference
from support.heads import count_multiplications, make_layer, record_matmuls
from support.reference import DTYPES, as_stats_tuple, check_function

each_strategy = pytest.mark.parametrize("chunk_size", [8, None], ids=["chunked", "save_logits"])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
@each_strategy
def test_loss(backend, dtype, reduction, chunk_size):
    hidden, projection, bias, target = make_layer(dtype=dtype)
    options = {
        "linear_bias": bias,
        "chunk_size": chunk_size,
        "reduction": reduction,
        "rounds": "forward too",
    }
    functions = fs.linear_cross_entropy, reference.linear_cross_entropy
    loss = check_function(*functions, hidden, projection, target, **options)
    assert loss.dtype == torch.promote_types(dtype, torch.float32)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("labels", ["indices", "soft", "learned"])
@each_strategy
def test_loss_options(backend, reduction, labels, chunk_size):
    hidden, projection, bias, target = make_layer(dtype=torch.float64)
    if labels != "indices":
        target = torch.rand(3, 7, 301).double().requires_grad_(labels == "learned")
    options = {
        "linear_bias": bias,
        "weight": torch.rand(301).double(),
        "temperature": (torch.rand(3, 1, 1).double() + 0.5).requires_grad_(),
        **{"label_smoothing": 0.1, "softcap": 6.0, "z_loss": 0.01},
        **{"chunk_size": chunk_size, "reduction": reduction},
    }
    functions = fs.linear_cross_entropy, reference.linear_cross_entropy
    check_function(*functions, hidden, projection, target, **options)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@each_strategy
def test_token_stats_use_float32_logits(backend, dtype, chunk_size):
    hidden, projection, bias, target = make_layer(dtype=dtype)
    options = {"linear_bias": bias, "chunk_size": chunk_size, "temperature": 0.8, "softcap": 20.0}
    functions = as_stats_tuple(fs.linear_token_stats), reference.linear_token_stats
    check_function(*functions, hidden, projection, target, rounds=True, **options)


def test_chunk_size_does_not_change_a_bfloat16_gradient(backend):
    hidden, projection, _, _ = make_layer((1,), class_count=40, dtype=torch.bfloat16)
    hidden, target = hidden.detach().expand(512, -1), torch.full((512,), 3)
    sizes = 8 if backend == "triton" else 1, 512  # an interpreted launch is slow
    losses = (fs.linear_cross_entropy(hidden, projection, target, chunk_size=n) for n in sizes)
    many_chunks, one_chunk = (torch.autograd.grad(loss, projection)[0] for loss in losses)
    torch.testing.assert_close(many_chunks, one_chunk, rtol=2**-7, atol=0)


@pytest.mark.parametrize("options", [{}, {"reduction": "none"}, {"z_loss": 1.0}], ids=str)
@pytest.mark.parametrize("chunk_size", [4, None], ids=["chunked", "save_logits"])
def test_small_float16_gradients_do_not_underflow(backend, options, chunk_size):
    hidden, projection, _, target = make_layer((8,), class_count=32_000, dtype=torch.float16)
    scale = 65_536 / 64 / (100 if "z_loss" in options else 1)  # as for a batch 64 times larger

    def compute_weight_grad(function, *tensors):
        loss = function(*tensors, target, **options).mean()
        return torch.autograd.grad(loss * scale, tensors[1])[0].double()

    def compute_unfused_loss(hidden, projection, target, **options):
        return reference.cross_entropy(F.linear(hidden, projection).double(), target, **options)

    exact = compute_weight_grad(compute_unfused_loss, hidden.double(), projection.double())
    is_non_target = ~torch.isin(torch.arange(32_000), target) & (exact.norm(dim=1) > 1e-6)
    error, unfused_error = (
        ((compute_weight_grad(f, hidden, projection) - exact).norm(dim=1) / exact.norm(dim=1))[
            is_non_target
        ].mean()
        for f in (
            functools.partial(fs.linear_cross_entropy, chunk_size=chunk_size),
            compute_unfused_loss,
        )
    )
    one_rounding = torch.finfo(torch.float16).eps / 2  # smaller errors are rounding noise
    assert error <= max(unfused_error, one_rounding) and error < 0.02


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_nan_in_ignored_tokens_does_not_change_gradients(backend, reduction):
    hidden, projection, _, target = make_layer()
    with_nan = hidden.detach().masked_fill(target[..., None] == -100, torch.nan).requires_grad_()
    expected, actual = (
        torch.autograd.grad(
            fs.linear_cross_entropy(h, projection, target, reduction=reduction).sum(),
            (h, projection),
        )
        for h in (hidden, with_nan)
    )
    assert all(map(torch.equal, expected, actual))


@pytest.mark.parametrize("token_shape", [(0,), (5,)])
def test_loss_without_non_ignored_tokens_is_nan_with_zero_gradients(backend, token_shape):
    hidden, projection, bias, target = make_layer(token_shape)
    loss = fs.linear_cross_entropy(hidden, projection, target * 0 - 100, linear_bias=bias)
    assert loss.isnan()
    assert not any(g.any() for g in torch.autograd.grad(loss, (hidden, projection, bias)))


@each_strategy
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_backward_runs_twice(backend, chunk_size, reduction, dtype):
    hidden, projection, _, target = make_layer(dtype=dtype)
    options = {"chunk_size": chunk_size, "reduction": reduction}
    loss = 3 * fs.linear_cross_entropy(hidden, projection, target, **options).sum()
    loss.backward(retain_graph=True)
    first = [hidden.grad.clone(), projection.grad.clone()]
    hidden.grad.zero_(), projection.grad.zero_()
    assert all(map(torch.equal, torch.autograd.grad(loss, (hidden, projection)), first))


@pytest.mark.parametrize("grad_mask", list(itertools.product([False, True], repeat=3)), ids=str)
@pytest.mark.parametrize("grad_mode", [True, False])
@pytest.mark.parametrize("options", [{"chunk_size": 8}, {}, {"reduction": "none"}], ids=str)
@pytest.mark.parametrize("backend", ["torch"], indirect=True)
def test_no_matmul_for_frozen_inputs_or_ignored_tokens(
    backend, monkeypatch, grad_mask, grad_mode, options
):
    *tensors, target = make_layer()
    hidden, projection, bias = (
        t.requires_grad_(requires_grad) for t, requires_grad in zip(tensors, grad_mask, strict=True)
    )
    operands = record_matmuls(monkeypatch)
    with torch.set_grad_enabled(grad_mode):
        loss = fs.linear_cross_entropy(
            hidden, projection, target, linear_bias=bias, **options
        ).sum()
    assert loss.requires_grad == (grad_mode and any(grad_mask))
    if loss.requires_grad:
        loss.backward()
    expected_mask = [requires_grad and grad_mode for requires_grad in grad_mask]
    assert [t.grad is not None for t in tensors] == expected_mask
    per_token = 301 * (16 * (1 + expected_mask[0] + expected_mask[1]) + expected_mask[2])
    assert count_multiplications(operands) == per_token * (target != -100).sum()


@pytest.mark.usefixtures("kernels")
def test_chunk_size_is_independent_of_token_count(device):
    class MaxNumelRecorder(TorchFunctionMode):
        size = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                self.size = max(self.size, result.numel())
            return result

    sizes = []
    for token_count in 8192, 81_920:
        hidden, weight = (torch.randn(n, 2).to(device).requires_grad_() for n in (token_count, 640))
        with MaxNumelRecorder() as recorder:
            fs.linear_cross_entropy(hidden, weight, torch.zeros(token_count, device=device).long())
        sizes.append(recorder.size)
    assert sizes == [640 * (1024 if device.type == "cpu" else 4096)] * 2


@each_strategy
@pytest.mark.parametrize("backend", ["numba"], indirect=True)
def test_ignored_tokens_are_masked_without_host_sync(backend, monkeypatch, chunk_size):
    """Compiled and captured GPU code zeroes those tokens instead of skipping them."""
    monkeypatch.setattr(chunks, "_can_sync_host", lambda *arguments: False)
    hidden, projection, _, target = make_layer(dtype=torch.float64)
    functions = fs.linear_cross_entropy, reference.linear_cross_entropy
    check_function(*functions, hidden, projection, target, chunk_size=chunk_size)
    check_function(
        as_stats_tuple(fs.linear_token_stats),
        reference.linear_token_stats,
        hidden,
        projection,
        target,
        chunk_size=chunk_size,
    )
    with_nan = hidden.detach().masked_fill(target[..., None] == -100, torch.nan)
    loss = fs.linear_cross_entropy(with_nan, projection, target, chunk_size=chunk_size)
    assert torch.autograd.grad(loss, projection)[0].isfinite().all()


@pytest.mark.parametrize("shape", [(90, 8, 9), (9, 8, 90), (8, 90, 9)])
def test_blocked_matmul_accumulates(monkeypatch, shape):
    monkeypatch.setattr(matmul, "MAX_TEMPORARY_NUMEL", 100)
    a, b = torch.randn(shape[:2]).half(), torch.randn(shape[1:]).half()
    out = torch.ones(shape[0], shape[2])
    matmul.matmul(out, a, b, accumulate=True)
    torch.testing.assert_close(out, 1 + a.float() @ b.float())


def test_ignored_tokens_do_not_set_the_float16_scale(backend):
    hidden, projection, _, target = make_layer(dtype=torch.float16)
    log_probs = fs.linear_token_stats(hidden, projection, target).log_probs
    upstreams = (torch.where(target == -100, size, 1.0) for size in (1.0, 1e9))
    assert torch.equal(
        *(torch.autograd.grad(log_probs, hidden, g, retain_graph=True)[0] for g in upstreams)
    )


def test_float64_soft_targets_on_a_float32_layer(backend):
    hidden, projection, _, _ = make_layer()
    soft = torch.rand(3, 7, 301).double()
    fused, expected = (
        f(hidden, projection, soft)
        for f in (fs.linear_cross_entropy, reference.linear_cross_entropy)
    )
    assert fused.dtype == expected.dtype == torch.float64
    grads = [torch.autograd.grad(loss, projection)[0] for loss in (fused, expected)]
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_weight_with_output_features(backend, reduction):
    def compute_unfused_loss(hidden, projection, target, linear_bias, **options):
        logits = torch.einsum("nf,cdf->ncd", hidden, projection) + linear_bias
        return F.cross_entropy(logits, target, **options)

    hidden, projection, bias = (
        torch.randn(shape).double().requires_grad_() for shape in [(4, 3), (5, 2, 3), (5, 2)]
    )
    options = {"linear_bias": bias, "ignore_index": 1, "reduction": reduction}
    check_function(
        fs.linear_cross_entropy,
        compute_unfused_loss,
        hidden,
        projection,
        torch.randint(5, (4, 2)),
        **options,
    )


def test_checkpoint_recomputes_outside_the_forced_backend():
    hidden, projection, _, target = make_layer()
    with fs.backend("torch"):
        loss = checkpoint(fs.linear_cross_entropy, hidden, projection, target, use_reentrant=False)
    expected = reference.linear_cross_entropy(hidden, projection, target)
    torch.testing.assert_close(*(torch.autograd.grad(t, projection) for t in (loss, expected)))


@pytest.mark.parametrize("backend", ["torch"], indirect=True)
def test_float16_weight_under_bfloat16_autocast(backend):
    hidden, projection, _, target = make_layer(dtype=torch.float16)
    with torch.autocast("cpu", torch.bfloat16):
        loss = fs.linear_cross_entropy(hidden, projection, target)
    (grad,) = torch.autograd.grad(loss, projection)
    exact = reference.linear_cross_entropy(hidden.double(), projection.double(), target)
    (expected,) = torch.autograd.grad(exact, projection)
    unfused = F.cross_entropy(F.linear(hidden.bfloat16(), projection.bfloat16()).mT, target)
    assert grad.dtype == torch.float16
    error, unfused_error = (
        (g - expected).norm() for g in (grad, *torch.autograd.grad(unfused, projection))
    )
    assert error <= 2 * unfused_error
