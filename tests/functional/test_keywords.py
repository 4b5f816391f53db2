"""Every public function and module forwards each of its keywords to the computation.

Each keyword is tested alone, with a value that changes the result, and then all together.
"""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

import fused_softmax as fs
from fused_softmax.runtime import backends
from support import reference
from support.filters import compute_filtered_log_probs

ROW_COUNT, FEATURE_COUNT, CLASS_COUNT = 6, 4, 6  # square logits, so that either dim is valid
RANDOM_OPTIONS = {"generator": torch.Generator().manual_seed(0), "dtype": torch.float64}
HIDDEN, HEAD = (
    torch.randn(ROW_COUNT, FEATURE_COUNT, **RANDOM_OPTIONS),
    torch.randn(CLASS_COUNT, FEATURE_COUNT, **RANDOM_OPTIONS),
)
X, TARGET = F.linear(HIDDEN, HEAD), torch.tensor([0, 2, 2, 5, 1, 3])
KEYWORD_VALUES = {
    "dim": 0,
    "dtype": torch.float32,
    "temperature": 0.6,
    "mask": torch.arange(CLASS_COUNT) != 4,
    "weight": torch.rand(CLASS_COUNT, **RANDOM_OPTIONS) + 0.5,
    "linear_bias": torch.randn(CLASS_COUNT, **RANDOM_OPTIONS),
    "low_rank": (HIDDEN[:, :2].sin(), HEAD[:, :2].cos()),
    "ignore_index": 2,
    "reduction": "sum",
    "label_smoothing": 0.2,
    "softcap": 1.5,
    "z_loss": 0.1,
    "entropy": True,
    "argmax": True,
    "keepdim": True,
    "k": 2,
    "log": True,
    "renormalize": True,
    "top_k": 4,
    "top_p": 0.8,
    "min_p": 0.2,
    "beta": 0.3,
    "where": TARGET != 2,
    "teacher_softcap": 1.2,
    "teacher_bias": torch.randn(CLASS_COUNT, **RANDOM_OPTIONS),
    "bias": torch.randn(CLASS_COUNT, **RANDOM_OPTIONS),
}
# Operands, and keywords that do not affect the result or have their own tests.
EXCLUDED_PARAMETERS = {"input", "target", "linear_weight", "chunk_size", "out"}
EXCLUDED_PARAMETERS |= {"in_features", "num_classes", "out_features", "device"}
EXCLUDED_PARAMETERS |= {"teacher", "teacher_input", "teacher_weight"}
HEADS = HIDDEN, HEAD, HIDDEN.cos(), HEAD.flip(0)


def bind_logits(function):
    return lambda dtype=None, **options: function(X.to(dtype), **options)


def compute_loss(linear_bias=None, low_rank=None, **options):
    logits = reference.compute_head_logits(HIDDEN, HEAD, linear_bias, low_rank)
    return reference.cross_entropy(logits, TARGET, **options)


def compute_softmax_and_loss(dim=1, temperature=1.0, softcap=None, **options):
    shared = {"dim": dim, "temperature": temperature, "softcap": softcap}
    return reference.softmax(X, **shared), compute_loss(**shared, **options)


def compute_token_stats(ignore_index=-100, entropy=False, argmax=False, **options):
    target = TARGET.where(ignore_index != TARGET, -100)
    stats = reference.linear_token_stats(HIDDEN, HEAD, target, **options)
    indices = stats[2].where(target >= 0, ignore_index)
    return stats[0], stats[1] if entropy else None, indices if argmax else None


def compute_filtered_log_softmax(x, dim=1, top_k=0, top_p=1.0, min_p=0.0, **options):
    rows = reference.transform_logits(x, **options).movedim(dim, -1)
    y = torch.stack([compute_filtered_log_probs(row, top_k, top_p, min_p) for row in rows])
    return y.movedim(-1, dim).to(x.dtype)


def compute_topk(k=1, dim=1, log=False, renormalize=False, **options):
    y = reference.log_softmax(X, dim, **options)
    values, indices = (t.narrow(dim, 0, k) for t in y.sort(dim=dim, descending=True, stable=True))
    if renormalize:
        values = reference.log_softmax(values, dim, mask=values > -torch.inf)
    return values if log else values.exp(), indices


def unpack_stats(stats):
    return stats.log_probs, stats.entropy, stats.argmax


def run_linear_module(**options):
    module = fs.LinearCrossEntropyLoss(FEATURE_COUNT, CLASS_COUNT, dtype=torch.float64, **options)
    module.linear.load_state_dict({"weight": HEAD})
    return module(HIDDEN, TARGET)


class OpPair(NamedTuple):
    fused_op: Callable
    reference_op: Callable


