"""The kernels in plain PyTorch, for any device.

Autograd can differentiate these decompositions to any order with the kernels' accuracy, so they
also serve `torch.func`, export and double backward.
"""
