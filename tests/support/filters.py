"""What top-k, top-p and min-p mean, by a float64 sort."""

from math import inf

import torch

from support.reference import transform_logits

FILTER_SETTINGS = [
    {},
    {"top_k": 7},
    {"top_p": 0.9, "temperature": 0.7},
    {"min_p": 0.05},
    {"top_k": 200, "top_p": 0.6, "min_p": 0.01},
    {"top_p": 0.0},
]


def compute_filtered_log_probs(row, top_k=0, top_p=1.0, min_p=0.0, **options):
    z = transform_logits(row.double(), **options)
    ordered = z.sort(descending=True).values
    if 0 < top_k < len(z):
        z, ordered = (t.where(t >= ordered[top_k - 1], -inf) for t in (z, ordered))
    if top_p < 1:
        z = z.where(z >= ordered[(ordered.softmax(0).cumsum(0) < top_p).sum()], -inf)
    return z.where((z - z.max()).exp() >= min_p, -inf).log_softmax(0)


def list_valid_log_probs(x, row, settings):
    """If the nucleus's mass is within a rounding error of `top_p`, either kept set is valid."""
    row_settings = {name: t[row] if torch.is_tensor(t) else t for name, t in settings.items()}
    p = float(row_settings.pop("top_p", 1))
    return [
        compute_filtered_log_probs(x[row], top_p=p + margin * (p < 1), **row_settings)
        for margin in (0, -1e-6, 1e-6)
    ]


def make_per_row_settings(x):
    """For the eight rows of `make_edge_case_rows`."""
    return {
        "temperature": torch.tensor([0.5, 1, 2, 1, 1, 0.25, 1, 1], dtype=x.dtype),
        "top_k": torch.tensor([50, 0, 3000, 10**6, 5, 40, 9, 0]),
        "top_p": torch.tensor([0.875, 0.75, 1, 0.125, 0.5, 1, 1, 0.5], dtype=x.dtype),
        "min_p": torch.tensor([0, 0, 0.875, 0, 1, 0, 0, 0], dtype=x.dtype),
        "mask": (torch.rand(x.shape) < 0.9) | (x == 2),
    }
