"""A training call of a patched model that has no labels, so its loss is computed elsewhere."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from .outputs import has_logits, register_backward_hooks
from .steps import LossOptions

_FALLBACK_REASON = (
    "it was called without labels, as Trainer does with label_smoothing_factor or compute_loss_func"
)


class UnlabeledCall:
    """Has the methods of `LabeledCall`. The output's values are those of the unpatched model."""

    def __init__(self, options: LossOptions) -> None:
        self.options = options

    def finish(self, output: Any) -> tuple[Any, str]:
        """With `options`, backward raises. Reading the output is valid; training on it is not."""
        if not any(self.options):
            return output, _FALLBACK_REASON if has_logits(output, tuple_index=0) else ""
        torch.compiler.disable(register_backward_hooks)(output, self._raise_in_backward)
        return output, ""

    def close(self) -> None:
        """Nothing is undone, because the model was not modified."""

    def _raise_in_backward(self, grad: Tensor) -> NoReturn:
        settings = " and ".join(f"{k}={v}" for k, v in self.options._asdict().items() if v)
        raise RuntimeError(
            f"cannot apply {settings} to the patched model's loss: {_FALLBACK_REASON}. Pass "
            "labels, patch without these options, or pass skip_logits=False to exempt the call"
        )
