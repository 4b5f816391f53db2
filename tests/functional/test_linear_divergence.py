"""The chunk loop of `linear_divergence`. See also test_divergence.py."""

import pytest
import torch

import fused_softmax as fs


@pytest.mark.parametrize("backend", ["torch"], indirect=True)
def test_both_heads_share_one_count_of_the_tokens(backend):
    """`nonzero` is the only operator of the loop that synchronizes with a GPU."""
    heads = [torch.randn(shape).requires_grad_() for shape in ((6, 4), (9, 4), (6, 3), (9, 3))]
    with torch.profiler.profile() as profile:
        fs.linear_divergence(*heads, where=torch.arange(6) != 2, chunk_size=2).backward()
    assert [event.name for event in profile.events()].count("aten::nonzero") == 1
