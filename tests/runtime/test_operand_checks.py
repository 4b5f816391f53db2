"""A tensor whose storage or `.data` changed after forward raises before any kernel launch."""

import pytest
import torch

import fused_softmax as fs

pytestmark = pytest.mark.usefixtures("backend")

# Each entry is a function of named operands, and the operands that its backward reads.
CALLS = {
    "softmax": (
        lambda x, mask, temperature, **_: fs.softmax(x, mask=mask, temperature=temperature),
        ["x"],
    ),
    "loss": (
        lambda x, target, weight, **_: fs.cross_entropy(x, target, weight),
        ["x", "target", "weight"],
    ),
    "soft": (lambda x, soft, **_: fs.cross_entropy(x, soft), ["x", "soft"]),
    "only soft targets require grad": (
        lambda x, soft, **_: fs.cross_entropy(x.detach(), soft),
        ["soft"],
    ),
    "logsumexp": (lambda x, **_: fs.logsumexp(x, 1), ["x"]),
    "linear": (
        lambda x, head, target, **_: fs.linear_token_stats(x, head, target, chunk_size=2).log_probs,
        ["x", "head", "target"],
    ),
}


def make_operands():
    return {
        "x": torch.randn(4, 3).requires_grad_(),
        "mask": torch.rand(4, 3) < 0.9,
        "temperature": torch.ones(4, 1).requires_grad_(),
        "target": torch.tensor([0, 1, 2, 2]),
        "weight": torch.rand(3),
        "soft": torch.rand(4, 3).requires_grad_(),
        "head": torch.randn(5, 3).requires_grad_(),
    }


def make_data_setter(change):
    return lambda t: setattr(t, "data", change(t.data))


CHANGES = {
    "freed": lambda t: t.untyped_storage().resize_(0),
    "truncated by one byte": lambda t: t.untyped_storage().resize_(t.nbytes - 1),
    "emptied": make_data_setter(lambda t: t.new_empty(0)),
    "fewer rows": make_data_setter(lambda t: t[:2].clone()),
    "more rows": make_data_setter(lambda t: torch.cat([t, t])),
    "fewer classes": make_data_setter(lambda t: t[..., :1].clone()),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("create_graph", [False, True])
def test_freed_or_resized_saved_tensor_raises(name, create_graph):
    call, saved_names = CALLS[name]
    call(**make_operands()).sum().backward()  # so that the launch cache has this layout
    for operand_name in saved_names:
        for change in ["freed", "truncated by one byte"] if create_graph else CHANGES:
            operands = make_operands()
            loss = call(**operands).sum()
            CHANGES[change](operands[operand_name])
            leaves = [t for t in operands.values() if t.requires_grad]
            with pytest.raises(RuntimeError):
                torch.autograd.grad(loss, leaves, create_graph=create_graph, allow_unused=True)


def test_freed_output_mask_or_upstream_gradient_raises():
    for freed_name in "y", "mask", "grad":
        x, mask, grad = torch.randn(4, 3).requires_grad_(), torch.rand(4, 3) < 0.9, torch.ones(4, 3)
        y = fs.softmax(x, mask=mask)
        CHANGES["freed"]({"y": y, "mask": mask, "grad": grad}[freed_name])
        with pytest.raises(RuntimeError, match="storage"):
            y.backward(grad)


def test_changed_target_dtype_raises():
    operands = make_operands()
    loss = fs.cross_entropy(operands["x"], operands["target"])
    operands["target"].data = operands["target"].float()
    with pytest.raises(RuntimeError, match=r"labels\.target.*float32"):
        loss.backward()


def test_view_beyond_its_storage_raises_in_forward():
    base = torch.randn(8, 3)
    first, second = base[:4], base[4:]
    base.untyped_storage().resize_(base.nbytes - 4)
    torch.testing.assert_close(fs.softmax(first), first.softmax(1))
    with pytest.raises(RuntimeError, match="needs a storage of 96 bytes, and has one of 92"):
        fs.softmax(second)
    with pytest.raises(RuntimeError, match="storage"):
        fs.softmax(first, out=second)


def test_storage_can_be_freed_and_refilled_as_in_fsdp():
    operands = make_operands()
    x, values = operands["x"], operands["x"].detach().clone()
    loss = fs.cross_entropy(x, operands["target"])
    expected = torch.autograd.grad(loss, x, retain_graph=True)
    x.untyped_storage().resize_(0).resize_(values.nbytes)
    x.data.copy_(values)
    torch.testing.assert_close(torch.autograd.grad(loss, x), expected)
