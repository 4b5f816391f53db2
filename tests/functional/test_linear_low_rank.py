"""`low_rank=` on the linear functions. See also torch_integration/ and dtensor/."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fused_softmax as fs
from fused_softmax.linear import chunks, matmul
from support import reference
from support.heads import count_multiplications, make_dyadic, make_layer, record_matmuls
from support.reference import DTYPES, as_stats_tuple, check_function

RANK = 4
LOSSES = fs.linear_cross_entropy, reference.linear_cross_entropy
STATS = as_stats_tuple(fs.linear_token_stats), reference.linear_token_stats
STRATEGIES = {
    "save_logits": {},
    "save_grads": {"chunk_size": 8},
    "recompute_logits": {"chunk_size": 8, "reduction": "none"},
}
each_strategy = pytest.mark.parametrize("options", STRATEGIES.values(), ids=STRATEGIES)
each_dtype_pair = pytest.mark.parametrize(
    ("dtype", "pair_dtype"),
    [*zip(DTYPES, DTYPES, strict=True), *itertools.product(DTYPES[1:3], [torch.float32])],
    ids=str,
)
# The pair changes only the matmuls, which all backends share.
on_torch_backend = pytest.mark.parametrize("backend", ["torch"], indirect=True)


def make_inputs(dtype=torch.float32, pair_dtype=None, **sizes):
    """Returns `(hidden, weight, low_rank_input, low_rank_weight, target)`.

    The pair's values have more bits than bfloat16, so that a cast to it changes the result.
    """
    hidden, weight, _, target = make_layer(dtype=dtype, **sizes)
    pair = [make_dyadic(*t.shape[:-1], RANK, denominator=256) for t in (hidden, weight)]
    return hidden, weight, *[t.to(pair_dtype or dtype).requires_grad_() for t in pair], target


def bind_pair(function, **options):
    """Returns `function` with the parameters of `make_inputs`."""
    return lambda h, w, a, b, target, **more: function(
        h, w, target, low_rank=(a, b), **options, **more
    )


def compute_loss_and_grads(function, inputs):
    loss = function(*inputs).sum()
    return loss, *torch.autograd.grad(3 * loss, [t for t in inputs if t.requires_grad])


@each_strategy
def test_loss_with_every_option(backend, options):
    keywords = {
        "linear_bias": torch.randn(301).double().requires_grad_(),
        "weight": torch.rand(301).double(),
        "temperature": (torch.rand(3, 1, 1).double() + 0.5).requires_grad_(),
        **{"label_smoothing": 0.1, "softcap": 6.0, "z_loss": 0.01},
    }
    check_function(*map(bind_pair, LOSSES), *make_inputs(torch.float64), **keywords, **options)


@on_torch_backend
@each_strategy
@each_dtype_pair
def test_loss_dtypes(backend, options, dtype, pair_dtype):
    inputs = make_inputs(dtype, pair_dtype)
    check_function(*map(bind_pair, LOSSES), *inputs, rounds="forward too", **options)


@on_torch_backend
@pytest.mark.parametrize("chunk_size", [8, None])
@each_dtype_pair
def test_token_stats_round_neither_logits_nor_pair(backend, chunk_size, dtype, pair_dtype):
    inputs = make_inputs(dtype, pair_dtype)
    check_function(*map(bind_pair, STATS), *inputs, rounds=True, chunk_size=chunk_size)


@pytest.mark.parametrize("path", ["unfused", "chunked", "compiled", "decomposed"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_float32_pair_on_a_16_bit_layer_matches_peft(monkeypatch, path, dtype):
    monkeypatch.setattr(matmul, "MAX_TEMPORARY_NUMEL", 500)
    *tensors, target = inputs = make_inputs(dtype, torch.float32)
    function = bind_pair(fs.linear_cross_entropy, chunk_size=None if path == "unfused" else 8)
    if path == "decomposed":
        grads, loss = torch.func.grad_and_value(function, (0, 1, 2, 3))(*inputs)
    else:
        function = torch.compile(
            function, fullgraph=True, backend="aot_eager", disable=path != "compiled"
        )
        loss = function(*inputs)
        grads = torch.autograd.grad(loss, tensors)
    logits = reference.compute_head_logits(*tensors[:2], low_rank=tensors[2:])
    expected = F.cross_entropy(logits.float().flatten(0, 1), target.flatten())
    assert_close(loss, expected)
    for t, grad, other in zip(tensors, grads, torch.autograd.grad(expected, tensors), strict=True):
        assert grad.dtype == t.dtype
        # Each side rounds the logits' gradient and the result to `dtype`.
        assert (grad - other).norm() <= 2 * torch.finfo(dtype).eps * other.norm()


@on_torch_backend
@each_strategy
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_casts_the_pair_as_it_casts_the_layer(backend, options, dtype):
    *tensors, target = make_inputs()
    tensors[2] = tensors[2].to(dtype)  # the output of `lora_A` under autocast
    function = bind_pair(fs.linear_cross_entropy, **options)
    with torch.autocast("cpu", dtype):
        loss = function(*tensors, target).sum()
    grads = torch.autograd.grad(3 * loss, tensors)
    expected = compute_loss_and_grads(function, [*(t.to(dtype) for t in tensors), target])
    assert torch.equal(loss, expected[0])
    for t, grad, other in zip(tensors, grads, expected[1:], strict=True):
        assert grad.dtype == t.dtype
        assert (grad - other).norm() <= torch.finfo(dtype).eps * other.norm()


@on_torch_backend
def test_float16_loss_scale_accounts_for_the_pair(backend):
    """The pair alone makes the logsumexp, and so the z-loss's gradient, large."""
    hidden, weight, low_rank_input, low_rank_weight, target = make_inputs(torch.float16)
    inputs = hidden / 64, weight, low_rank_input * 16, low_rank_weight, target
    functions = [bind_pair(f, z_loss=1.0, chunk_size=8) for f in LOSSES]
    check_function(*functions, *inputs, rounds="forward too")


