"""A call cache hit skips validation, and returns the same results as a miss."""

import functools
import gc
import itertools
import weakref
from math import inf, nan

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fused_softmax as fs
from fused_softmax.runtime import call_cache
from support import reference
from support.reference import make_logits

pytestmark = pytest.mark.parametrize("backend", ["numba", "triton"], indirect=True)


def make_input():
    return make_logits(6, 6).double().requires_grad_()


def make_target():
    return torch.tensor([0, 2, -100, 1, 2, 4])


def make_mask():
    return torch.tensor([True, False, True, True, False, True])


def make_temperatures():
    return torch.linspace(0.5, 2, 6, dtype=torch.float64)[:, None]


def compute_masked_softmax(library, x, mask, temperature=2.0):
    return library.softmax(x, 1, temperature=temperature, mask=mask)


def compute_log_probs(library, x):
    stats = library.token_stats(x, make_target(), temperature=make_temperatures())
    return stats.log_probs if library is fs else stats[0]


# Each takes `fs` or `reference`, and launches one kernel in forward and one in backward.
CALLS = {
    "attention": lambda m, x: compute_masked_softmax(m, x, torch.arange(x.shape[1]) != 1),
    "softmax": lambda m, x: m.softmax(x, 1),
    "log_softmax": lambda m, x: m.log_softmax(x, 0),
    "bias": lambda m, x: m.softmax(x, 1, bias=torch.arange(x.shape[1]).double()),
    "mean": lambda m, x: m.cross_entropy(x, make_target()),
    "sum": lambda m, x: m.cross_entropy(x, make_target(), reduction="sum"),
    "none": lambda m, x: m.cross_entropy(
        x, make_target().abs() % 5, ignore_index=2, reduction="none"
    ),
    "smoothing": lambda m, x: m.cross_entropy(x, make_target(), label_smoothing=0.1, z_loss=0.01),
    "soft": lambda m, x: m.cross_entropy(x, torch.ones(x.shape, dtype=x.dtype).tril()),
    "logsumexp": lambda m, x: (fs if m is fs else torch).logsumexp(x, 1),
    "token_stats": compute_log_probs,
    "divergence": lambda m, x: m.divergence(x, torch.ones(x.shape).tril().double(), beta=1),
}


def run_with_gradient(call, library, x, **options):
    y = call(library, x)
    return y, *torch.autograd.grad(y, x, y.detach().cos(), **options)


@pytest.fixture
def hits(monkeypatch, backend):
    """Records one entry per cache hit, and makes a call cacheable on its first occurrence."""
    results, make_guard, get_candidates = (
        [],
        call_cache.make_tensor_guard,
        call_cache._get_candidates,
    )

    def get_repeated_candidates(key):
        get_candidates(key)
        return get_candidates(key)

    def make_recording_guard(tensors):
        matches = make_guard(tensors)
        return lambda *others: matches(*others) and not results.append(True)

    monkeypatch.setattr(call_cache, "make_tensor_guard", make_recording_guard)
    monkeypatch.setattr(call_cache, "_get_candidates", get_repeated_candidates)
    return results


@pytest.fixture(params=CALLS)
def call(request, hits):
    """One of `CALLS`, with its forward and backward already cached."""
    for _ in range(2):
        run_with_gradient(CALLS[request.param], fs, make_input())
    assert len(hits) == 2
    hits.clear()
    return CALLS[request.param]


@pytest.mark.parametrize("name", CALLS)
def test_hit_is_bitwise_equal_to_miss(hits, launches, name):
    x = make_input()
    first, *later = (run_with_gradient(CALLS[name], fs, x) for _ in range(3))
    assert_close(first, run_with_gradient(CALLS[name], reference, x))
    assert_close(later, [first] * 2, rtol=0, atol=0)
    with torch.no_grad():  # a broadcast argument is now passed without a view
        assert_close(CALLS[name](fs, x), first[0], rtol=0, atol=0)
    assert (len(hits), len(launches)) == (5, 7)


