"""Its softmax raises and its loss is incorrect. It is found through a .pth file, as CUTLASS is."""

import torch.nn.functional as F


def softmax(x):
    raise ValueError("no kernel\nfor this width")


def cross_entropy(x, target):
    return F.cross_entropy(2 * x, target)
