"""Calls that share one launch cache. Other tests start with an empty one."""

import pytest
import torch
from torch.testing import assert_close

import fused_softmax as fs
from fused_softmax.runtime import launch_cache
from support import reference
from support.reference import check_function, check_softmax, make_logits, make_targets

pytestmark = pytest.mark.usefixtures("backend")


def make_two_layouts(t):
    """Returns `t`, and a copy of it with other strides."""
    return [t, t.T.contiguous().T if t.ndim == 2 else torch.stack([t, t], 1)[:, 0]]


def test_cache_key_includes_strides_of_every_operand():
    x, mask, temperature = (
        make_logits(8, 8).double(),
        torch.rand(8, 8) < 0.7,
        torch.rand(8).double() + 1,
    )
    target, weight, grad = make_targets(x), torch.rand(8).double(), torch.randn(8, 8).double()

    def compute_results(library, x, mask, temperature, target, weight, grad):
        x = x.detach().requires_grad_()
        y = library.softmax(x, mask=mask, temperature=temperature[:, None])
        loss = library.cross_entropy(x, target, weight, reduction="none")
        grads = torch.autograd.grad(y, x, grad), torch.autograd.grad(loss, x, grad[0])
        return y, loss, grads

    inputs = [x, mask, temperature, target, weight, grad]
    expected = compute_results(reference, *inputs)
    for i, t in enumerate(inputs):
        for layout in make_two_layouts(t):
            assert_close(compute_results(fs, *inputs[:i], layout, *inputs[i + 1 :]), expected)


def test_cache_key_includes_dtype_dim_and_alignment():
    flat = make_logits(1 + 64 * 64)
    for dtype in torch.float32, torch.bfloat16:
        for start, dim in (0, 1), (1, 1), (0, 0):
            check_softmax("softmax", flat.to(dtype)[start:][: 64 * 64].view(64, 64), dim)


def test_new_scalars_take_effect_without_new_entries():
    x, target = make_logits(5, 9).double().requires_grad_(), torch.tensor([0, 1, 2, 3, 4])
    entry_counts = []
    for step in 1, 2, 3:
        scalars = {"temperature": 1 + step, "softcap": 5.0 * step, "label_smoothing": 0.1 * step}
        check_function(
            fs.cross_entropy, reference.cross_entropy, x, target, ignore_index=step, **scalars
        )
        check_softmax("softmax", x, temperature=1 + step)
        entry_counts.append(len(launch_cache.cache_entries))
    assert entry_counts == [4, 4, 4]


def test_full_cache_evicts_only_oldest_entry(monkeypatch):
    monkeypatch.setattr(launch_cache, "MAX_CACHE_ENTRIES", 3)
    for row_count in 20, 21, 22:
        fs.softmax(make_logits(row_count, 9))
    previous_keys = list(launch_cache.cache_entries)
    fs.softmax(make_logits(23, 9))
    assert list(launch_cache.cache_entries)[:-1] == previous_keys[1:]
