"""Draws a class from each row of logits."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_softmax_kernels.signatures import RandomSource, SoftmaxInputs

from ..ops.sample import dispatch_sample, run_sample
from ..runtime.backends import state
from ..runtime.call_cache import lookup_call, split_number_or_tensor
from ..runtime.dtypes import get_compute_dtype
from ..runtime.random import draw_random_bits, is_capturing
from ..runtime.select import SelectSpec
from . import checks
from .filters import check_filters, split_filters
from .tensor_like import dispatch_tensor_like, has_tensor_like


class Sample(NamedTuple):
    """The result of `sample`, with one value per row."""

    indices: Tensor
    log_probs: Tensor  # under the filtered distribution


def sample(
    input: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = None,
    min_p: float | Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    softcap: float | None = None,
    generator: torch.Generator | None = None,
    seed: Tensor | None = None,
    offset: int | Tensor | None = None,
) -> Sample:
    """Draws one class per row from `softmax` of `input` with the same options.

    `temperature`, the filters and `offset` are each a number, or a tensor with one value per row.
    The filters apply in the order below, and keep every class that ties with the last one kept.

    Args:
        input: Logits, with the classes last.
        temperature: Divides the logits. 0 selects the first argmax of the logits plus `bias`.
        top_k: Keeps the `top_k` most probable classes. 0 keeps all.
        top_p: Keeps the fewest most probable classes whose probabilities sum to `top_p` or more.
        min_p: Keeps the classes whose probability is at least `min_p` times the largest.
        mask: Boolean, broadcasts to `input`. A class that is False is never drawn.
        bias: Added after the temperature, broadcasts to `input`.
        softcap: Applies `softcap * tanh(input / softcap)` before the temperature.
        generator: The source of random numbers. Default: the device's default generator.
        seed: One integer per row, in place of `generator`. A row's draw then depends only on its
            logits, settings, seed and offset.
        offset: The position in each seed's sequence, such as the token's index. Default: 0.

    Returns:
        `Sample(indices, log_probs)`, in the shape of `input` without its last dimension.

    Example::

        >>> logits = torch.tensor([[0.0, 9.0, 1.0], [8.0, 0.0, 1.0]])
        >>> fs.sample(logits, top_p=0.9, seed=torch.tensor([7, 8])).indices
        tensor([1, 0])
    """
    if has_tensor_like(input, temperature, top_k, top_p, min_p, mask, bias, seed, offset):
        return dispatch_tensor_like(sample, locals())
    offset_value, offsets = 0, None
    if not (None is generator is offset):
        offset_value, offsets = _check_random_options(input, generator, seed, offset)
    temperature_number, temperatures = split_number_or_tensor(temperature)
    filter_options, filter_tensors = split_filters(top_k, top_p, min_p)
    arguments, random_tensors = (input, mask, temperatures, bias), (seed, offsets, None)
    options = sample, temperature_number, softcap, *filter_options
    key = options, arguments + filter_tensors + random_tensors
    if (call := lookup_call(key)) and not is_capturing(input):
        return Sample(
            *run_sample(call, arguments, filter_tensors, random_tensors, offset_value, generator)
        )

    dim = checks.check_class_dim(input, -1)
    if input.shape[-1] == 0:
        raise ValueError(f"input must have at least one class, got shape {tuple(input.shape)}")
    x, dtype = _detach(input), get_compute_dtype(input.dtype)
    if not isinstance(temperature, Tensor) and checks.check_number("temperature", temperature) <= 0:
        if temperature < 0:
            raise ValueError(f"temperature must not be negative, got {temperature}")
        scale, temperatures = math.inf, None
    else:
        scale, temperatures = checks.check_temperature(temperature, x, dim, dtype)
    logits = SoftmaxInputs(
        x,
        None if mask is None else checks.check_mask(mask, x),
        None if temperatures is None else _detach(temperatures),
        None if bias is None else _detach(checks.check_bias(bias, x)),
    )
    filters, filter_values = check_filters(top_k, top_p, min_p, x)
    cap = checks.check_softcap(softcap, dtype)
    spec = SelectSpec(state.forced_backend, dtype, scale, *filter_values, cap)
    random = RandomSource(
        None if seed is None else _check_counter("seed", seed, x),
        None if offsets is None else _check_counter("offset", offsets, x),
    )
    if not checks.has_dtensor(*logits, *filters, *random):
        return Sample(*dispatch_sample(logits, filters, random, spec, offset_value, generator, key))

    from ..dtensor.shards import Shards

    if seed is None:  # for all rows, so that each rank's rows get different numbers
        random = RandomSource(bits=draw_random_bits(x, generator))
    shards = Shards((*logits, *filters, *random), dim, gather_classes=True)
    local_records = shards.to_local(logits), shards.to_local(filters), shards.to_local(random)
    return Sample(*map(shards.wrap_rows, dispatch_sample(*local_records, spec, offset_value, None)))


def _detach(t: Tensor) -> Tensor:
    return t.detach() if t.requires_grad else t


def _check_counter(name: str, t: Any, x: Tensor) -> Tensor:
    """`seed` and `offset` broadcast against the rows, so that `(batch, 1)` is one per request."""
    checks.check_tensor(name, t)
    if t.ndim not in (0, x.ndim - 1, x.ndim):
        raise RuntimeError(
            f"{name} must have one dimension per row dimension of input {tuple(x.shape)}, "
            f"got shape {tuple(t.shape)}"
        )
    return checks.check_per_row_integers(name, t[..., None] if t.ndim == x.ndim - 1 else t, x)


def _check_random_options(
    input: Tensor, generator: Any, seed: Any, offset: Any
) -> tuple[int, Tensor | None]:
    """Returns `(offset, None)` for a number and `(0, offset)` for a tensor.

    These options are not in the call's key, so this runs on every call that has one.
    """
    if generator is not None:
        if not isinstance(generator, torch.Generator):
            raise TypeError(f"generator must be a torch.Generator, got {type(generator).__name__}")
        if seed is not None:
            raise ValueError("generator and seed are alternatives: pass only one of them")
        checks.check_tensor("input", input)
        if generator.device.type != input.device.type and not input.is_meta:
            raise RuntimeError(
                f"generator must be on input's device, {input.device}, got {generator.device}"
            )
    if offset is None:
        return 0, None
    if seed is None:
        raise ValueError("offset requires seed, got seed=None")
    if isinstance(offset, Tensor):
        return 0, offset
    offset = checks.check_integer("offset", offset)
    if not -(2**63) <= offset < 2**63:
        raise ValueError(f"offset must fit in 64 bits, got {offset}")
    return offset, None
