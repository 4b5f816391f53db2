"""KL and Jensen-Shannon divergences, from logits or from the linear layers that compute them."""

import math
from typing import Any

import torch
from torch import Tensor

from fused_softmax_kernels.reference.rows import compute_mean
from fused_softmax_kernels.signatures import DivergenceInputs, Labels

from ..linear.divergence import DivergenceSettings, dispatch_linear_divergence
from ..ops.divergence import dispatch_divergence, run_divergence
from ..ops.vocab_parallel import ALL_CLASSES
from ..runtime.backends import state
from ..runtime.call_cache import lookup_call, split_number_or_tensor
from ..runtime.divergence import DivergenceSpec
from ..runtime.dtypes import get_compute_dtype
from . import checks
from .linear_checks import check_linear_layer, make_linear_spec
from .row_stats import sum_rows
from .tensor_like import dispatch_tensor_like, has_tensor_like


def divergence(
    input: Tensor,
    teacher: Tensor,
    *,
    dim: int = -1,
    beta: float = 0.0,
    temperature: float | Tensor = 1.0,
    where: Tensor | None = None,
    reduction: str = "mean",
    softcap: float | None = None,
    teacher_softcap: float | None = None,
) -> Tensor:
    """Computes a divergence between `s = softmax(input)` and `t = softmax(teacher)`.

    Args:
        input: The student's logits.
        teacher: The teacher's logits, in the shape of `input`. They may require grad too.
        dim: The dimension of the classes.
        beta: 0 selects `KL(t, s)`, and 1 `KL(s, t)`. A value in between selects Jensen-Shannon:
            `beta * KL(t, m) + (1 - beta) * KL(s, m)`, where `m = beta * t + (1 - beta) * s`.
        temperature: Divides both sides. A positive number, or a tensor with one value per row.
        where: One boolean per row. A False row has divergence 0, and "mean" excludes it.
        reduction: "mean", "sum" or "none".
        softcap: Applies `softcap * tanh(input / softcap)` before the temperature.
        teacher_softcap: The same for `teacher`.

    Returns:
        A scalar, or with "none" one value per row. It is float32 for 16-bit logits.

    Example::

        >>> student = torch.tensor([[1.0, 2.0, 3.0], [1.0, 0.0, -1.0]])
        >>> fs.divergence(student, torch.zeros(2, 3))
        tensor(0.3090)
    """
    if has_tensor_like(input, teacher, temperature, where):
        return dispatch_tensor_like(divergence, locals())
    temperature_number, temperatures = split_number_or_tensor(temperature)
    is_reverse = isinstance(beta, (float, int)) and beta == 1
    arguments = *((teacher, input) if is_reverse else (input, teacher)), temperatures, where
    options = dim, type(dim), beta, is_reverse, temperature_number, reduction
    key = (divergence, *options, softcap, teacher_softcap), arguments
    if call := lookup_call(key):
        return _reduce_rows(run_divergence(call, arguments), where, reduction)

    dim = checks.check_class_dim(input, dim)
    checks.check_tensor("teacher", teacher, input)
    checks.check_float_dtype("teacher", teacher.dtype)
    if teacher.shape != input.shape:
        raise RuntimeError(
            f"teacher must have input's shape, {tuple(input.shape)}, got {tuple(teacher.shape)}"
        )
    dtype = get_compute_dtype(torch.promote_types(input.dtype, teacher.dtype))
    spec, temperatures, is_reverse = _check_options(
        input, dim, dtype, beta, temperature, where, reduction, softcap, teacher_softcap
    )
    sides = (teacher, input) if is_reverse else (input, teacher)
    inputs = DivergenceInputs(*sides, temperatures, where)
    if checks.has_dtensor(*inputs):
        from ..dtensor import operations as dtensor

        return _reduce_rows(dtensor.compute_divergence(inputs, spec), where, reduction)
    return _reduce_rows(dispatch_divergence(inputs, spec, ALL_CLASSES, key), where, reduction)


