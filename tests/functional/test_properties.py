"""Random shapes, strides, dtypes, options and non-finite values against float64; and gradcheck."""

import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import fused_softmax as fs
from support import reference
from support.reference import (
    DTYPES,
    as_stats_tuple,
    check_function,
    check_softmax,
    check_token_stats,
    make_logits,
    make_targets,
)

pytestmark = pytest.mark.usefixtures("backend")
property_settings = settings(
    max_examples=int(os.environ.get("MAX_EXAMPLES", 12)),
    derandomize=True,
    deadline=None,
    phases=list(Phase) if "MAX_EXAMPLES" in os.environ else [Phase.generate],  # shrinking is slow
    suppress_health_check=list(HealthCheck),
)
temperatures = st.sampled_from([1.0, 0.25, 3.0])


@st.composite
def draw_logits(draw, special_values):
    """Draws a permuted, strided view with at least 16 rows, and its class dimension."""
    torch.manual_seed(torch.initial_seed() + draw(st.integers(0, 2**16)))
    shape = [draw(st.integers(16, 40)), *draw(st.lists(st.integers(1, 4), max_size=2))]
    dim = draw(st.integers(0, len(shape)))
    shape.insert(dim, draw(st.integers(2, 40) | st.integers(41, 300)))
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 2])) for _ in shape]
    start = draw(st.integers(0, 1))
    sizes = [start + shape[axis] * steps[axis] for axis in order]
    x = make_logits(*sizes, dtype=draw(st.sampled_from(DTYPES)))
    x = x.permute([order.index(axis) for axis in range(len(shape))])
    x = x[tuple(slice(start, None, step) for step in steps)]
    for value in draw(st.lists(st.sampled_from(special_values), max_size=3)):
        x[tuple(draw(st.integers(0, size - 1)) for size in shape)] = value
    return x.requires_grad_(), dim


@property_settings
@given(draw_logits([-torch.inf, torch.inf, torch.nan]), st.booleans(), st.booleans(), temperatures)
def test_softmax_matches_reference(logits_and_dim, log, is_masked, temperature):
    (x, dim), name = logits_and_dim, "log_softmax" if log else "softmax"
    options = {"temperature": temperature, "mask": torch.rand(x.shape) < 0.7 if is_masked else None}
    check_softmax(name, x, dim, **options)


@property_settings
@given(
    draw_logits([-60.0, 60.0]),
    st.booleans(),
    st.booleans(),
    st.fixed_dictionaries(
        {"temperature": temperatures},
        optional={
            "label_smoothing": st.sampled_from([0.1, 1.0]),
            "softcap": st.sampled_from([2.0, 50.0]),
            "z_loss": st.just(0.01),
            "reduction": st.sampled_from(["sum", "none"]),
        },
    ),
)
def test_cross_entropy_matches_reference(logits_and_dim, is_soft, is_weighted, options):
    x, dim = logits_and_dim
    target = torch.rand_like(x) if is_soft else make_targets(x, dim)
    weight = torch.rand(x.shape[dim], dtype=x.dtype) + 0.1 if is_weighted else None
    check_function(fs.cross_entropy, reference.cross_entropy, x, target, weight, dim=dim, **options)


@property_settings
@given(draw_logits([-torch.inf]), temperatures)
def test_token_stats_match_reference(logits_and_dim, temperature):
    x = logits_and_dim[0].movedim(logits_and_dim[1], -1)
    check_token_stats(x, make_targets(x, -1), temperature=temperature)


def test_gradcheck_and_gradgradcheck_pass(backend):
    x, temperature = make_logits(2, 4).double() / 3, torch.rand(2, 1).double() + 0.5
    soft_target, target, mask = torch.rand_like(x), torch.tensor([1, 3]), torch.arange(4) != 2

    def call_all_functions(x, temperature, soft_target):
        options = {"temperature": temperature}
        return (
            fs.softmax(x, mask=mask, **options),
            fs.log_softmax(x, **options),
            fs.logsumexp(x, 1),
            *(fs.topk(x, k, **options).values for k in (1, 2)),
            fs.cross_entropy(x, soft_target, label_smoothing=0.1, z_loss=0.1, **options),
            *fs.softmax_with_cross_entropy(x, target, softcap=2.0, **options),
            *as_stats_tuple(fs.token_stats)(x, target, mask=mask, **options)[:2],
        )

    inputs = [t.requires_grad_() for t in (x, temperature, soft_target)]
    extra_checks = (
        {"check_forward_ad": True, "check_batched_grad": True} if backend == "numba" else {}
    )
    assert torch.autograd.gradcheck(
        call_all_functions, inputs, fast_mode=not extra_checks, **extra_checks
    )
    assert torch.autograd.gradgradcheck(call_all_functions, inputs, fast_mode=True)
