"""Random inputs that are the same on every device."""

import torch
from torch.overrides import TorchFunctionMode

_RANDOM_FUNCTIONS = {torch.rand, torch.randn, torch.randint, torch.rand_like, torch.randn_like}


class CpuRandomMode(TorchFunctionMode):
    """Generates random tensors on the CPU and then moves them: a GPU's generator differs."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function not in _RANDOM_FUNCTIONS or kwargs.get("generator") is not None:
            return function(*args, **kwargs)
        device = kwargs.get("device") or getattr(args[0], "device", "cpu")
        values = function(*args, **kwargs | {"device": "cpu", "requires_grad": False})
        return values.to(device).requires_grad_(kwargs.get("requires_grad", False))
