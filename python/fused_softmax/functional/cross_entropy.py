"""Cross-entropy, from logits or from the linear layer that computes them."""

from torch import Tensor

from fused_softmax_kernels.reference.rows import compute_mean
from fused_softmax_kernels.signatures import Logits, Record, RowStats

from ..linear.cross_entropy import LossSettings, dispatch_linear_loss
from ..linear.strategy import Strategy, select_strategy
from ..linear.unfused import compute_unfused_logits
from ..ops.cross_entropy import dispatch_cross_entropy, run_cross_entropy
from ..ops.vocab_parallel import ALL_CLASSES
from ..runtime.backends import state
from ..runtime.call_cache import lookup_call, split_number_or_tensor
from ..runtime.cross_entropy import compute_row_losses, get_loss_stats
from ..runtime.row_stats import StatsSpec
from . import checks
from .linear_checks import add_low_rank, check_linear_layer, make_linear_spec
from .row_stats import compute_head_stats, compute_logit_stats, sum_rows
from .softmax import fused_softmax, softmax
from .tensor_like import dispatch_tensor_like, flatten_pairs, has_tensor_like


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    dim: int = 1,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """Computes `F.cross_entropy` of `z = softcap * tanh(input / softcap) / temperature`.

    Args:
        input: Logits, with the classes in `dim`.
        target: Class indices in the shape of `input` without `dim`, or probabilities in its shape.
        weight: One weight per class.
        dim: The dimension of the classes.
        ignore_index: A row with this target has loss 0 and gradient 0, and "mean" excludes it.
        reduction: "mean", "sum" or "none".
        label_smoothing: The fraction of the target that is spread over all classes, from 0 to 1.
        temperature: A positive number, or a tensor with one value per row.
        softcap: The bound on the logits' magnitude. Default: no soft cap.
        z_loss: Adds `z_loss * logsumexp(z) ** 2` to each row's loss, before the reduction.

    Returns:
        A scalar, or with "none" one loss per row. It is float32 for a 16-bit `input`.

    Example::

        >>> logits = torch.tensor([[1.0, 2.0, 3.0], [1.0, 0.0, -1.0]])
        >>> fs.cross_entropy(logits, torch.tensor([2, 1]))
        tensor(0.9076)
        >>> fs.cross_entropy(logits, torch.tensor([2, -100]))
        tensor(0.4076)
    """
    if has_tensor_like(input, target, weight, temperature):
        return dispatch_tensor_like(cross_entropy, locals())
    temperature_number, temperatures = split_number_or_tensor(temperature)
    # The fields of `Logits` and `Labels`, as a plain tuple, which is faster to build.
    if type(target) is Tensor and target.is_floating_point():
        arguments: Record = input, None, temperatures, None, target, weight
    else:
        arguments = input, None, temperatures, target, None, weight
    options = dim, ignore_index, reduction, label_smoothing, temperature_number, softcap, z_loss
    key = (cross_entropy, type(dim), type(ignore_index), *options), arguments
    if call := lookup_call(key):  # an earlier call has validated this layout and these options
        return run_cross_entropy(call, arguments)

    dim, ignore_index = checks.check_class_dim(input, dim), checks.check_ignore_index(ignore_index)
    smoothing, z_loss = checks.check_loss_options(reduction, label_smoothing, z_loss)
    shape = tuple(input.shape)
    labels, dtype = checks.check_labels(target, weight, input, shape, dim, ignore_index)
    scale, temperatures = checks.check_temperature(temperature, input, dim, dtype)
    logits, cap = Logits(input, None, temperatures), checks.check_softcap(softcap, dtype)
    spec = StatsSpec(dim, state.forced_backend, dtype, scale, cap, ignore_index, smoothing)
    # The single-kernel loss supports neither DTensors nor gradients of these tensors.
    unsupported = labels.soft, weight, temperatures if z_loss else None
    needs_unsupported_grad = any(t is not None and t.requires_grad for t in unsupported)
    if needs_unsupported_grad or checks.has_dtensor(*logits, *labels):
        requested = get_loss_stats(labels, smoothing, z_loss, weight_sum=reduction == "mean")
        stats = compute_logit_stats(logits, labels, spec, requested)
        return _compose_loss(stats, smoothing, z_loss, reduction, class_count=shape[dim])
    includes_soft_loss = smoothing != 0 or labels.soft is not None
    spec = spec._replace(includes_soft_loss=includes_soft_loss, z_loss=z_loss)
    return dispatch_cross_entropy(logits, labels, spec, reduction, key)


def _compose_loss(
    stats: RowStats, smoothing: float, z_loss: float, reduction: str, class_count: int
) -> Tensor:
    """Computes the loss from separate row statistics."""
    losses = compute_row_losses(stats, smoothing, z_loss)
    if reduction == "none":
        return losses
    loss_sum = sum_rows(losses)
    if reduction == "sum":
        return loss_sum
    if stats.weight_sum is not None:
        return compute_mean(loss_sum, stats.weight_sum)
    return loss_sum / (losses.numel() if class_count else 0)  # NaN without classes, as in PyTorch


