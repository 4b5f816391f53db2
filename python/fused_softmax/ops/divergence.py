"""Each row's divergence between two sets of logits. Backward reads both again."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fused_softmax_kernels.reference import divergence as reference
from fused_softmax_kernels.signatures import (
    DivergenceInputGrads,
    DivergenceInputs,
    DivergenceStats,
    Record,
    require_tensor,
)

from ..runtime.call_cache import Call, CallKey, cache_call, run_cached_backward
from ..runtime.dispatch import DECOMPOSITION, EAGER, needs_grad, select_dispatch_path
from ..runtime.divergence import (
    NO_NORMALIZERS,
    DivergenceGradMask,
    DivergenceSpec,
    bind_divergence_backward,
    bind_divergence_forward,
    empty_divergence_gradients,
    empty_divergence_stats,
)
from ..runtime.operand_checks import check_storages
from ..runtime.thresholds import should_decompose_in_compile
from ..runtime.torch_private import Function
from .decomposition_gradients import differentiate_decomposition, needs_decomposition
from .registration import register_operator
from .vocab_parallel import ALL_CLASSES, ClassShard, check_decomposable
from .vocab_parallel_divergence import compute_sharded_divergence


def dispatch_divergence(
    pair: DivergenceInputs, spec: DivergenceSpec, shard: ClassShard, key: CallKey | None = None
) -> Tensor:
    """An eager call is cached under `key`."""
    dispatch_path = select_dispatch_path(pair)
    if dispatch_path is EAGER:
        call = _bind_forward(pair, spec, shard)
        cache_call(key, call, pair)
        return run_divergence(call, pair, shard)
    if dispatch_path is DECOMPOSITION or (
        not shard.group and should_decompose_in_compile(pair.x, pair.temperature, spec.backend)
    ):
        return decompose_divergence(pair, spec, shard)
    return require_tensor(DivergenceStats(*_FORWARD_OPERATOR(*pair, *spec, *shard)).divergence)


def _bind_forward(pair: DivergenceInputs, spec: DivergenceSpec, shard: ClassShard) -> Call:
    """The call takes the fields of `DivergenceInputs`."""
    if shard.group:
        return Call(
            lambda fields: compute_sharded_divergence(DivergenceInputs(*fields), spec, shard), spec
        )
    call = bind_divergence_forward(pair, spec, NO_NORMALIZERS)
    return Call(lambda fields: call.run(fields + NO_NORMALIZERS), spec, call.entry, call.scalars)


def run_divergence(call: Call, pair: Record, shard: ClassShard = ALL_CLASSES) -> Tensor:
    """The eager path. `pair` has the fields of `DivergenceInputs`."""
    if needs_grad(pair):
        return DivergenceFunction.apply(*call.broadcast(pair), call, shard)
    return require_tensor(DivergenceStats._make(call.run(pair)).divergence)


class DivergenceFunction(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        teacher: Tensor,
        temperature: Tensor | None,
        non_ignored: Tensor | None,
        call: Call,
        shard: ClassShard,
    ) -> Tensor:
        pair = DivergenceInputs(x, teacher, temperature, non_ignored)
        stats = DivergenceStats._make(call.run(pair))
        _save_context(ctx, stats, pair, call.spec, shard, call)
        return require_tensor(stats.divergence)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return *_run_backward(ctx, grad), None, None, None


def decompose_divergence(pair: DivergenceInputs, spec: DivergenceSpec, shard: ClassShard) -> Tensor:
    check_decomposable(shard)
    stats = reference.divergence_forward(pair, spec.dim, spec.get_scalars())
    return require_tensor(stats.divergence)


def _save_context(
    ctx: Any,
    stats: DivergenceStats,
    pair: DivergenceInputs,
    spec: DivergenceSpec,
    shard: ClassShard,
    call: Call | None = None,
) -> None:
    *saved_stats, _divergence = stats  # the caller may modify `divergence` in place
    ctx.save_for_backward(*pair, *saved_stats)
    ctx.spec, ctx.shard, ctx.call = spec, shard, call
    ctx.set_materialize_grads(False)


def _run_backward(ctx: Any, grad: Tensor | None) -> Sequence[Tensor | None]:
    """Returns the fields of `DivergenceInputGrads`."""
    if grad is None:
        return DivergenceInputGrads()
    saved = ctx.saved_tensors
    operands = *saved, None, grad
    cached, key = run_cached_backward(ctx.call, ctx.needs_input_grad, operands)
    if cached is not None:
        return cached
    x, teacher, temperature, non_ignored, *saved_stats = saved
    pair, stats = (
        DivergenceInputs(x, teacher, temperature, non_ignored),
        DivergenceStats(*saved_stats),
    )
    needs_x_grad, needs_teacher_grad, needs_temperature_grad, *_ = ctx.needs_input_grad
    grad_mask = DivergenceGradMask(needs_x_grad, needs_teacher_grad, needs_temperature_grad)

    def run_kernel() -> Sequence[Tensor | None]:
        call = bind_divergence_backward(pair, stats, grad, ctx.spec, grad_mask)
        cache_call(key, call, operands)
        return call.run(operands)

    def decompose(x: Tensor, teacher: Tensor, temperature: Tensor | None) -> tuple[Tensor]:
        inputs = DivergenceInputs(x, teacher, temperature, non_ignored)
        return (decompose_divergence(inputs, ctx.spec, ctx.shard),)

    dispatch_path = select_dispatch_path((grad,))
    if needs_decomposition(dispatch_path):
        check_storages(pair)
        check_decomposable(ctx.shard)
        inputs = x, teacher, temperature
        return differentiate_decomposition(decompose, inputs, grad_mask, (grad,), run_kernel)
    if dispatch_path is EAGER:
        return run_kernel()
    return _BACKWARD_OPERATOR(*operands, *ctx.spec, *grad_mask)


def _bind_backward(
    pair: DivergenceInputs,
    stats: DivergenceStats,
    grad: Tensor,
    spec: DivergenceSpec,
    grad_mask: DivergenceGradMask,
) -> Call:
    """Omits `into`, since an operator may not write to its arguments."""
    return bind_divergence_backward(pair, stats, grad, spec, grad_mask)


def _empty_forward_result(
    pair: DivergenceInputs, spec: DivergenceSpec, shard: ClassShard
) -> DivergenceStats:
    return empty_divergence_stats(pair, spec)


def _empty_backward_result(pair: DivergenceInputs, *arguments: Any) -> DivergenceInputGrads:
    *_, grad_mask = arguments
    return empty_divergence_gradients(pair, grad_mask)


_FORWARD_OPERATOR = register_operator(
    "divergence_forward",
    _bind_forward,
    _empty_forward_result,
    _save_context,
    lambda ctx, *grads: _run_backward(ctx, DivergenceStats(*grads).divergence),
    not_differentiable=[name for name in DivergenceStats._fields if name != "divergence"],
)
_BACKWARD_OPERATOR = register_operator(
    "divergence_backward", _bind_backward, _empty_backward_result
)
