"""`with fs.override():` changes which code runs, and nothing else."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fused_softmax as fs
from support.tiny_models import make_batch, make_tiny_model, run_forward_backward

pytestmark = [
    pytest.mark.usefixtures("kernels"),
    pytest.mark.filterwarnings("ignore:Implicit dimension", "ignore:size_average"),
]
aten = torch.ops.aten
OVERRIDDEN_CALLS = [
    *(
        lambda x, t, namespace=namespace, name=name: getattr(namespace, name)(x, 2)
        for name in ("softmax", "log_softmax", "logsumexp")
        for namespace in (torch, torch.Tensor, torch.special, aten)
    ),
    lambda x, t: torch.softmax(input=x, dim=1, dtype=torch.float64),
    lambda x, t: x.logsumexp(dim=(0, 2), keepdim=True),
    lambda x, t: F.softmax(x),
    lambda x, t: F.log_softmax(x[0]),
    lambda x, t: F.softmin(x[None]),
    lambda x, t: nn.Softmax(-1)(x),
    lambda x, t: nn.Softmax2d()(x),
    lambda x, t: nn.LogSoftmax()(x[0, 0]),
    lambda x, t: aten.softmax.int(x, 1),
    lambda x, t: aten._log_softmax.default(x, 1, False),
    lambda x, t: F.cross_entropy(x, t),
    lambda x, t: F.cross_entropy(x, t, x[0, :, 0].detach().abs(), None, 1, None, "none", 0.1),
    lambda x, t: F.cross_entropy(x, x.detach().float().sigmoid()),
    lambda x, t: F.cross_entropy(x[0, :, 0], t[0, 0]),
    lambda x, t: nn.CrossEntropyLoss(reduction="sum")(input=x, target=t),
    lambda x, t: aten.cross_entropy_loss.default(x, t, None, 2),
]
FALLBACK_CALLS = [
    lambda x, t: torch.softmax(x, axis=1),
    lambda x, t: t.logsumexp(0, keepdims=True),
    lambda x, t: torch.logsumexp(x.detach().cfloat(), 1),
    lambda x, t: torch.logsumexp(x.detach(), 1, out=x.new_empty(0)),
    lambda x, t: F.cross_entropy(x, t, size_average=False),
    lambda x, t: F.cross_entropy(x, t, label_smoothing=-0.1),
    lambda x, t: torch.nested.as_nested_tensor(x.detach()).softmax(2).to_padded_tensor(0),
    lambda x, t: x.as_subclass(TensorSubclass).softmax(1),
]


class TensorSubclass(torch.Tensor):
    pass


def make_inputs(device, dtype=torch.float32):
    return torch.randn(4, 5, 6).to(device, dtype).requires_grad_(), torch.randint(5, (4, 6)).to(
        device
    )


def run_with_gradient(call, x, t):
    result = call(x, t)
    return result, result.requires_grad and torch.autograd.grad(result.sin().sum(), x)


@pytest.mark.parametrize("call", OVERRIDDEN_CALLS, ids=map(str, range(len(OVERRIDDEN_CALLS))))
def test_each_alias_launches_kernel_and_preserves_dtype(device, launches, call):
    x, t = make_inputs(device, torch.float64)
    expected = run_with_gradient(call, x, t)
    with fs.override():
        assert_close(run_with_gradient(call, x, t), expected)
    assert len(launches) == 2
    for autocast in False, True:
        with torch.autocast(device.type, torch.bfloat16, autocast):
            dtype = call(x.bfloat16(), t).dtype
            with fs.override():
                assert call(x.bfloat16(), t).dtype == dtype
    assert len(launches) == 4


@pytest.mark.parametrize("call", FALLBACK_CALLS, ids=map(str, range(len(FALLBACK_CALLS))))
def test_unsupported_calls_fall_back_to_pytorch(device, launches, call):
    x, t = make_inputs(device)
    expected = call(x, t)
    with fs.override():
        result = call(x, t)
    tolerance = 1e-6 if x.is_cuda else 0  # PyTorch's GPU loss sums in any order
    assert_close(result, expected, rtol=tolerance, atol=0)
    assert not launches


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("is_tracked", [False, True])
def test_logits_may_be_overwritten_before_backward(device, reduction, is_tracked):
    def compute_gradient(x, t):
        logits = 2 * x
        loss = F.cross_entropy(logits, t, reduction=reduction)
        (logits if is_tracked else logits.data).sub_(logits.detach().amax(1, keepdim=True))
        return torch.autograd.grad(loss.sum(), x)

    x, t = make_inputs(device)
    expected = compute_gradient(x, t)
    with fs.override():
        assert_close(compute_gradient(x, t), expected)


def test_pytorch_error_propagates_and_exits_mode(launches):
    x, t = make_inputs("cpu")
    with pytest.raises(IndexError, match="Dimension out of range"), fs.override():
        x.softmax(3)
    x.softmax(1), F.cross_entropy(x, t)
    assert not launches


def test_fused_functions_work_inside_override(device):
    x, t = make_inputs(device)
    with fs.override(), fs.backend("torch"):
        actual = fs.softmax(x, 1, temperature=2.0), fs.cross_entropy(x, t)
    assert_close(actual, ((x / 2).softmax(1), F.cross_entropy(x, t)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_gradient_matches_pytorch(device, reentrant):
    def run_block(x, t):
        return F.cross_entropy(x.softmax(2), t) + x.logsumexp(1).sum()

    x, t = make_inputs(device)
    with fs.override():
        checkpoint(run_block, x, t, use_reentrant=reentrant).backward()
    assert_close(x.grad, torch.autograd.grad(run_block(x, t), x)[0])


def test_compiled_code_launches_kernels(device, launches):
    def compute_loss(x, t):
        return F.cross_entropy(F.softmax(x, 2), t) + F.cross_entropy(x, t, reduce=True)

    x, t = make_inputs(device)
    expected = compute_loss(x, t)
    with fs.override():
        assert_close(
            torch.compile(compute_loss, fullgraph=True, backend="aot_eager")(x, t), expected
        )
    assert [kernel for _, kernel in launches[:2]] == ["softmax_forward", "row_stats_forward"]


@pytest.mark.parametrize("name", ["LabelSmoothingCrossEntropy", "SoftTargetCrossEntropy"])
def test_timm_loss_launches_kernels(device, launches, name):
    losses = pytest.importorskip("timm.loss")
    x, t = (a[..., 0] for a in make_inputs(device))
    loss, target = getattr(losses, name)(), x.detach().softmax(0) if "Soft" in name else t
    expected = run_with_gradient(loss, x, target)
    with fs.override():
        assert_close(run_with_gradient(loss, x, target), expected)
    assert [kernel for _, kernel in launches] == ["softmax_forward", "softmax_backward"]


def test_transformer_with_eager_attention_launches_kernels(device, launches):
    model, inputs = make_tiny_model().to(device), {k: t.to(device) for k, t in make_batch().items()}
    model.set_attn_implementation("eager")
    expected, expected_grads = run_forward_backward(model, **inputs)
    with fs.override():
        actual, actual_grads = run_forward_backward(model, **inputs)
    assert_close((actual.loss, actual_grads), (expected.loss, expected_grads), rtol=1e-4, atol=1e-5)
    assert len({kernel for _, kernel in launches}) == len(launches) == 4
