"""Per-token statistics, from logits or from the linear layer that computes them."""

import dataclasses

import torch
from torch import Tensor

from fused_softmax_kernels.signatures import Labels, Logits, RequestedStats, RowStats

from ..linear.strategy import select_strategy
from ..ops.row_stats import run_row_stats
from ..runtime.backends import state
from ..runtime.call_cache import lookup_call, split_number_or_tensor
from ..runtime.dtypes import get_compute_dtype
from ..runtime.row_stats import StatsSpec
from . import checks
from .linear_checks import add_low_rank, check_linear_layer, make_linear_spec
from .row_stats import compute_head_stats, compute_logit_stats
from .tensor_like import dispatch_tensor_like, flatten_pairs, has_tensor_like


@dataclasses.dataclass(eq=False)
class TokenStats:
    """Per-token statistics. An attribute that was not requested is None.

    Attributes:
        log_probs: Each target's log-probability, in the targets' shape. 0 where it is ignored.
        entropy: Each token's entropy. 0 where all its targets are ignored.
        argmax: Each token's most probable class. `ignore_index` where all its targets are ignored.
    """

    log_probs: Tensor | None
    entropy: Tensor | None = None
    argmax: Tensor | None = None


torch.export.register_dataclass(TokenStats, serialized_type_name="fused_softmax.TokenStats")


def token_stats(
    input: Tensor,
    target: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    ignore_index: int = -100,
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
    entropy: bool = False,
    argmax: bool = False,
) -> TokenStats:
    """Computes the targets' log-probabilities, entropy and argmax in one read of the logits.

    Args:
        input: Logits, `(..., classes)`.
        target: Class indices, `(...)` or `(..., K)`. They are not shifted. May be None if `entropy`
            or `argmax` is requested.
        mask: Boolean, broadcasts to `input`. An entry that is False has probability 0.
        ignore_index: The target whose log-probability and gradient are 0.
        temperature: A positive number, or a tensor with one value per token.
        softcap: Applies `softcap * tanh(input / softcap)` before the temperature.
        entropy: Whether to compute each token's entropy.
        argmax: Whether to compute each token's most probable class.

    Returns:
        A `TokenStats`. `log_probs` and `entropy` are differentiable, and at least float32.

    Example::

        >>> logits = torch.tensor([[1.0, 2.0, 3.0], [1.0, 0.0, -1.0]])
        >>> stats = fs.token_stats(logits, torch.tensor([2, 1]), entropy=True, argmax=True)
        >>> stats.log_probs, stats.entropy, stats.argmax
        (tensor([-0.4076, -1.4076]), tensor([0.8324, 0.8324]), tensor([2, 0]))
    """
    if has_tensor_like(input, target, mask, temperature):
        return dispatch_tensor_like(token_stats, locals())
    temperature_number, temperatures = split_number_or_tensor(temperature)
    arguments = input, mask, temperatures, target, None, None
    options = ignore_index, type(ignore_index), temperature_number, softcap, entropy, argmax
    key = (token_stats, *options), arguments
    if call := lookup_call(key):
        return _make_token_stats(run_row_stats(call, arguments))

    dim = checks.check_class_dim(input, -1)
    labels = checks.check_token_targets(target, input, input.shape[-1], entropy or argmax)
    mask = mask if mask is None else checks.check_mask(mask, input)
    dtype, ignore_index = get_compute_dtype(input.dtype), checks.check_ignore_index(ignore_index)
    scale, temperatures = checks.check_temperature(temperature, input, dim, dtype)
    cap = checks.check_softcap(softcap, dtype)
    spec = StatsSpec(dim, state.forced_backend, dtype, scale, cap, ignore_index)
    logits, requested = Logits(input, mask, temperatures), _request_stats(labels, entropy, argmax)
    return _make_token_stats(compute_logit_stats(logits, labels, spec, requested, key))


def linear_token_stats(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor | None = None,
    *,
    linear_bias: Tensor | None = None,
    low_rank: tuple[Tensor, Tensor] | None = None,
    chunk_size: int | None = None,
    ignore_index: int = -100,
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
    entropy: bool = False,
    argmax: bool = False,
) -> TokenStats:
    """Computes `token_stats(F.linear(input, linear_weight, linear_bias), target)` in chunks.

    The logits of a 16-bit `input` stay float32, since rounding them would change the probability
    ratios that PPO clips.

    Args:
        input: Hidden states, `(..., features)`.
        linear_weight: `(classes, features)`.
        linear_bias, low_rank, chunk_size: As in `linear_cross_entropy`.
        target, ignore_index, temperature, softcap, entropy, argmax: As in `token_stats`.

    Returns:
        A `TokenStats`. `log_probs` and `entropy` are differentiable, and at least float32.

    Example::

        >>> weight = torch.tensor([[1.0, 1.0], [2.0, 0.0], [3.0, -1.0]])
        >>> fs.linear_token_stats(torch.eye(2), weight, torch.tensor([2, 1])).log_probs
        tensor([-0.4076, -1.4076])
    """
    if has_tensor_like(
        input, linear_weight, target, linear_bias, temperature, *flatten_pairs([low_rank])
    ):
        return dispatch_tensor_like(linear_token_stats, locals())
    head = check_linear_layer(input, linear_weight, linear_bias)
    head = add_low_rank(head, low_rank)
    dim = input.ndim - 1
    labels = checks.check_token_targets(target, input, linear_weight.shape[0], entropy or argmax)
    linear = make_linear_spec(head, chunk_size, round_logits=False)
    dtype, ignore_index = linear.logits_dtype, checks.check_ignore_index(ignore_index)
    scale, temperatures = checks.check_temperature(temperature, input, dim, dtype)
    cap = checks.check_softcap(softcap, dtype)
    spec = StatsSpec(dim, state.forced_backend, dtype, scale, cap, ignore_index)
    head = head._replace(temperature=temperatures)
    requested = _request_stats(labels, entropy, argmax)
    _, linear = select_strategy(head, labels, linear, reduction=None)
    return _make_token_stats(compute_head_stats(head, labels, spec, linear, requested))


def _request_stats(labels: Labels, entropy: bool, argmax: bool) -> RequestedStats:
    return RequestedStats(labels.target is not None, entropy=bool(entropy), argmax=bool(argmax))


def _make_token_stats(stats: RowStats) -> TokenStats:
    # Negation would return -0.0 for an ignored token.
    log_probs = None if stats.loss is None else torch.rsub(stats.loss, 0)
    return TokenStats(log_probs, stats.entropy, stats.argmax)