def test_same_shape_with_other_layouts_matches_reference(call):
    x = make_input()
    for other in [
        x.T,
        make_logits(37).double()[1:].view(6, 6).requires_grad_(),
        torch._neg_view(x),
        x,
    ] * 2:
        assert_close(run_with_gradient(call, fs, other), run_with_gradient(call, reference, other))
    for grad in [torch.randn(6, 6).double().T, torch.ones(()).double().expand(6, 6)] * 2:
        grads = [torch.autograd.grad((call(m, x) * grad).sum(), x) for m in (fs, reference)]
        assert_close(*grads)


def test_other_masks_and_temperatures_match_reference(hits):
    x, row, square = make_input(), make_mask(), torch.ones(6, 6, dtype=torch.bool).tril()
    masks = row, ~row, row.repeat(2)[1:7], row.repeat_interleave(2)[::2], square, square.T
    temperatures = 1.0, 0.5, 2, make_temperatures(), make_temperatures()[2, 0]
    for mask, temperature in list(itertools.product(masks, temperatures)) * 2:
        call = functools.partial(compute_masked_softmax, mask=mask, temperature=temperature)
        assert_close(run_with_gradient(call, fs, x), run_with_gradient(call, reference, x))
    assert hits


def test_cache_key_distinguishes_temperature_from_bias(hits):
    x, values = make_input(), make_temperatures()
    for name in ["temperature", "bias"] * 2:
        assert_close(*(m.softmax(x, 1, **{name: values}) for m in (fs, reference)))
    assert len(hits) == 2


def test_broadcast_arguments_get_their_gradients(hits):
    x, bias = make_input(), torch.randn(6).double().requires_grad_()
    temperature = make_temperatures().requires_grad_()
    for _ in range(2):
        ys = [m.softmax(x, 1, temperature=temperature, bias=bias) for m in (fs, reference)]
        assert_close(*(torch.autograd.grad(y.sin().sum(), (x, temperature, bias)) for y in ys))
    assert len(hits) == 2


def test_converted_and_repeated_arguments_are_read_at_every_call(hits):
    x, temperature, dim = make_input(), make_temperatures().half(), torch.tensor(0, device="cpu")
    for _ in range(2):
        expected = reference.softmax(x, 1, temperature=temperature.double())
        assert_close(fs.softmax(x, 1, temperature=temperature), expected)
        assert_close(fs.softmax(x, dim), x.softmax(int(dim)))
        assert_close(fs.softmax(x, 1, bias=x), (2 * x).softmax(1))
        temperature *= 2
        dim += 1
    assert not hits


def test_invalid_masks_and_options_raise_after_hit(hits):
    x, mask, freed = make_input(), make_mask(), make_mask()
    freed.untyped_storage().resize_(2)
    for error, message, options in [
        (RuntimeError, "must broadcast", {"mask": mask[1:]}),
        (RuntimeError, "must be boolean", {"mask": mask.byte()}),
        (RuntimeError, "device", {"mask": mask.to("meta")}),
        (RuntimeError, "storage", {"mask": freed}),
        (NotImplementedError, "dense", {"mask": mask.to_sparse()}),
        (NotImplementedError, "dense", {"mask": torch.nested.nested_tensor([mask, mask])}),
        (TypeError, "must be a Tensor", {"mask": np.ones(6, bool)}),
        (ValueError, "positive", {"temperature": 0.0}),
        (ValueError, "positive", {"temperature": nan}),
        (TypeError, "dim must be an integer", {"dim": True}),
        (TypeError, "dim must be an integer", {"dim": 1.0}),
        (TypeError, "dim must be an integer", {"dim": [1]}),
    ] * 2:
        fs.softmax(x, dim=1, mask=mask)
        with pytest.raises(error, match=message):
            fs.softmax(x, **{"dim": 1, "mask": mask} | options)
    assert hits


