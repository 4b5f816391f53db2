"""Every snippet of docs/sampling.md computes what plain PyTorch does."""

import pytest
import scipy.stats
import torch
from torch.testing import assert_close

import fused_softmax as fs
from support.doc_pages import read_snippets, run_snippets
from support.filters import compute_filtered_log_probs


@pytest.fixture(scope="module")
def recipes(pytestconfig):
    torch.manual_seed(pytestconfig.getoption("seed"))
    snippets = read_snippets("sampling.md")
    return dict(zip(dict(snippets), run_snippets(snippets), strict=True))


def check_draws(recipe, logits):
    for row in range(3):
        settings = {name: t[row].item() for name, t in recipe.settings.items()}
        expected = compute_filtered_log_probs(logits[row], **settings)[recipe.tokens[row]]
        assert_close(recipe.log_probs[row], expected.float())
    assert recipe.tokens[3] == logits[3].argmax()


def test_per_request_settings(recipes):
    check_draws(recipes["Sampling"], recipes["Sampling"].logits)


def test_penalties_apply_before_the_temperature(recipes):
    recipe = recipes["Frequency and presence penalties"]
    counts = torch.stack([row.bincount(minlength=1000) for row in recipe.history])
    check_draws(recipe, recipe.logits - 0.5 * counts - 0.3 * counts.sign())


def test_raw_and_top_log_probs(recipes):
    recipe = recipes["Raw and top-N log-probabilities"]
    expected = recipe.logits.log_softmax(1)
    assert_close(recipe.raw_log_probs, expected[range(4), recipe.tokens])
    assert_close((recipe.top_log_probs, recipe.top_tokens), tuple(expected.topk(5)))


def test_verified_draft_follows_the_target_distribution(recipes):
    verify_draft, request_count = recipes["Verifying a speculative draft"].verify_draft, 4000
    target = torch.tensor([2.0, 1, 0.5, 0, -3, 1.5]).expand(request_count, 3, -1)
    draft = target[:, :2].flip(-1)
    draft_tokens = fs.sample(draft, top_p=0.9).indices
    accepted_count, next_tokens = verify_draft(draft_tokens, draft, target, top_p=0.9)
    assert accepted_count.unique().tolist() == [0, 1, 2]
    counts = draft_tokens[:, 0].where(accepted_count > 0, next_tokens).bincount(minlength=6)
    expected = request_count * compute_filtered_log_probs(target[0, 0], top_p=0.9).exp()
    assert not counts[expected == 0].any()
    assert scipy.stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3


def test_expert_router(recipes):
    recipe = recipes["An expert router"]
    values, experts = (recipe.router_logits + recipe.expert_bias).softmax(1).topk(8)
    assert_close((recipe.weights, recipe.experts), (values / values.sum(1, True), experts))
