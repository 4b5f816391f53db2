"""logsumexp, on every backend."""

import pytest
import torch

import fused_softmax as fs
from support.reference import check_function, make_logits

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize("dim", [0, -1, (1, 2), (0, 2), [2, 0, 1]], ids=str)
@pytest.mark.parametrize("keepdim", [False, True])
def test_logsumexp_matches_pytorch(dim, keepdim):
    check_function(
        fs.logsumexp, torch.logsumexp, make_logits(4, 5, 6).requires_grad_(), dim, keepdim
    )


def test_integer_input_returns_float():
    torch.testing.assert_close(fs.logsumexp(torch.arange(5), 0), torch.arange(5).logsumexp(0))
