"""The functions as modules, with the arguments and state dicts of their `torch.nn` counterparts."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .functional import checks
from .functional.cross_entropy import cross_entropy, linear_cross_entropy
from .functional.divergence import divergence
from .functional.softmax import log_softmax, softmax


class _TemperatureModule(nn.Module):
    """Stores `temperature` as a parameter, a non-persistent buffer or a float, by its type."""

    temperature: float | Tensor
    _option_names: tuple[str, ...]

    def __init__(self, temperature: float | Tensor) -> None:
        super().__init__()  # also initializes a subclass's `torch.nn` base, with its defaults
        if isinstance(temperature, nn.Parameter):
            self.temperature = temperature
        elif isinstance(temperature, Tensor):
            self.register_buffer("temperature", temperature, persistent=False)
        else:
            self.temperature = checks.check_positive("temperature", temperature)

    def extra_repr(self) -> str:
        def format_value(value: Any) -> str:
            return f"Tensor{tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)

        return ", ".join(
            f"{name}={format_value(getattr(self, name))}" for name in self._option_names
        )


class _SoftmaxBase(_TemperatureModule):
    _option_names = ("dim", "temperature")

    def __init__(self, dim: int | None = None, *, temperature: float | Tensor = 1.0) -> None:
        super().__init__(temperature)
        self.dim = dim if dim is None else checks.check_integer("dim", dim)


class Softmax(_SoftmaxBase, nn.Softmax):
    """Applies `fused_softmax.softmax` over `dim`. A subclass of `torch.nn.Softmax`.

    `forward(input, mask=None, bias=None)` adds `bias` after the temperature, and returns 0 where
    `mask` is False.

    Args:
        dim: The class dimension. `None` selects the last of up to two dimensions.
        temperature: Divides the logits. A positive number, or a tensor with one value per row. An
            `nn.Parameter` is learned, and is part of the state dict.

    Shape:
        - Input: any shape. `mask` and `bias` broadcast to it.
        - Output: probabilities, in the shape and dtype of the input.

    Example::

        >>> softmax = fs.Softmax(dim=-1, temperature=2.0)
        >>> softmax(torch.tensor([0.0, 2.0, 4.0]), mask=torch.tensor([True, True, False]))
        tensor([0.2689, 0.7311, 0.0000])
    """

    def forward(
        self, input: Tensor, mask: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        return softmax(input, self.dim, temperature=self.temperature, mask=mask, bias=bias)


class LogSoftmax(_SoftmaxBase, nn.LogSoftmax):
    """Applies `fused_softmax.log_softmax` over `dim`. A subclass of `torch.nn.LogSoftmax`.

    `forward(input, mask=None, bias=None)` adds `bias` after the temperature, and returns -inf where
    `mask` is False.

    Args:
        dim: The class dimension. `None` selects the last of up to two dimensions.
        temperature: Divides the logits. A positive number, or a tensor with one value per row. An
            `nn.Parameter` is learned, and is part of the state dict.

    Shape:
        - Input: any shape. `mask` and `bias` broadcast to it.
        - Output: log-probabilities, in the shape and dtype of the input.

    Example::

        >>> log_softmax = fs.LogSoftmax(dim=-1)
        >>> log_softmax(torch.tensor([1.0, 2.0, 3.0]))
        tensor([-2.4076, -1.4076, -0.4076])
    """

    def forward(
        self, input: Tensor, mask: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        return log_softmax(input, self.dim, temperature=self.temperature, mask=mask, bias=bias)


_LOSS_OPTION_NAMES = (
    "ignore_index",
    "reduction",
    "label_smoothing",
    "temperature",
    "softcap",
    "z_loss",
)


class _CrossEntropyBase(_TemperatureModule):
    weight: Tensor | None

    def __init__(
        self,
        weight: Tensor | None,
        ignore_index: int,
        reduction: str,
        label_smoothing: float,
        temperature: float | Tensor,
        softcap: float | None,
        z_loss: float,
    ) -> None:
        super().__init__(temperature)
        self.register_buffer("weight", weight)
        self.ignore_index, self.reduction = checks.check_ignore_index(ignore_index), reduction
        self.label_smoothing, self.z_loss = checks.check_loss_options(
            reduction, label_smoothing, z_loss
        )
        self.softcap = softcap if softcap is None else checks.check_positive("softcap", softcap)

    def _get_loss_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _LOSS_OPTION_NAMES}


class CrossEntropyLoss(_CrossEntropyBase, nn.CrossEntropyLoss):
    """Applies `fused_softmax.cross_entropy`. A subclass of `torch.nn.CrossEntropyLoss`.

    Args:
        weight: One weight per class, stored as a buffer.
        dim: The class dimension of the input.
        ignore_index: A row with this target has loss 0 and gradient 0.
        reduction: "mean", "sum" or "none". With class indices, "mean" divides by the total weight
            of the non-ignored targets.
        label_smoothing: The weight, in [0, 1], of the uniform distribution in the target.
        temperature: Divides the logits. A positive number, or a tensor with one value per row. An
            `nn.Parameter` is learned, and is part of the state dict.
        softcap: If set, logits become `softcap * tanh(x / softcap)` before the temperature.
        z_loss: Adds `z_loss * logsumexp(logits) ** 2` to the loss of each non-ignored row.

    Shape:
        - Input: logits, with the classes in `dim`.
        - Target: class indices in the input's shape without `dim`, or probabilities in its shape.
        - Output: a scalar, or one value per row for "none". Float32 for 16-bit input.

    Example::

        >>> criterion = fs.CrossEntropyLoss()
        >>> logits = torch.tensor([[1.0, 2.0, 3.0], [1.0, 0.0, -1.0]])
        >>> criterion(logits, torch.tensor([2, 1]))
        tensor(0.9076)
    """

    _option_names = ("dim", *_LOSS_OPTION_NAMES)

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        dim: int = 1,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        temperature: float | Tensor = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
    ) -> None:
        super().__init__(
            weight, ignore_index, reduction, label_smoothing, temperature, softcap, z_loss
        )
        self.dim = checks.check_integer("dim", dim)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(input, target, self.weight, dim=self.dim, **self._get_loss_options())


class LinearCrossEntropyLoss(_CrossEntropyBase):
    """Applies `fused_softmax.linear_cross_entropy` with its own `nn.Linear`, `self.linear`.

    Args:
        in_features: The size of the input's last dimension.
        num_classes: The number of classes.
        out_features: Extra dimensions of the target: the layer predicts one class per element.
            If not empty, all logits are materialized.
        bias: Whether the layer has a bias.
        device: The device of the layer's parameters.
        dtype: The dtype of the layer's parameters.
        reduction: "mean", "sum" or "none".
        weight: One weight per class, stored as a buffer.
        ignore_index: A token with this target has loss 0 and gradient 0. `None` means -100.
        label_smoothing: The weight, in [0, 1], of the uniform distribution in the target.
        temperature: Divides the logits. A positive number, or a tensor with one value per row. An
            `nn.Parameter` is learned, and is part of the state dict.
        softcap: If set, logits become `softcap * tanh(x / softcap)` before the temperature.
        z_loss: Adds `z_loss * logsumexp(logits) ** 2` to the loss of each non-ignored row.
        chunk_size: The maximum number of tokens whose logits are materialized at once. `None`
            selects it from the device and the shapes.

    Shape:
        - Input: `(*, in_features)`.
        - Target: indices `(*, *out_features)`, or probabilities `(*, num_classes, *out_features)`.
        - Output: a scalar, or `(*, *out_features)` for "none". Float32 for 16-bit input.

    Example::

        >>> criterion = fs.LinearCrossEntropyLoss(in_features=4, num_classes=10)
        >>> loss = criterion(torch.zeros(2, 4), torch.tensor([3, 7]))
        >>> loss.detach()  # log(10), since all logits are 0
        tensor(2.3026)
        >>> loss.backward()
        >>> criterion.linear.weight.grad.shape
        torch.Size([10, 4])
    """

    _option_names = ("num_classes", "out_features", "chunk_size", *_LOSS_OPTION_NAMES)

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        out_features: tuple[int, ...] = (),
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        reduction: str = "mean",
        weight: Tensor | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        temperature: float | Tensor = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        chunk_size: int | None = None,
    ) -> None:
        ignore_index = -100 if ignore_index is None else ignore_index
        super().__init__(
            weight, ignore_index, reduction, label_smoothing, temperature, softcap, z_loss
        )
        if weight is not None and weight.shape != (num_classes,):
            raise RuntimeError(
                f"weight must have shape ({num_classes},), got {tuple(weight.shape)}"
            )
        self.num_classes, self.out_features = num_classes, tuple(out_features)
        self.chunk_size = chunk_size
        output_count = num_classes * math.prod(out_features)
        self.linear = nn.Linear(in_features, output_count, bias, device, dtype)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        layer, options = self.linear, self._get_loss_options()
        if self.out_features:  # materializes logits, so the layer's hooks and adapters run
            logits = layer(input).unflatten(-1, (self.num_classes, *self.out_features))
            return cross_entropy(logits, target, self.weight, dim=input.ndim - 1, **options)
        options |= {
            "linear_bias": layer.bias,
            "weight": self.weight,
            "chunk_size": self.chunk_size,
        }
        return linear_cross_entropy(input, layer.weight, target, **options)


class DivergenceLoss(_TemperatureModule):
    """Applies `fused_softmax.divergence` to the logits of a student and a teacher.

    `forward(input, teacher, where=None)` ignores the rows where `where` is False.

    Args:
        dim: The class dimension.
        beta: 0 is KL(teacher || student), 1 is KL(student || teacher), and a value in between is
            the Jensen-Shannon divergence in which the teacher has weight `beta`.
        temperature: Divides both sets of logits. A positive number, or a tensor with one value per
            row. An `nn.Parameter` is learned, and is part of the state dict.
        reduction: "mean" over the non-ignored rows, "sum" or "none".
        softcap: If set, the student's logits become `softcap * tanh(x / softcap)`.
        teacher_softcap: The same for the teacher's logits.

    Shape:
        - Input and teacher: logits of the same shape, with the classes in `dim`.
        - Where: one boolean per row.
        - Output: a scalar, or one value per row for "none". Float32 for 16-bit input.

    Example::

        >>> criterion = fs.DivergenceLoss()
        >>> student, teacher = torch.tensor([[0.75, 0.25]]).log(), torch.zeros(1, 2)
        >>> criterion(student, teacher)
        tensor(0.1438)
    """

    _option_names = ("dim", "beta", "temperature", "reduction", "softcap", "teacher_softcap")

    def __init__(
        self,
        *,
        dim: int = -1,
        beta: float = 0.0,
        temperature: float | Tensor = 1.0,
        reduction: str = "mean",
        softcap: float | None = None,
        teacher_softcap: float | None = None,
    ) -> None:
        super().__init__(temperature)
        checks.check_loss_options(reduction, 0.0, 0.0)
        checks.check_softcap(softcap, torch.float64)
        checks.check_softcap(teacher_softcap, torch.float64, "teacher_softcap")
        self.dim = checks.check_integer("dim", dim)
        self.beta = checks.check_unit_interval("beta", beta)
        self.reduction = reduction
        self.softcap, self.teacher_softcap = softcap, teacher_softcap

    def forward(self, input: Tensor, teacher: Tensor, where: Tensor | None = None) -> Tensor:
        options = {name: getattr(self, name) for name in self._option_names}
        return divergence(input, teacher, where=where, **options)
