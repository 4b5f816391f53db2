"""Each public function and its PyTorch reference, all with the signature `(x, w, t)`."""

import pytest
import torch
import torch.nn.functional as F

import fused_softmax as fs
from support import reference
from support.reference import as_stats_tuple

OPTIONS = {"label_smoothing": 0.1, "softcap": 8.0, "z_loss": 0.01, "temperature": 1.5}


def pair_with_torch(fused_op, reference_op, select_arguments, **options):
    """Wraps both operations as functions of logits `x`, a square matrix `w` and targets `t`."""
    return [
        lambda x, w, t, f=f: f(*select_arguments(x, w, t), **options)
        for f in (fused_op, reference_op)
    ]


def make_multiple_targets(t):
    return torch.stack([t, t.clamp(max=1), t], 1)


FUNCTIONS = {
    "softmax": pair_with_torch(fs.softmax, torch.softmax, lambda x, w, t: (x, 1)),
    "log_softmax": pair_with_torch(fs.log_softmax, torch.log_softmax, lambda x, w, t: (x, 0)),
    "masked": [
        lambda x, w, t, m=m: m.softmax(x, mask=w[0] > -1, temperature=w[0, 0].exp())
        for m in (fs, reference)
    ],
    "logsumexp": pair_with_torch(fs.logsumexp, torch.logsumexp, lambda x, w, t: (x, 1)),
    "top1": [lambda x, w, t: tuple(fs.topk(x)), lambda x, w, t: tuple(x.softmax(1).topk(1))],
    "top3": [lambda x, w, t: tuple(fs.topk(x, 3)), lambda x, w, t: tuple(x.softmax(1).topk(3))],
    "router": [
        lambda x, w, t: tuple(fs.topk(x, 3, bias=w[0], renormalize=True)),
        lambda x, w, t: ((top := (x + w[0]).topk(3)).values.softmax(1), top.indices),
    ],
    "filtered": [
        lambda x, w, t: fs.softmax(x, top_k=3, top_p=0.9999999, bias=w[0]),
        lambda x, w, t: reference.softmax(z := x + w[0], mask=z >= z.topk(3).values[:, -1:]),
    ],
    "loss": pair_with_torch(fs.cross_entropy, F.cross_entropy, lambda x, w, t: (x, t)),
    "loss_options": pair_with_torch(
        fs.cross_entropy, reference.cross_entropy, lambda x, w, t: (x, t), **OPTIONS
    ),
    "soft_targets": pair_with_torch(
        fs.cross_entropy, F.cross_entropy, lambda x, w, t: (x, x.sigmoid(), w[0].exp())
    ),
    "softmax_with_loss": [
        lambda x, w, t: fs.softmax_with_cross_entropy(x, t),
        lambda x, w, t: (x.softmax(1), F.cross_entropy(x, t)),
    ],
    "token_stats": pair_with_torch(
        as_stats_tuple(fs.token_stats), reference.token_stats, lambda x, w, t: (x, t)
    ),
    "biased": [
        lambda x, w, t, m=m: m.softmax(x, temperature=2.0, bias=w[0]) for m in (fs, reference)
    ],
    "multiple_targets": pair_with_torch(
        as_stats_tuple(fs.token_stats),
        reference.token_stats,
        lambda x, w, t: (x, make_multiple_targets(t)),
    ),
    "divergence": [
        lambda x, w, t, m=m: m.divergence(x, x @ w, beta=0.3, where=t >= 0) for m in (fs, reference)
    ],
    "linear_divergence": [
        lambda x, w, t, m=m: m.linear_divergence(
            x, w, x[:, :2], w[:, 2:4], chunk_size=4, where=t >= 0
        )
        for m in (fs, reference)
    ],
    "linear": pair_with_torch(
        fs.linear_cross_entropy, reference.linear_cross_entropy, lambda *a: a, **OPTIONS
    ),
    "linear_chunks": pair_with_torch(
        fs.linear_cross_entropy, reference.linear_cross_entropy, lambda *a: a, chunk_size=4
    ),
    "linear_low_rank": [
        lambda x, w, t, m=m: m.linear_cross_entropy(
            x, w, t, low_rank=(x[:, :2].sin(), w[:, 2:4]), chunk_size=4
        )
        for m in (fs, reference)
    ],
    "linear_stats": pair_with_torch(
        as_stats_tuple(fs.linear_token_stats), reference.linear_token_stats, lambda *a: a
    ),
}


each_function = pytest.mark.parametrize(
    ("fused_op", "reference_op"), FUNCTIONS.values(), ids=FUNCTIONS
)


def make_arguments(device, row_count=6, class_count=5, dtype=torch.float64):
    x, w = (torch.randn(n, class_count, dtype=dtype).to(device) for n in (row_count, class_count))
    t = torch.randint(class_count, (row_count,)).to(device)
    t[1] = -100
    return x.requires_grad_(), w.requires_grad_(), t


def list_results(results):
    return results if isinstance(results, tuple) else (results,)


def as_scalar_function(function):
    """Sums `sin` of every floating-point result, so that second derivatives are nonzero."""
    return lambda *a: sum(
        r.sin().sum() for r in list_results(function(*a)) if r.is_floating_point()
    )


def compute_value_and_grads(function, x, w, t):
    value = as_scalar_function(function)(x, w, t)
    return value, torch.autograd.grad(value, (x, w), materialize_grads=True)


def make_combined_function(side):
    """Returns a function that calls every fused operation (`side` 0) or every reference (1)."""
    return lambda *a: tuple(r for pair in FUNCTIONS.values() for r in list_results(pair[side](*a)))