@on_torch_backend
@each_strategy
@pytest.mark.parametrize("can_sync_host", [True, False])
def test_nan_in_ignored_tokens_changes_nothing(backend, monkeypatch, options, can_sync_host):
    monkeypatch.setattr(chunks, "_can_sync_host", lambda *arguments: can_sync_host)
    hidden, _, low_rank_input, _, target = inputs = make_inputs()
    function = bind_pair(fs.linear_cross_entropy, **options)
    expected = compute_loss_and_grads(function, inputs)
    hidden.data[target == -100] = low_rank_input.data[target == -100] = torch.nan
    assert all(map(torch.equal, compute_loss_and_grads(function, inputs), expected))
    decomposed = torch.func.grad(lambda *a: 3 * function(*a).sum(), (0, 1, 2, 3))(*inputs)
    assert_close(decomposed, expected[1:], rtol=1e-4, atol=1e-4)


@on_torch_backend
@each_strategy
@pytest.mark.parametrize("grad_mask", list(itertools.product([False, True], repeat=4)), ids=str)
def test_frozen_inputs_cost_no_matmul_and_no_copy(backend, monkeypatch, options, grad_mask):
    *tensors, target = inputs = make_inputs(torch.float64)
    for t, requires_grad in zip(tensors, grad_mask, strict=True):
        t.requires_grad_(requires_grad)
    operands = record_matmuls(monkeypatch)
    check_function(*map(bind_pair, LOSSES), *inputs, **options)

    forward_count = 2 if options.get("reduction") == "none" and any(grad_mask) else 1
    sizes = 16, 16, RANK, RANK
    per_logit = forward_count * (16 + RANK) + sum(itertools.compress(sizes, grad_mask))
    assert count_multiplications(operands) == per_logit * 301 * (target != -100).sum()
    weights = {b.data_ptr() for _, b in operands if b.numel() == tensors[1].numel()}
    assert weights == {tensors[1].data_ptr()}


@on_torch_backend
@each_strategy
def test_second_backward_pass_repeats_the_first(backend, options):
    *tensors, target = make_inputs()
    loss = 3 * bind_pair(fs.linear_cross_entropy, **options)(*tensors, target).sum()
    first, second = (torch.autograd.grad(loss, tensors, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


@on_torch_backend
@pytest.mark.parametrize("chunk_size", [2, None])
def test_token_stats_double_backward_with_multiple_targets(backend, chunk_size):
    *tensors, target = make_inputs(torch.float64, token_shape=(5,), feature_count=2, class_count=3)
    targets = torch.stack([target, target.roll(1)], 1)
    function = bind_pair(STATS[0], chunk_size=chunk_size)
    check_function(function, bind_pair(STATS[1]), *tensors, targets)
    assert torch.autograd.gradgradcheck(
        lambda *t: function(*t, targets)[:2], tensors, fast_mode=True
    )


@on_torch_backend
def test_weight_with_output_features(backend):
    shapes = (4, 3), (5, 2, 3), (4, RANK), (5, 2, RANK)
    tensors = [torch.randn(shape).double().requires_grad_() for shape in shapes]

    def compute_loss(h, w, a, b, target):
        multiply = functools.partial(torch.einsum, "nf,cdf->ncd")
        return F.cross_entropy(multiply(h, w) + multiply(a, b), target)

    check_function(bind_pair(LOSSES[0]), compute_loss, *tensors, torch.randint(5, (4, 2)))


A, B = torch.zeros(6, 2), torch.zeros(5, 2)
BAD_PAIRS = [
    (TypeError, "low_rank must be a pair.*got Tensor", A),
    (TypeError, "got tuple of length 3", (A, B, B)),
    (TypeError, "low_rank_weight must be a Tensor, got NoneType", (A, None)),
    (RuntimeError, r"low_rank_input must have shape \(6, rank\), got \(5, 2\)", (B, A)),
    (RuntimeError, r"low_rank_input must have shape \(6, rank\), got \(2,\)", (A[0], B)),
    (RuntimeError, r"low_rank_weight must have shape \(5, rank\), got \(2, 5\)", (A, B.T)),
    (RuntimeError, r"same rank.*\(6, 2\) and \(5, 1\)", (A, B[:, :1])),
    (RuntimeError, "low_rank_weight must be on input's device", (A, B.to("meta"))),
    (RuntimeError, "or both be float32, got torch.bfloat16 and torch.float32", (A.bfloat16(), B)),
    (RuntimeError, "dtype, torch.bfloat16.*got torch.float16", (A.half(), B.half())),
    (RuntimeError, "got torch.float64 and torch.float64", (A.double(), B.double())),
    (RuntimeError, "got torch.int64 and torch.int64", (A.long(), B.long())),
]


@pytest.mark.parametrize("function", [fs.linear_cross_entropy, fs.linear_token_stats])
@pytest.mark.parametrize(("error", "message", "low_rank"), BAD_PAIRS)
def test_invalid_pair_raises(function, error, message, low_rank):
    hidden, weight = torch.zeros(6, 3).bfloat16(), torch.zeros(5, 3).bfloat16()
    with pytest.raises(error, match=message):
        function(hidden, weight, torch.zeros(6).long(), low_rank=low_rank)
