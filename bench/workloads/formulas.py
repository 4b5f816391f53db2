"""Plain PyTorch forms of the functions that PyTorch lacks."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor


def compute_log_prob_plus_entropy(logits: Tensor, target: Tensor) -> Tensor:
    log_p = logits.float().log_softmax(-1)
    return log_p.gather(-1, target[:, None])[:, 0] - (log_p.exp() * log_p).sum(-1)


def compute_divergence(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """Computes in at least float32, as distillation code does."""
    dtype = torch.promote_types(student.dtype, torch.float32)
    log_s, log_t = student.log_softmax(1, dtype), teacher.log_softmax(1, dtype)
    compute_kl = partial(F.kl_div, reduction="batchmean", log_target=True)
    if beta in (0, 1):
        return compute_kl(log_t, log_s) if beta else compute_kl(log_s, log_t)
    log_m = torch.logaddexp(log_t + math.log(beta), log_s + math.log(1 - beta))
    return beta * compute_kl(log_m, log_t) + (1 - beta) * compute_kl(log_m, log_s)
