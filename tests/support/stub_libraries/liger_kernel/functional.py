import torch
import torch.nn.functional as F


def check_implementation(name):
    if name != "nvidia-triton":
        raise RuntimeError(f"{name} is not available")


def softmax(x, *, impl):
    check_implementation(impl)
    return x.softmax(-1)


def cross_entropy(x, target, *, impl):
    check_implementation(impl)
    assert x.isfinite().all(), "x was overwritten by an earlier call"
    loss = F.cross_entropy(x.clone(), target)
    x.data.fill_(torch.nan)
    return loss, None, None, None
