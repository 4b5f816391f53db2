"""Operations on the proxy for a head's logits return the same results as on the logits."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fused_softmax as fs
from fused_softmax.huggingface.deferred import (
    DeferredLogits,
    defer_linear,
    make_head_call,
    wrap_logits,
)
from fused_softmax.huggingface.steps import LossOptions

BIAS, TOKEN_MASK = torch.randn(1, 6).double(), torch.tensor([[True, False, True]] * 2)


def defer_head(hidden, weight, bias=None):
    return defer_linear(make_head_call(hidden, LossOptions()), hidden, weight, bias)


def scale_in_place(x):
    alias = x
    alias /= 2
    return x


DEFERRED_OPERATIONS = {
    "scaled in place": scale_in_place,
    "scaled": lambda x: 2 * x.div(3) * 0.5,
    "capped": lambda x: F.tanh(x / 2) * 3,
    "biased": lambda x: x * 2 + BIAS,
    "converted": lambda x: x.to("cpu", torch.float64).contiguous(),
    "shifted": lambda x: x[:, :-1, :],
    "one token": lambda x: x[:, 1],
    "masked tokens": lambda x: x[..., :, :][TOKEN_MASK],
    "padded vocabulary": lambda x: x[..., :4],
    "both": lambda x: x[TOKEN_MASK, 1:],
    "reshaped": lambda x: torch.reshape(x, (3, 2, x.size(-1))).flatten(0, 1)[None],
}


def write_through_view(x):
    view, copy = x.view(-1, 6), x * 2
    x[..., 0] = 5
    return view + copy.view(-1, 6)


def read_under_no_grad(x):
    with torch.no_grad():
        x.argmax(-1)
    return x


MATERIALIZING_OPERATIONS = {
    "in place": write_through_view,
    "view scaled in place": lambda x: (scale_in_place(x[0]), x)[1],
    "power": lambda x: 2**x,
    "our own function": lambda x: fs.log_softmax(x, -1),
    "metric": read_under_no_grad,
    "twice capped": lambda x: (x * 2).tanh().tanh(),
    "negated": lambda x: -1 * x,
    "biased by token": lambda x: x + torch.arange(3)[:, None],
    "joined": lambda x: torch.cat([x / 2, 1 - x]),
    "other width": lambda x: x.view(3, 12)[:, 1:7],
    "chosen classes": lambda x: x[..., [3, 2, 1, 0]],
    "transposed": lambda x: x.transpose(0, 1),
}


@pytest.mark.parametrize("name", DEFERRED_OPERATIONS | MATERIALIZING_OPERATIONS)
@pytest.mark.parametrize("source", ["head", "low rank", "logits"])
def test_loss_and_gradients_match_materialized_logits(name, source):
    def compute_loss(x):
        x = (DEFERRED_OPERATIONS | MATERIALIZING_OPERATIONS)[name](x)
        x = x.reshape(-1, x.shape[-1])
        return F.cross_entropy(x, torch.arange(len(x)) % 4, label_smoothing=0.1, ignore_index=3)

    layer = [torch.randn(shape).double().requires_grad_() for shape in [(2, 3, 4), (6, 4), (6,)]]
    logits = F.linear(*layer)
    proxy = (
        wrap_logits(F.linear(*layer), LossOptions()) if source == "logits" else defer_head(*layer)
    )
    if source == "low rank":
        factors = [torch.randn(shape).double().requires_grad_() for shape in [(2, 3, 2), (6, 2), 6]]
        proxy = proxy / 2 + defer_linear(proxy.call, *factors) * 3
        del proxy.call.pending[:-1]  # as after a head's forward
        logits, layer = logits / 2 + F.linear(*factors) * 3, layer + factors
    losses = compute_loss(proxy), compute_loss(logits)
    assert_close(*[(value, torch.autograd.grad(value, layer)) for value in losses])
    assert source == "logits" or proxy.is_fully_fused == (name in DEFERRED_OPERATIONS)


def test_loss_over_second_dimension_uses_autocast_mode_of_head():
    hidden, weight, target = torch.randn(2, 3, 4), torch.randn(6, 4), torch.randint(3, (2, 6))
    with torch.autocast("cpu"):
        proxy, logits = defer_head(hidden, weight), F.linear(hidden, weight)
    assert (proxy.dtype, proxy.shape, proxy.dim()) == (logits.dtype, logits.shape, 3)
    assert_close(*(F.cross_entropy(x.float(), target) for x in (proxy, logits)))
    assert not isinstance(proxy.sum(), DeferredLogits)


def test_custom_autograd_function_raises():
    class Sum(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.sum())

    with pytest.raises(RuntimeError, match="custom autograd Function"):
        Sum.apply(defer_head(torch.randn(2, 4), torch.randn(6, 4)))


@pytest.mark.parametrize("split", [lambda x: x.chunk(2), list], ids=["chunks", "rows"])
def test_options_apply_to_loss_of_each_chunk(split):
    x, target = torch.randn(4, 6), torch.randint(6, (4,))
    chunks = zip(split(wrap_logits(x, LossOptions(0.5))), split(target), strict=True)
    loss = sum(F.cross_entropy(*chunk, reduction="sum") for chunk in chunks)
    assert_close(loss, F.cross_entropy(x, target, reduction="sum", label_smoothing=0.5))


def test_first_read_after_the_weight_has_changed_raises():
    weight = torch.randn(6, 4)
    proxy = defer_head(torch.randn(2, 4), weight)
    weight += 1
    with pytest.raises(RuntimeError, match="skip_logits=False"):
        proxy.sum()
