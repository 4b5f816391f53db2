"""Workloads of `sample` and the filtered softmax. A case's function is "<filter>, <logits>"."""

import functools

import torch
from torch import Tensor

import fused_softmax as fs

from ..harness.device import DEVICE, limit_shape
from ..harness.workload import Case, Workload
from .cases import FILTERED_SOFTMAX, LOGIT_SCALES, SAMPLING_FILTERS
from .models import load_model, make_token_ids


def is_filtered_softmax(case: Case) -> bool:
    return case.function.startswith(FILTERED_SOFTMAX)


def get_settings(case: Case) -> dict[str, float]:
    """Returns our function's keyword arguments, in the order in which they apply."""
    if is_filtered_softmax(case):
        return SAMPLING_FILTERS["top-p"]
    settings = {"temperature": 0.8, **SAMPLING_FILTERS[case.function.rpartition(", ")[0]]}
    if "top_k" in settings:
        settings["top_k"] = min(settings["top_k"], limit_shape(case.shape)[1])
    return settings


@functools.cache
@torch.no_grad()
def _compute_model_logits() -> Tensor:
    return load_model()(make_token_ids(1, 80)).logits[0, 16:]


def _make_logits(case: Case) -> Tensor:
    noise, name = torch.randn(limit_shape(case.shape), device=DEVICE), case.function.split(", ")[-1]
    if name in LOGIT_SCALES:
        return LOGIT_SCALES[name] * noise
    # Beyond the model's vocabulary its logits repeat, with noise added to break the ties.
    row_count, class_count = case.shape
    logits = _compute_model_logits()[:row_count]
    noise[:, : logits.shape[1]] = 0
    return logits.repeat(1, 6)[:, :class_count] + noise


def _filter_natively(
    x: Tensor, temperature: float = 1.0, top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0
) -> tuple[Tensor, Tensor | None]:
    """Returns unnormalized probabilities, and their class indices if they were sorted.

    Unlike the warpers, it sorts only the top-k candidates.
    """
    indices = None
    if top_k or top_p < 1:
        x, indices = x.topk(top_k) if top_k else x.sort(descending=True)
    p = (x if temperature == 1 else x / temperature).softmax(-1)
    if top_p < 1:
        p = p.masked_fill(p.cumsum(-1) - p >= top_p, 0)
    if min_p:
        p = p.masked_fill(p < min_p * p.amax(-1, keepdim=True), 0)
    return p, indices


def make_workload(case: Case) -> Workload:
    inputs, settings = {"x": _make_logits(case)}, get_settings(case)

    def sample_natively(x: Tensor) -> Tensor:
        p, indices = _filter_natively(x, **settings)
        return p.multinomial(1) if indices is None else indices.gather(-1, p.multinomial(1))

    def compute_softmax_natively(x: Tensor) -> Tensor:
        p, indices = _filter_natively(x, **settings)
        return torch.empty_like(x).scatter_(-1, indices, p / p.sum(-1, keepdim=True))

    if is_filtered_softmax(case):
        ours, native = lambda x: fs.softmax(x, -1, **settings), compute_softmax_natively
    else:
        ours, native = lambda x: fs.sample(x, **settings).indices, sample_natively
    implementations = {"ours": ours, "PyTorch": native}
    if case.shape[0] == 8:  # compilation takes seconds per case
        implementations["compiled"] = torch.compile(native)
    is_random = not is_filtered_softmax(case)
    return Workload(inputs, implementations, primary_baseline="transformers", is_random=is_random)