def linear_divergence(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    *,
    linear_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    chunk_size: int | None = None,
    beta: float = 0.0,
    temperature: float | Tensor = 1.0,
    where: Tensor | None = None,
    reduction: str = "mean",
    softcap: float | None = None,
    teacher_softcap: float | None = None,
) -> Tensor:
    """Computes `divergence` between the outputs of two `F.linear` layers, in chunks of tokens.

    No logits are computed where `where` is False. Those of a 16-bit layer stay float32, since
    rounding them would distort a small divergence.

    Args:
        input: The student's hidden states, `(..., features)`.
        linear_weight: The student's weight, `(classes, features)`.
        teacher_input: `(..., teacher_features)`. Its dtype may differ from that of `input`.
        teacher_weight: `(classes, teacher_features)`.
        linear_bias, teacher_bias: `(classes,)`.
        chunk_size: The maximum number of tokens whose logits are materialized at once.
        beta, temperature, where, reduction, softcap, teacher_softcap: As in `divergence`.

    Returns:
        A scalar, or with "none" one value per token. It is float32 for 16-bit layers.

    Example::

        >>> weight = torch.tensor([[1.0, 1.0], [2.0, 0.0], [3.0, -1.0]])
        >>> fs.linear_divergence(torch.eye(2), weight, torch.ones(2, 4), torch.zeros(3, 4))
        tensor(0.3090)
    """
    if has_tensor_like(input, linear_weight, linear_bias, temperature, where) or has_tensor_like(
        teacher_input, teacher_weight, teacher_bias
    ):
        return dispatch_tensor_like(linear_divergence, locals())
    head = check_linear_layer(input, linear_weight, linear_bias)
    names = "teacher_input", "teacher_weight", "teacher_bias"
    teacher = check_linear_layer(teacher_input, teacher_weight, teacher_bias, names)
    checks.check_tensor("teacher_input", teacher_input, input)
    if teacher_input.shape[:-1] != input.shape[:-1]:
        raise RuntimeError(
            f"teacher_input must have input's leading shape, {tuple(input.shape[:-1])}, "
            f"got {tuple(teacher_input.shape[:-1])}"
        )
    if teacher_weight.shape[0] != linear_weight.shape[0]:
        raise RuntimeError(
            f"teacher_weight must have linear_weight's {linear_weight.shape[0]} classes, "
            f"got {teacher_weight.shape[0]}"
        )
    dtype = get_compute_dtype(torch.promote_types(input.dtype, teacher_input.dtype))
    spec, temperatures, is_reverse = _check_options(
        input, input.ndim - 1, dtype, beta, temperature, where, reduction, softcap, teacher_softcap
    )
    head, teacher = (teacher, head) if is_reverse else (head, teacher)
    head, labels = head._replace(temperature=temperatures), Labels(where)
    linear = make_linear_spec(head, chunk_size, round_logits=False)
    teacher_linear = make_linear_spec(teacher, chunk_size, round_logits=False)
    settings = DivergenceSettings(spec, linear, teacher_linear, ALL_CLASSES, reduction != "none")
    if checks.has_dtensor(*head, *teacher, where):
        from ..dtensor import operations as dtensor

        result = dtensor.compute_linear_divergence(head, teacher, labels, settings)
    else:
        result = dispatch_linear_divergence(head, teacher, labels, settings)
    if reduction != "mean":
        return result
    return _divide_by_row_count(result, math.prod(input.shape[:-1]), where)


def _check_options(
    input: Tensor,
    dim: int,
    dtype: torch.dtype,
    beta: Any,
    temperature: Any,
    where: Any,
    reduction: Any,
    softcap: Any,
    teacher_softcap: Any,
) -> tuple[DivergenceSpec, Tensor | None, bool]:
    """Returns the spec, the per-row temperatures, and whether the caller must swap the sides.

    The kernels compute the reverse KL, `beta=1`, as the forward KL of the swapped sides.
    """
    checks.check_loss_options(reduction, 0.0, 0.0)
    beta, cap = checks.check_unit_interval("beta", beta), checks.check_softcap(softcap, dtype)
    teacher_cap = checks.check_softcap(teacher_softcap, dtype, "teacher_softcap")
    scale, temperatures = checks.check_temperature(temperature, input, dim, dtype)
    if where is not None:
        checks.check_where(where, input, dim)
    if is_reverse := beta == 1:
        beta, cap, teacher_cap = 0.0, teacher_cap, cap
    spec = DivergenceSpec(dim, state.forced_backend, dtype, scale, cap, teacher_cap, beta)
    return spec, temperatures, is_reverse


def _reduce_rows(rows: Tensor, where: Tensor | None, reduction: str) -> Tensor:
    if reduction == "none":
        return rows
    if reduction == "mean" and where is None and not checks.has_dtensor(rows):
        return rows.mean()
    total = sum_rows(rows)
    return total if reduction == "sum" else _divide_by_row_count(total, rows.numel(), where)


def _divide_by_row_count(total: Tensor, row_count: int, where: Tensor | None) -> Tensor:
    """Counts only the rows that `where` selects, if it is given."""
    if where is None:
        return total / row_count if row_count else compute_mean(total, total.new_zeros(()))
    count = where.sum()
    if checks.has_dtensor(count):
        count = count.full_tensor()  # type: ignore[attr-defined]
    return compute_mean(total, count)