def softmax_with_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    dim: int = 1,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Computes a classifier's probabilities and its loss.

    The loss is differentiated with respect to the logits directly, not through the probabilities.

    Args:
        input: Logits, with the classes in `dim`.
        target, weight, dim, ignore_index: As in `cross_entropy`.
        reduction, label_smoothing, z_loss: As in `cross_entropy`.
        temperature, softcap: As in `cross_entropy`. They apply to both results.

    Returns:
        `(probabilities, loss)`, both differentiable.

    Example::

        >>> logits = torch.tensor([[1.0, 2.0, 3.0], [1.0, 0.0, -1.0]])
        >>> probabilities, loss = fs.softmax_with_cross_entropy(logits, torch.tensor([2, 1]))
        >>> probabilities[0], loss
        (tensor([0.0900, 0.2447, 0.6652]), tensor(0.9076))
    """
    if has_tensor_like(input, target, weight, temperature):
        return dispatch_tensor_like(softmax_with_cross_entropy, locals())
    loss = cross_entropy(
        input,
        target,
        weight,
        dim=dim,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        temperature=temperature,
        softcap=softcap,
        z_loss=z_loss,
    )
    dim = checks.check_class_dim(input, dim)
    if softcap is None:
        return softmax(input, dim, temperature=temperature), loss
    return fused_softmax(input, dim, None, temperature, None, None, None, False, softcap), loss


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    low_rank: tuple[Tensor, Tensor] | None = None,
    weight: Tensor | None = None,
    chunk_size: int | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """Computes `cross_entropy(F.linear(input, linear_weight, linear_bias), target, dim=-1)`.

    The logits are computed in chunks of tokens, and not at all for ignored tokens.

    Args:
        input: Hidden states, `(..., features)`.
        linear_weight: `(classes, features)`, or `(classes, *out_features, features)`, which is not
            chunked.
        target: Class indices, `(...)`, or probabilities, `(..., classes)`.
        linear_bias: `(classes,)`.
        low_rank: A pair of shapes `(..., rank)` and `(classes, rank)`, whose `F.linear` is added to
            the logits, as LoRA does. It may be float32 where `input` is 16-bit.
        weight: One weight per class, as in `cross_entropy`.
        chunk_size: The maximum number of tokens whose logits are materialized at once. By default
            it depends on the device, and is exceeded where that takes less memory.
        ignore_index, reduction, label_smoothing: As in `cross_entropy`.
        temperature, softcap, z_loss: As in `cross_entropy`.

    Returns:
        A scalar, or with "none" one loss per token. It is float32 for a 16-bit `input`.

    Example::

        >>> hidden, target = torch.eye(2), torch.tensor([2, 1])
        >>> weight = torch.tensor([[1.0, 1.0], [2.0, 0.0], [3.0, -1.0]])
        >>> fs.linear_cross_entropy(hidden, weight, target)
        tensor(0.9076)
        >>> low_rank = torch.ones(2, 1), torch.tensor([[0.0], [1.0], [0.0]])
        >>> fs.linear_cross_entropy(hidden, weight, target, low_rank=low_rank)
        tensor(0.7586)
    """
    if has_tensor_like(
        input, linear_weight, target, linear_bias, weight, temperature, *flatten_pairs([low_rank])
    ):
        return dispatch_tensor_like(linear_cross_entropy, locals())
    head = check_linear_layer(input, linear_weight, linear_bias, allow_out_features=True)
    head = add_low_rank(head, low_rank)
    smoothing, z_loss = checks.check_loss_options(reduction, label_smoothing, z_loss)
    dim, ignore_index = input.ndim - 1, checks.check_ignore_index(ignore_index)
    shape = (*input.shape[:-1], *linear_weight.shape[:-1])
    labels, dtype = checks.check_labels(target, weight, input, shape, dim, ignore_index)
    linear = make_linear_spec(head, chunk_size, round_logits=True)
    strategy, linear = select_strategy(head, labels, linear, reduction)
    if strategy is Strategy.UNFUSED:
        return cross_entropy(
            compute_unfused_logits(head, labels, ignore_index),
            target,
            weight,
            dim=dim,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=smoothing,
            temperature=temperature,
            softcap=softcap,
            z_loss=z_loss,
        )

    scale, temperatures = checks.check_temperature(temperature, input, dim, dtype)
    head, cap = head._replace(temperature=temperatures), checks.check_softcap(softcap, dtype)
    spec = StatsSpec(dim, state.forced_backend, dtype, scale, cap, ignore_index, smoothing)
    if strategy is not Strategy.SAVE_GRADS:
        requested = get_loss_stats(labels, smoothing, z_loss, weight_sum=reduction == "mean")
        stats = compute_head_stats(head, labels, spec, linear, requested)
        return _compose_loss(stats, smoothing, z_loss, reduction, class_count=shape[dim])
    settings = LossSettings(spec, linear, ALL_CLASSES, z_loss)
    if checks.has_dtensor(*head, *labels):
        from ..dtensor import operations as dtensor

        loss_sum, weight_sum = dtensor.compute_linear_loss(head, labels, settings)
    else:
        loss_sum, weight_sum = dispatch_linear_loss(head, labels, settings)
    return loss_sum if reduction == "sum" else compute_mean(loss_sum, weight_sum)
