"""torch.fx.symbolic_trace."""

import pickle

import pytest
import torch
from torch import nn
from torch.fx import symbolic_trace
from torch.testing import assert_close

import fused_softmax as fs
from support.functions import compute_value_and_grads, make_arguments

X = torch.randn(6, 5, dtype=torch.float64)
CALLS = {
    fs.softmax: lambda x, w, t: fs.softmax(X, mask=x > 0, temperature=w[0, 0].exp()),
    fs.log_softmax: lambda x, w, t: fs.log_softmax(x, x.dim() - 1, x.dtype),
    fs.logsumexp: lambda x, w, t: fs.logsumexp(x, (0, 1), keepdim=True),
    fs.topk: lambda x, w, t: fs.topk(x, x.size(1) // 2).values,
    fs.cross_entropy: lambda x, w, t: fs.cross_entropy(x, t, label_smoothing=0.1),
    fs.softmax_with_cross_entropy: lambda x, w, t: fs.softmax_with_cross_entropy(x, t)[1],
    fs.linear_cross_entropy: lambda x, w, t: fs.linear_cross_entropy(x, w, t, z_loss=0.1),
    fs.divergence: lambda x, w, t: fs.divergence(x, X, beta=0.5, where=t >= 0),
    fs.linear_divergence: lambda x, w, t: fs.linear_divergence(x, w, X, w),
    fs.sample: lambda x, w, t: x.sum(1) * fs.sample(x, top_k=1).indices,
    fs.token_stats: lambda x, w, t: fs.token_stats(x, t, entropy=True).entropy,
    fs.linear_token_stats: lambda x, w, t: fs.linear_token_stats(x, w, t).log_probs,
}


@pytest.mark.parametrize("function", CALLS, ids=lambda function: function.__name__)
def test_function_is_one_node(function):
    traced, inputs = symbolic_trace(CALLS[function]), make_arguments("cpu")
    assert [node.target for node in traced.graph.nodes].count(function) == 1
    assert_close(
        compute_value_and_grads(traced, *inputs), compute_value_and_grads(CALLS[function], *inputs)
    )


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.softmax = fs.Softmax(1, temperature=nn.Parameter(torch.tensor(2.0)))
        self.log_softmax, self.loss = fs.LogSoftmax(0), fs.CrossEntropyLoss(torch.rand(5))
        self.head = fs.LinearCrossEntropyLoss(5, 7, bias=True)
        self.heads = fs.LinearCrossEntropyLoss(5, 7, bias=True, out_features=(1,))

    def forward(self, x, t):
        x = self.log_softmax(self.softmax(x))
        return self.loss(x, t), self.head(x, t), self.heads(x, t[:, None])


def test_traced_modules_match_eager_after_pickling():
    model, inputs = Model(), (torch.randn(6, 5), torch.randint(5, (6,)))
    traced = symbolic_trace(model)
    for module in traced, pickle.loads(pickle.dumps(traced)):
        assert_close(module(*inputs), model(*inputs))
    assert_close(symbolic_trace(model.softmax)(inputs[0]), model.softmax(inputs[0]))


def test_torchvision_feature_extractor_returns_softmax_output():
    from torchvision.models.feature_extraction import create_feature_extractor

    model, x = nn.Sequential(nn.Linear(5, 4), fs.Softmax(1), nn.Linear(4, 2)), torch.randn(6, 5)
    features = create_feature_extractor(model, {"1": "probabilities"})(x)
    assert_close(features, {"probabilities": model[0](x).softmax(1)})


def test_proxies_inside_low_rank_make_one_node():
    x, w, t = (tensor.detach() for tensor in make_arguments("cpu"))

    def compute_loss(low_rank_input, low_rank_weight):
        return fs.linear_cross_entropy(x, w, t, low_rank=(low_rank_input, low_rank_weight))

    traced = symbolic_trace(compute_loss)
    assert [node.target for node in traced.graph.nodes].count(fs.linear_cross_entropy) == 1
    assert_close(traced(x[:, :2], w[:, :2]), compute_loss(x[:, :2], w[:, :2]))
