"""The steps that the decompositions share. See `signatures` for `u`, `d`, `p` and `q`."""

from math import inf, nan

import torch
from torch import Tensor

from ..signatures import Labels, Logits, Scalars, require_tensor

NO_LABELS = Labels()


def multiply_or_zero(weight: Tensor, value: Tensor) -> Tensor:
    """Returns `weight * value`. The result and its derivatives are 0 for `0 * inf`."""
    return weight * value.masked_fill((weight == 0) & value.isinf(), 0)


def compute_mean(loss_sum: Tensor, weight_sum: Tensor) -> Tensor:
    """Returns NaN if `weight_sum` is 0, as PyTorch does, but with a gradient of 0."""
    is_empty = weight_sum == 0
    divided = loss_sum / weight_sum.masked_fill(is_empty, 1)
    return torch.where(is_empty, loss_sum.detach() / weight_sum, divided)


class Rows:
    """A call's operands, in the compute dtype, and reshaped to broadcast against `x`."""

    def __init__(
        self, dim: int, logits: Logits, scalars: Scalars, labels: Labels = NO_LABELS
    ) -> None:
        x, self.mask, temperature = logits
        self.dim, self.scalars, self.shape, self.device = dim, scalars, x.shape, x.device
        self.class_shape = [-1 if axis == dim else 1 for axis in range(x.ndim)]
        use_float64 = any(t is not None and t.dtype == torch.float64 for t in (*logits, *labels))
        self.compute_dtype = torch.float64 if use_float64 else torch.float32
        self.x = x.to(self.compute_dtype)
        self.scale: Tensor | float = scalars.scale
        if temperature is not None:
            temperature = self.expand_row_values(temperature)
            self.scale = 1 / temperature.where(temperature > 0, nan)
        target, soft, weight = labels
        self.target = None if target is None else self.expand_row_values(target)
        self.soft = None if soft is None else soft.to(self.compute_dtype)
        self.weight = (
            None if weight is None else weight.to(self.compute_dtype).reshape(self.class_shape)
        )
        self.non_ignored = None if self.target is None else self.target != scalars.ignore_index

    def expand_row_values(self, t: Tensor) -> Tensor:
        t = t.to(self.compute_dtype) if t.is_floating_point() else t.long()
        return t.reshape(self.class_shape) if t.ndim == 0 else t.unsqueeze(self.dim)

    def sum(self, t: Tensor) -> Tensor:
        return t.sum(self.dim, keepdim=True)

    def fill_masked(self, t: Tensor, fill: float) -> Tensor:
        return t if self.mask is None else t.where(self.mask, fill)

    def fill_ignored(self, t: Tensor, fill: float = 0) -> Tensor:
        return t if self.non_ignored is None else t.where(self.non_ignored, fill)

    def compute_logits(self) -> Tensor:
        """Returns `u`."""
        x = self.fill_ignored(self.x)
        if cap := self.scalars.softcap:
            x = cap * torch.tanh(self.fill_masked(x, 0) / cap)
        return self.fill_masked(x, -inf)

    def get_safe_max(self, max_logit: Tensor) -> Tensor:
        """Returns `max_logit` if it is finite, 0 for a fully masked row, and otherwise NaN."""
        safe_max = max_logit.where(max_logit.isfinite(), nan)
        return safe_max if self.mask is None else safe_max.where(self.mask.any(self.dim, True), 0)

    def apply_scale(self, shifted_logits: Tensor) -> Tensor:
        if not isinstance(self.scale, Tensor):
            return shifted_logits if self.scale == 1 else shifted_logits * self.scale
        is_infinite = shifted_logits == -inf  # must not reach the temperature's gradient
        return torch.where(
            is_infinite,
            shifted_logits * self.scale.detach(),
            shifted_logits.masked_fill(is_infinite, 0) * self.scale,
        )

    def compute_x_grad(self, d_d: Tensor) -> Tensor:
        """`d_d` is the gradient of `d`."""
        if cap := self.scalars.softcap:
            d_d = d_d * (1 - torch.tanh(self.fill_masked(self.x, 0) / cap) ** 2)
        return self.fill_ignored(self.fill_masked(d_d * self.scale, 0))

    def compute_temperature_grad(self, d_d: Tensor, d: Tensor) -> Tensor:
        terms = self.fill_masked(d_d * d.masked_fill(d == -inf, 0), 0)
        return self.fill_ignored(-self.sum(terms) * self.scale).squeeze(self.dim)

    def is_class(self, index: Tensor) -> Tensor:
        return (
            torch.arange(self.shape[self.dim], device=self.device).reshape(self.class_shape)
            == index
        )

    def gather_target_weights(self) -> Tensor:
        """Uses `torch.embedding`, which checks its bounds even under vmap."""
        if self.weight is None:
            table = torch.ones(
                self.shape[self.dim], 1, dtype=self.compute_dtype, device=self.device
            )
        else:
            table = self.weight.reshape(-1, 1)
        weights = torch.embedding(table, self.fill_ignored(require_tensor(self.target)))
        return self.fill_ignored(weights[..., 0])

    def compute_target_probs(self) -> Tensor:
        """Returns `q`."""
        q = torch.full(
            (), self.scalars.uniform_coefficient, dtype=self.compute_dtype, device=self.device
        )
        if self.soft is not None:
            q = q + self.scalars.soft_coefficient * self.soft
        return (q if self.weight is None else q * self.weight).expand(self.shape)
