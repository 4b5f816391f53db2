"""Every snippet of docs/huggingface.md computes what plain PyTorch does on the unpatched model."""

import copy
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close

import fused_softmax as fs
from support.doc_pages import read_snippets

pytest.importorskip("accelerate")
pytest.importorskip("peft")
SNIPPETS = [source for _, source in read_snippets("huggingface.md")]


@pytest.fixture(scope="module")
def namespaces(pytestconfig):
    """Runs the page as one program, and returns its globals after each snippet."""
    torch.manual_seed(pytestconfig.getoption("seed"))
    names, snapshots = {}, []
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the patched")
        for index, source in enumerate(SNIPPETS):
            exec(compile(source, f"huggingface.md, snippet {index}", "exec"), names)
            snapshots.append(SimpleNamespace(**names))
            if index == 0:  # random labels would have an accuracy of 0
                with torch.no_grad():
                    logits = names["model"](names["tokens"]).logits
                names["batch"]["labels"] = names["labels"] = names["labels"].clone()
                names["labels"][0, 8:] = logits[0, 7:-1].argmax(-1)
                snapshots[0].batch = names["batch"] | {"labels": snapshots[0].labels}
    return snapshots


def compute_log_probs(recipe, model, temperature=1.0):
    """Returns all log-probabilities, those of the labels, and the mask of non-ignored labels."""
    logits = model(recipe.tokens, recipe.attention_mask, skip_logits=False).logits[:, :-1]
    log_probs, labels = (logits / temperature).log_softmax(-1), recipe.labels[:, 1:]
    label_log_probs = -F.nll_loss(log_probs.mT, labels, reduction="none")
    return log_probs, label_log_probs, labels != -100


def assert_value_and_grads_close(actual, expected, model):
    grads = (torch.autograd.grad(t.sum(), list(model.parameters())) for t in (actual, expected))
    assert_close(actual, expected)
    assert_close(*grads, rtol=1e-4, atol=1e-5)


def assert_training_step_matches(recipe, model):
    original = fs.unpatch(copy.deepcopy(model))
    original.zero_grad()
    loss = original(**recipe.batch).loss
    loss.backward()
    assert_close(recipe.output.loss, loss)
    assert_close(*([parameter.grad for parameter in m.parameters()] for m in (model, original)))


def check_patch(recipe):
    assert_training_step_matches(recipe, recipe.model)


def check_perplexity_and_accuracy(recipe):
    log_probs, label_log_probs, mask = compute_log_probs(recipe, recipe.model)
    accuracy = (log_probs.argmax(-1) == recipe.labels[:, 1:])[mask].float().mean()
    assert 0 < accuracy < 1
    expected = -label_log_probs[mask].mean(), accuracy
    assert_close((recipe.perplexity.log(), recipe.accuracy), expected)


def check_trainer(recipe):
    log_probs, _, mask = compute_log_probs(recipe, recipe.model)
    accuracy = (log_probs.argmax(-1) == recipe.labels[:, 1:])[mask].float().mean()
    assert recipe.metrics["eval_accuracy"] == pytest.approx(accuracy.item())


def check_dpo(recipe):
    policy, reference = (
        compute_log_probs(recipe, model)[1].sum(-1)
        for model in (recipe.model, recipe.reference_model)
    )
    margin = (policy[:2] - policy[2:]) - (reference[:2] - reference[2:])
    expected = F.softplus(-0.1 * margin).mean()
    assert_value_and_grads_close(recipe.dpo_loss, expected, recipe.model)


def check_grpo(recipe):
    log_probs, label_log_probs, mask = compute_log_probs(recipe, recipe.model, 0.7)
    ratio = (label_log_probs - compute_log_probs(recipe, recipe.reference_model, 0.7)[1]).exp()
    clipped = torch.where(recipe.advantages > 0, ratio.clamp(max=1.2), ratio.clamp(min=0.8))
    assert 0 < (clipped != ratio).sum() < mask.sum()
    entropy = torch.special.entr(log_probs.exp()).sum(-1)
    expected = -(clipped * recipe.advantages + 0.01 * entropy)[mask].mean()
    assert_value_and_grads_close(recipe.grpo_loss, expected, recipe.model)


def check_filtered_log_probs(recipe):
    sequences, scores = recipe.rollout.sequences, torch.stack(recipe.rollout.scores, 1)
    assert 0 < (recipe.kept == -100).sum() < recipe.kept.numel()
    logits = recipe.model(sequences, skip_logits=False).logits[:, 3:-1] / 0.7
    expected, rollout_log_probs = (
        values.log_softmax(-1).gather(-1, sequences[:, 4:, None])[..., 0]
        for values in (logits.masked_fill(scores.isneginf(), -torch.inf), scores)
    )
    assert_close(recipe.filtered_log_probs, rollout_log_probs)
    assert_value_and_grads_close(recipe.filtered_log_probs, expected, recipe.model)


def check_lora(recipe):
    assert_training_step_matches(recipe, recipe.lora_model)


@torch.no_grad()
def check_generation(recipe):
    for text, prompt in zip(recipe.text, recipe.prompts, strict=True):
        assert torch.equal(text[:4], prompt) and len(text) == 8
        logits = recipe.model(text[None, (prompt == 0).sum() :]).logits[0, -5:-1]
        nucleus = transformers.TopPLogitsWarper(0.9)(None, logits / 0.8)
        before_end = (text[3:-1] == recipe.config.eos_token_id).cumsum(0) == 0
        assert nucleus.gather(-1, text[4:, None])[before_end].isfinite().all()
    logits = torch.cat([recipe.model(p[None, p != 0]).logits[:, -1] for p in recipe.prompts])
    assert_close(recipe.logits, logits)
    assert recipe.drawn.indices[0] == logits[0].argmax()
    values, indices = logits[1].topk(50)
    expected = (values / 0.8).log_softmax(0)[indices == recipe.drawn.indices[1]]
    assert_close(recipe.drawn.log_probs[1:], expected)


CHECKS = [function for name, function in list(globals().items()) if name.startswith("check_")]


def test_every_snippet_has_a_check():
    assert len(SNIPPETS) == len(CHECKS)


@pytest.mark.parametrize("index", range(len(CHECKS)), ids=[check.__name__ for check in CHECKS])
def test_snippet_matches_pytorch(namespaces, index):
    CHECKS[index](namespaces[index])
