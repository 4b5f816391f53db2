"""Determines whether the `Trainer` that is calling a patched model needs its logits."""

import inspect

import torch


@torch.compiler.disable
def is_collecting_predictions() -> bool:
    """Whether this thread is inside `Trainer.prediction_step(prediction_loss_only=False)`.

    `Trainer` passes the model the same arguments whether it uses the logits or only the loss, and
    accepts an output without logits silently. Only its stack frame tells the two apart.
    """
    frame = inspect.currentframe()
    while frame is not None:
        is_prediction_step = frame.f_code.co_name == "prediction_step"
        if is_prediction_step and not frame.f_locals.get("prediction_loss_only", True):
            return True
        frame = frame.f_back
    return False