OP_PAIRS = {
    fs.softmax: OpPair(
        lambda **o: fs.softmax(X, **o),
        lambda **o: bind_logits(compute_filtered_log_softmax)(**o).exp(),
    ),
    fs.log_softmax: OpPair(
        lambda **o: fs.log_softmax(X, **o), bind_logits(compute_filtered_log_softmax)
    ),
    fs.Softmax: OpPair(
        lambda mask=None, bias=None, **o: fs.Softmax(**o)(X, mask, bias),
        bind_logits(reference.softmax),
    ),
    fs.LogSoftmax: OpPair(
        lambda mask=None, bias=None, **o: fs.LogSoftmax(**o)(X, mask, bias),
        bind_logits(reference.log_softmax),
    ),
    fs.logsumexp: OpPair(
        lambda dim=1, **o: fs.logsumexp(X, dim, **o), lambda dim=1, **o: X.logsumexp(dim, **o)
    ),
    fs.topk: OpPair(
        lambda **o: tuple(fs.topk(X, **o)),
        compute_topk,
    ),
    fs.cross_entropy: OpPair(lambda **o: fs.cross_entropy(X, TARGET, **o), compute_loss),
    fs.CrossEntropyLoss: OpPair(lambda **o: fs.CrossEntropyLoss(**o)(X, TARGET), compute_loss),
    fs.softmax_with_cross_entropy: OpPair(
        lambda **o: fs.softmax_with_cross_entropy(X, TARGET, **o), compute_softmax_and_loss
    ),
    fs.linear_cross_entropy: OpPair(
        lambda **o: fs.linear_cross_entropy(HIDDEN, HEAD, TARGET, **o), compute_loss
    ),
    fs.LinearCrossEntropyLoss: OpPair(run_linear_module, compute_loss),
    fs.divergence: OpPair(
        lambda **o: fs.divergence(X, X.sin(), **o),
        lambda **o: reference.divergence(X, X.sin(), **o),
    ),
    fs.DivergenceLoss: OpPair(
        lambda where=None, **o: fs.DivergenceLoss(**o)(X, X.sin(), where),
        lambda **o: reference.divergence(X, X.sin(), **o),
    ),
    fs.linear_divergence: OpPair(
        lambda **o: fs.linear_divergence(*HEADS, **o),
        lambda **o: reference.linear_divergence(*HEADS, **o),
    ),
    fs.token_stats: OpPair(
        lambda **o: unpack_stats(fs.token_stats(X, TARGET, **o)), compute_token_stats
    ),
    fs.linear_token_stats: OpPair(
        lambda **o: unpack_stats(fs.linear_token_stats(HIDDEN, HEAD, TARGET, **o)),
        compute_token_stats,
    ),
}


def list_keywords(public_object):
    names = set(inspect.signature(public_object).parameters)
    if inspect.isclass(public_object):  # a module's `dtype` and `bias` describe its parameters
        names = names - {"dtype", "bias"} | set(
            inspect.signature(public_object.forward).parameters
        ) - {"self"}
    return sorted(names - EXCLUDED_PARAMETERS)


def test_every_public_function_and_module_is_listed():
    excluded = {"TokenStats", "backend", "override", "patch", "unpatch", "special"}
    excluded |= {"sample", "Sample"}  # random: see test_sample.py
    assert {public_object.__name__ for public_object in OP_PAIRS} == set(fs.__all__) - excluded


@pytest.mark.parametrize(
    "public_object", OP_PAIRS, ids=lambda public_object: public_object.__name__
)
@pytest.mark.parametrize("is_forced", [False, True])  # unforced, small inputs fall back to PyTorch
def test_keywords_are_forwarded(public_object, is_forced, monkeypatch):
    monkeypatch.setattr(backends.state, "forced_backend", "numba" if is_forced else "")
    fused_op, reference_op = OP_PAIRS[public_object]
    for name in list_keywords(public_object):
        single_option = {name: KEYWORD_VALUES[name]}
        torch.testing.assert_close(
            fused_op(**single_option), reference_op(**single_option), msg=name
        )
        with pytest.raises((AssertionError, TypeError)):
            torch.testing.assert_close(reference_op(**single_option), reference_op())
    all_options = {name: KEYWORD_VALUES[name] for name in list_keywords(public_object)}
    if "top_k" in all_options:  # the filters need the classes last
        all_options["dim"] = 1
    torch.testing.assert_close(fused_op(**all_options), reference_op(**all_options))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("chunk_size", [2, None])
def test_linear_gradients_respect_ignore_index(reduction, chunk_size):
    leaves = [t.clone().requires_grad_() for t in (HIDDEN, HEAD)]
    functions = fs.linear_cross_entropy, reference.linear_cross_entropy
    reference.check_function(
        *functions, *leaves, TARGET, ignore_index=2, reduction=reduction, chunk_size=chunk_size
    )
