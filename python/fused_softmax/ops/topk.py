"""Top-k. Its gradient is that of the log-probabilities of multiple targets."""

from typing import Any

from torch import Tensor

from fused_softmax_kernels.reference import select as reference
from fused_softmax_kernels.reference.softmax import apply_bias
from fused_softmax_kernels.signatures import (
    Labels,
    Logits,
    Record,
    RequestedStats,
    SavedStats,
    SoftmaxInputs,
    StatGrads,
    TopkOutput,
)

from ..runtime.call_cache import Call, CallKey, cache_call
from ..runtime.dispatch import CUSTOM_OP, DECOMPOSITION, needs_grad, select_dispatch_path
from ..runtime.operand_checks import check_shape
from ..runtime.row_stats import StatsSpec
from ..runtime.select import SelectSpec, bind_topk, empty_topk_output
from ..runtime.torch_private import Function
from . import row_stats
from .registration import register_operator
from .vocab_parallel import ALL_CLASSES


def dispatch_topk(
    logits: SoftmaxInputs, spec: SelectSpec, key: CallKey | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the log-probabilities and their classes. An eager call is cached under `key`."""
    if logits.bias is not None and any(t is not None and t.requires_grad for t in logits):
        # The backward kernel takes no bias, so PyTorch's operators add it.
        biased, _ = apply_bias(logits, logits.x.ndim - 1, spec.get_scalars(), spec.dtype)
        logits, key = SoftmaxInputs(biased.x.to(spec.dtype), biased.mask), None
        spec = SelectSpec(spec.backend, spec.dtype, 1.0, spec.top_k)
    dispatch_path = select_dispatch_path(logits)
    if dispatch_path is DECOMPOSITION:
        output = reference.topk(logits, spec.get_scalars())
    elif dispatch_path is CUSTOM_OP:
        output = TopkOutput(*_OPERATOR(*logits, *spec))
    else:
        call = bind_topk(logits, spec)
        cache_call(key, call, logits)
        return run_topk(call, logits)
    return output.log_probs.to(spec.dtype), output.indices


def run_topk(call: Call, logits: Record) -> tuple[Tensor, Tensor]:
    """The eager path. `logits` has the fields of `SoftmaxInputs`."""
    if needs_grad(logits):
        x, mask, temperature, _ = call.broadcast(logits)
        return TopkFunction.apply(x, mask, temperature, call)
    log_probs, indices, _, _ = call.run(logits)
    return log_probs, indices


class TopkFunction(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, mask: Tensor | None, temperature: Tensor | None, call: Call
    ) -> tuple[Tensor, Tensor]:
        logits = SoftmaxInputs(x, mask, temperature)
        output = TopkOutput._make(call.run(logits))
        _save_context(ctx, output, logits, call.spec)
        return output.log_probs, output.indices

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        return *_run_backward(ctx, grad), None


def _save_context(ctx: Any, output: TopkOutput, logits: SoftmaxInputs, spec: SelectSpec) -> None:
    x, mask, temperature, _ = logits
    indices = output.indices.clone()  # the caller may modify the result in place
    ctx.save_for_backward(x, mask, temperature, indices, output.max_logit, output.sum_exp_m1)
    ctx.spec, ctx.shape = StatsSpec(x.ndim - 1, spec.backend, spec.dtype, spec.scale), x.shape
    ctx.set_materialize_grads(False)


def _run_backward(ctx: Any, grad: Tensor | None, *other_grads: None) -> tuple[Tensor | None, ...]:
    """Returns the gradients of `x`, `mask` and `temperature`."""
    if grad is None:
        return None, None, None
    x, mask, temperature, indices, max_logit, sum_exp_m1 = ctx.saved_tensors
    check_shape("input", x, ctx.shape)
    if mask is not None:  # the result for a masked class is a constant
        indices = indices.where(mask.gather(-1, indices), ctx.spec.ignore_index)
    needs_x_grad, _, needs_temperature_grad, *_ = ctx.needs_input_grad
    d_x, _, d_temperature, *_ = row_stats.compute_gradients(
        Logits(x, mask, temperature),
        Labels(indices),
        SavedStats(max_logit, sum_exp_m1),
        StatGrads(loss=-grad),
        (needs_x_grad, False, needs_temperature_grad, False, False, False),
        ctx.spec,
        RequestedStats(loss=True),
        ALL_CLASSES,
    )
    return d_x, None, d_temperature


_OPERATOR = register_operator(
    "topk",
    bind_topk,
    empty_topk_output,
    _save_context,
    _run_backward,
    not_differentiable=("max_logit", "sum_exp_m1"),
)
