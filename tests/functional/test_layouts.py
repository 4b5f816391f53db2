"""Strides and shapes that several functions share, on every backend."""

import pytest
import torch
import torch.nn.functional as F

import fused_softmax as fs
from support import reference
from support.reference import check_function, check_softmax, make_logits, make_targets
from support.values import compute_gradient

pytestmark = pytest.mark.usefixtures("backend")


LAYOUTS = {
    "transposed": lambda: make_logits(37, 20).T,
    "sliced tokens": lambda: make_logits(3, 6, 261)[:, :-1].movedim(2, 1),
    "sliced classes": lambda: make_logits(5, 600)[:, :301],
    "class stride 2": lambda: make_logits(20, 74)[:, ::2],
    "expanded rows": lambda: make_logits(1, 37).expand(20, 37),
    "expanded classes": lambda: make_logits(20, 1).expand(20, 37),
    "channels last": lambda: make_logits(2, 21, 5, 7).contiguous(memory_format=torch.channels_last),
    "storage offset 1": lambda: make_logits(1 + 6 * 512)[1:].view(6, 512),
    "no coalescible dims": lambda: make_logits(3, 5, 3, 3, 4, 3)[:2, :, :2, :2, :3, :2],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_input_is_read_without_copy(layout):
    x = LAYOUTS[layout]().requires_grad_()
    y = check_softmax("softmax", x, 1)
    assert y.is_contiguous()
    strided_target = torch.stack([make_targets(x)] * 2, -1)[..., 1]
    check_function(fs.cross_entropy, reference.cross_entropy, x, strided_target, reduction="none")
    loss = fs.cross_entropy(x, strided_target)
    assert loss.grad_fn.saved_tensors[0].data_ptr() == x.data_ptr()


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 0), (0, 0), (4, 1)])
def test_empty_and_scalar_shapes_match_pytorch(shape):
    x = make_logits(*shape).requires_grad_()
    for name in "softmax", "log_softmax", "logsumexp":
        actual, expected = getattr(fs, name)(x, -1), getattr(torch, name)(x, -1)
        torch.testing.assert_close(actual, expected)
        upstream = torch.randn_like(actual)
        torch.testing.assert_close(
            compute_gradient(actual, x, upstream), compute_gradient(expected, x, upstream)
        )


def test_class_count_beyond_uint16_matches_reference():
    x = make_logits(1, 65_537).requires_grad_()
    check_softmax("softmax", x)
    check_softmax("log_softmax", x)
    check_function(
        fs.logsumexp, torch.logsumexp, x, -1, terms=lambda _, g: x.softmax(1) * g[0].abs()
    )


@pytest.mark.parametrize("transposed", [False, True])
def test_offsets_beyond_int32_match_pytorch(transposed):
    """Only the pages that the view touches become resident."""
    torch._C._set_deterministic_algorithms(False, warn_only=False)  # it would fill all 4 GB
    x = torch.empty(2**31 + 64, dtype=torch.bfloat16).as_strided((3, 40), (2**30, 1))
    x = x.copy_(make_logits(3, 40)).T if transposed else x.copy_(make_logits(3, 40))
    target = torch.full(x.shape[:1], 2)
    torch.testing.assert_close(fs.softmax(x, 1), x.contiguous().softmax(1))
    torch.testing.assert_close(fs.cross_entropy(x, target), F.cross_entropy(x.float(), target))