def test_integer_option_does_not_match_an_equal_float(hits):
    x, target = make_input(), make_target()
    for function, options in [
        (functools.partial(fs.cross_entropy, x, target), {"dim": 1, "ignore_index": -100}),
        (functools.partial(fs.token_stats, x, target), {"ignore_index": -100}),
        (functools.partial(fs.divergence, x, x.detach()), {"dim": 1}),
        (functools.partial(fs.logsumexp, x), {"dim": 1}),
        (functools.partial(fs.topk, x), {"k": 2, "dim": 1}),
        (functools.partial(fs.sample, x), {"top_k": 2}),
    ]:
        function(**options), function(**options)
        assert hits.pop()
        for name, value in options.items():
            with pytest.raises(TypeError, match=f"{name} must be an integer"):
                function(**options | {name: float(value)})


def test_beta_of_1_in_any_type_is_the_reverse_kl(hits):
    x, teacher = make_input(), make_input()
    for beta in [1.0, 1, True, np.float64(1), np.float32(1)] * 2:
        assert_close(fs.divergence(x, teacher, beta=beta), reference.divergence(teacher, x))
    assert hits


def test_mask_applies_to_0_dim_input(hits):
    for mask in [torch.tensor([True]), torch.tensor(False)] * 2:
        assert_close(fs.softmax(torch.tensor(2.0), 0, mask=mask), mask.sum().float())


def test_mask_changed_before_backward_raises(hits):
    for _ in range(2):
        y = compute_masked_softmax(fs, make_input(), mask := make_mask())
    assert hits
    mask.logical_not_()
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


def test_out_is_checked_at_every_call(hits):
    x = make_input().detach()
    expected = x.softmax(1)
    for out in torch.empty_like(x), torch.empty_like(x), torch.empty_like(x).T, x.new_empty(0), x:
        assert fs.softmax(x, 1, out=out) is out
        assert_close(out, expected)
    assert len(hits) == 4


def test_pytorch_modes_bypass_cache(call, hits):
    x = make_input()
    with FlopCounterMode(display=False):
        assert_close(run_with_gradient(call, fs, x), run_with_gradient(call, reference, x))
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert isinstance(call(fs, x), FakeTensor)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.randn_like(x))
        assert_close(*(forward_ad.unpack_dual(call(m, dual)).tangent for m in (fs, reference)))
    batched = torch.vmap(lambda factor: factor * call(fs, x))(x.new_ones(1))
    assert_close(batched[0], call(reference, x))
    with fs.backend("torch"):
        for _ in range(2):
            run_with_gradient(call, fs, x)
    assert not hits


def test_second_derivatives_and_checkpoints_match_reference(call):
    x = make_input()

    def compute_second_derivative(library):
        _, grad = run_with_gradient(call, library, x, create_graph=True)
        return torch.autograd.grad(grad.sin().sum(), x)

    assert_close(compute_second_derivative(fs), compute_second_derivative(reference))
    results = run_with_gradient(lambda m, x: checkpoint(call, m, x, use_reentrant=False), fs, x)
    assert_close(results, run_with_gradient(call, reference, x))


@pytest.mark.parametrize("name", CALLS)
def test_checkpoint_matches_when_only_recomputation_hits(hits, backend, name):
    x, device = make_input(), torch.get_default_device()

    def run_block(x):  # a GPU's backward has its own thread
        with fs.backend(backend), device:
            return CALLS[name](fs, x)

    results = run_with_gradient(lambda _, x: checkpoint(run_block, x, use_reentrant=False), fs, x)
    assert_close(results, run_with_gradient(CALLS[name], reference, x))
    assert hits


def test_compiled_autograd_has_no_graph_break(call):
    torch.compiler.reset()
    x = make_input()
    total = call(fs, x).sin().sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        total.backward()
    assert_close(x.grad, *torch.autograd.grad(call(reference, x).sin().sum(), x))


