"""An invalid argument raises PyTorch's exception type, with a message that names the argument."""

import pytest
import torch

import fused_softmax as fs

x, t, x_3d = torch.zeros(4, 3), torch.zeros(4, dtype=torch.long), torch.zeros(4, 3, 2)
w = torch.zeros(5, 3)
INVALID_CALLS = [
    (TypeError, "input.*list", lambda: fs.softmax([1.0, 2.0])),
    (NotImplementedError, "input.*int64", lambda: fs.softmax(t)),
    (NotImplementedError, "input.*complex", lambda: fs.logsumexp(x.cfloat(), 0)),
    (NotImplementedError, "input.*sparse", lambda: fs.softmax(x.to_sparse())),
    (NotImplementedError, "dtype.*int32", lambda: fs.softmax(x, 1, torch.int32)),
    (ValueError, "dim.*None", lambda: fs.softmax(x_3d)),
    (IndexError, "dim.*got 2", lambda: fs.log_softmax(x, 2)),
    (TypeError, "dim.*1.0", lambda: fs.softmax(x, 1.0)),
    (RuntimeError, r"dim.*\(0, -2\)", lambda: fs.logsumexp(x, (0, -2))),
    (ValueError, "temperature.*got 0", lambda: fs.softmax(x, temperature=0)),
    (ValueError, "temperature.*nan", lambda: fs.softmax(x, temperature=float("nan"))),
    (ValueError, "temperature.*-1", lambda: fs.softmax(x, temperature=torch.tensor(-1.0))),
    (ValueError, "temperature.*inf", lambda: fs.cross_entropy(x, t, temperature=1 / t)),
    (TypeError, "temperature.*'hot'", lambda: fs.softmax(x, temperature="hot")),
    (RuntimeError, r"temperature.*\(3,\)", lambda: fs.softmax(x, temperature=torch.ones(3))),
    (RuntimeError, "mask.*float32", lambda: fs.softmax(x, mask=x)),
    (RuntimeError, r"mask.*\(4,\)", lambda: fs.softmax(x, mask=t.bool())),
    (RuntimeError, "mask.*meta", lambda: fs.softmax(x, mask=x.bool().to("meta"))),
    (RuntimeError, "k .*got 4", lambda: fs.topk(x, 4)),
    (ValueError, r"target.*\(2,\)", lambda: fs.cross_entropy(x, t[:2])),
    (RuntimeError, r"target.*\(4, 1\)", lambda: fs.cross_entropy(x, t[:, None])),
    (RuntimeError, "target.*float32", lambda: fs.cross_entropy(x, t.float())),
    (RuntimeError, "target.*bool", lambda: fs.token_stats(x, t.bool())),
    (RuntimeError, "target.*int64", lambda: fs.cross_entropy(x, x.long())),
    (IndexError, "target 0 ", lambda: fs.cross_entropy(x[:, :0], t)),
    (RuntimeError, r"weight.*\(4,\)", lambda: fs.cross_entropy(x, t, t.float())),
    (RuntimeError, "weight.*float64", lambda: fs.cross_entropy(x, t, x[0].double())),
    (RuntimeError, "weight.*grad", lambda: fs.cross_entropy(x, t, torch.ones(3).requires_grad_())),
    (RuntimeError, "ignore_index.*1", lambda: fs.cross_entropy(x, x, ignore_index=1)),
    (ValueError, "reduction.*'avg'", lambda: fs.cross_entropy(x, t, reduction="avg")),
    (RuntimeError, "label_smoothing.*1.5", lambda: fs.cross_entropy(x, t, label_smoothing=1.5)),
    (ValueError, "softcap.*got 0", lambda: fs.cross_entropy(x, t, softcap=0)),
    (ValueError, "z_loss.*-1", lambda: fs.CrossEntropyLoss(z_loss=-1)),
    (RuntimeError, r"linear_weight.*\(3, 5\)", lambda: fs.linear_cross_entropy(x, w.T, t)),
    (RuntimeError, "linear_weight.*float64", lambda: fs.linear_token_stats(x, w.double(), t)),
    (RuntimeError, "linear_bias", lambda: fs.linear_cross_entropy(x, w, t, linear_bias=x[0])),
    (ValueError, "chunk_size.*0", lambda: fs.linear_cross_entropy(x, w, t, chunk_size=0)),
    (IndexError, "target 5 ", lambda: fs.linear_cross_entropy(x, w, t + 5)),
    (RuntimeError, "bias.*bool", lambda: fs.softmax(x, bias=x.bool())),
    (RuntimeError, r"bias.*\(5, 3\)", lambda: fs.softmax(x, bias=w)),
    (ValueError, "target must be given", lambda: fs.token_stats(x)),
    (ValueError, r"target.*\(5, 3\)", lambda: fs.token_stats(x, w.long())),
    (IndexError, "target 3 ", lambda: fs.token_stats(x, x.long() + 3)),
    (RuntimeError, r"teacher.*\(5, 3\)", lambda: fs.divergence(x, w)),
    (ValueError, "beta.*1.5", lambda: fs.divergence(x, x, beta=1.5)),
    (ValueError, "beta.*nan", lambda: fs.DivergenceLoss(beta=float("nan"))),
    (ValueError, "teacher_softcap.*-1", lambda: fs.divergence(x, x, teacher_softcap=-1)),
    (RuntimeError, "where.*int64", lambda: fs.divergence(x, x, where=t)),
    (RuntimeError, r"where.*\(4, 3\)", lambda: fs.divergence(x, x, where=x.bool())),
    (RuntimeError, r"teacher_input.*\(5,\)", lambda: fs.linear_divergence(x, w, w, w)),
    (RuntimeError, "teacher_weight.*5 classes", lambda: fs.linear_divergence(x, w, x, x)),
    (RuntimeError, "teacher_bias", lambda: fs.linear_divergence(x, w, x, w, teacher_bias=x[0])),
    (ValueError, "backend.*'cuda'", lambda: fs.backend("cuda")),
]


@pytest.mark.parametrize(
    ("error", "message", "call"), INVALID_CALLS, ids=[case[1] for case in INVALID_CALLS]
)
def test_invalid_argument_raises(error, message, call):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("name", ["numba", "triton"])
def test_forced_backend_raises_on_unsupported_device(name):
    with fs.backend(name), pytest.raises(RuntimeError, match=f"{name}.*meta"):
        fs.softmax(x.to("meta"))
