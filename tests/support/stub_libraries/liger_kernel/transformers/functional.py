import torch.nn.functional as F


def liger_fused_linear_cross_entropy(x, weight, target, chunk_mem_const):
    assert isinstance(chunk_mem_const, int) and chunk_mem_const >= 1
    return F.cross_entropy(F.linear(x, weight).float(), target)