@pytest.mark.parametrize("name", ["softmax", "attention", "mean", "smoothing", "logsumexp"])
def test_freed_or_reshaped_tensors_raise(hits, name):
    def free_storage(t):
        t.untyped_storage().resize_(8)

    def add_class(t):
        t.data = t.new_zeros(6, 7)

    call = CALLS[name]
    for class_count in 6, 7:
        run_with_gradient(call, fs, make_logits(6, class_count).double().requires_grad_())
    for change in free_storage, add_class:
        x = make_input()
        y = call(fs, x)
        grad = torch.ones_like(y)
        change(y.grad_fn.saved_tensors[0] if change is free_storage or y.ndim < 2 else grad)
        with pytest.raises(RuntimeError):
            torch.autograd.grad(y, x, grad)
    free_storage(x := make_input())
    with pytest.raises(RuntimeError, match="storage"):
        call(fs, x)
    assert hits


@pytest.mark.parametrize("k", [0, 1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_cached_topk_matches_differentiable_topk(hits, k, dtype):
    x = make_logits(8, 21, dtype=dtype)
    x[0], x[1], x[2, 5], x[3, 7], x[4, 2:], x[5, 9:] = 1, -inf, nan, inf, -inf, 50
    for options in {}, {"log": True}, {"temperature": 0.3}, {"mask": torch.arange(21) % 3 > 0}:
        expected = fs.topk(x.clone().requires_grad_(), k, **options)
        first, *later = (fs.topk(x, k, **options) for _ in range(3))
        assert_close(first, expected, equal_nan=True)
        assert_close(later, [first] * 2, rtol=0, atol=0, equal_nan=True)
    assert bool(hits) == bool(k)
    assert_close(torch.vmap(lambda row: fs.topk(row, k))(x[5:]), fs.topk(x[5:], k))


def test_cached_sample_is_reproducible_from_seed(hits):
    x, samples = make_logits(6, 50), []
    settings = {
        "top_k": torch.tensor(9),
        "top_p": torch.linspace(0.5, 1, 6)[:, None],
        "min_p": 0.01,
    }
    for seed in 0, 0, 1:
        torch.manual_seed(seed)
        samples.append(fs.sample(x, temperature=5.0, mask=torch.arange(50) > 3, **settings))
    assert_close(samples[0], samples[1], rtol=0, atol=0)
    assert not torch.equal(samples[1].indices, samples[2].indices)
    assert len(hits) == 2


def test_invalid_targets_raise_after_hit(hits, backend):
    x, target = make_input(), make_target()
    for error, invalid_target in (
        [
            *[(IndexError, target + 2)] * (backend == "numba"),  # Triton asserts on device
            (ValueError, target[1:]),
            (RuntimeError, target.double()),
            (NotImplementedError, target.to_sparse()),
        ]
        * 2
    ):
        fs.cross_entropy(x, target)
        with pytest.raises(error):
            fs.cross_entropy(x, invalid_target)
    assert hits


def test_class_weights_that_require_grad_raise_after_a_call_without_grad(backend):
    x, weight = make_input(), torch.ones(6).double().requires_grad_()
    with torch.no_grad():
        losses = [fs.cross_entropy(x, make_target(), weight) for _ in range(2)]
        assert_close(losses, [F.cross_entropy(x, make_target())] * 2)
    with pytest.raises(RuntimeError, match="weight must not require grad"):
        fs.cross_entropy(x, make_target(), weight)


def test_cache_references_no_tensor(call):
    call_cache.clear_caches()
    x = make_input()
    references = [weakref.ref(t) for t in (x, *run_with_gradient(call, fs, x))]
    del x
    gc.collect()
    assert call_cache.cached_calls and not any(ref() is not None for ref in references)


def test_call_is_cached_once_it_repeats(backend):
    x, call_counts = make_input(), []
    for _ in range(3):
        fs.softmax(x, 1)
        call_counts.append(sum(map(len, call_cache.cached_calls.values())))
    assert call_counts == [0, 1, 1]


def test_full_cache_evicts_oldest_call(backend, monkeypatch):
    monkeypatch.setattr(call_cache, "MAX_CACHE_ENTRIES", 2)
    x = make_input()
    for temperature in 2.0, 2.0, 3.0, 3.0, 4.0, 4.0:
        fs.softmax(x, 1, temperature=temperature)
    calls = [call for ((_, _, call),) in call_cache.cached_calls.values()]
    assert [call.spec.scale for call in calls] == [1 / 3, 1 / 4]
