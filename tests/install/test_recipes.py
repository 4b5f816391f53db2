"""Every snippet of docs/recipes.md computes what plain PyTorch does, on padded input."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from support.doc_pages import read_snippets, run_snippets

ONE_RANK = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


SNIPPETS = read_snippets("recipes.md")


@pytest.fixture(scope="module")
def namespaces(pytestconfig):
    """Runs the page as one program under torchrun, and returns its globals after each snippet."""
    torch.manual_seed(pytestconfig.getoption("seed"))
    with pytest.MonkeyPatch.context() as monkeypatch:
        for name, value in ONE_RANK.items():
            monkeypatch.setenv(name, value)
        return run_snippets(SNIPPETS)


def assert_padded(labels, ignore_index=-100):
    assert 0 < (labels == ignore_index).sum() < labels.numel()


def assert_loss_and_grad_close(loss, expected, parameter):
    actual_grad, expected_grad = (
        torch.autograd.grad(value, parameter, retain_graph=True) for value in (loss, expected)
    )
    assert_close((loss, actual_grad), (expected, expected_grad))


def check_classifier(recipe):
    assert_padded(recipe.labels)
    logits = recipe.model(recipe.images)
    expected = F.cross_entropy(logits, recipe.labels, label_smoothing=0.1)
    assert_close((recipe.probabilities, recipe.loss), (logits.softmax(1), expected))
    assert_close(recipe.model.weight.grad, torch.autograd.grad(expected, recipe.model.weight)[0])
    assert_close((recipe.confidence, recipe.prediction), tuple(logits.softmax(1).topk(1)))


def check_focal_loss(recipe):
    assert_padded(recipe.labels)
    log_probs = recipe.model(recipe.images).log_softmax(1)
    expected = F.nll_loss((1 - log_probs.exp()) ** 2 * log_probs, recipe.labels)
    assert_loss_and_grad_close(recipe.focal_loss, expected, recipe.model.weight)


def check_calibration(recipe):
    assert_padded(recipe.held_out_labels)
    temperature = recipe.log_temperature.exp()
    assert_close(recipe.calibrated, (recipe.held_out_logits / temperature).softmax(1))
    candidates = torch.arange(3, 5.5, 0.005)
    losses = [
        F.cross_entropy(recipe.held_out_logits.double() / t, recipe.held_out_labels)
        for t in candidates
    ]
    expected = candidates[torch.stack(losses).argmin()].item()
    assert temperature.item() == pytest.approx(expected, abs=0.01)


def check_clip(recipe):
    scores = recipe.image_features @ recipe.text_features.T / recipe.log_temperature.exp()
    expected = sum(F.cross_entropy(logits, recipe.targets) for logits in (scores, scores.T)) / 2
    assert_loss_and_grad_close(recipe.clip_loss, expected, recipe.log_temperature)


def check_simclr(recipe):
    scores = (recipe.views @ recipe.views.T / 0.1).fill_diagonal_(-math.inf)
    positives = torch.cat([torch.arange(256, 512), torch.arange(256)])
    assert_close(recipe.simclr_loss, F.cross_entropy(scores, positives))


def check_attention(recipe):
    assert_padded(recipe.key_mask, False)
    for index, key_mask in enumerate(recipe.key_mask.flatten(1)):
        q, k, v = (t[index][:, key_mask] for t in (recipe.q, recipe.k, recipe.v))
        expected = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        assert_close(recipe.attention_output[index][:, key_mask], expected)
        assert not recipe.attention_output[index][:, ~key_mask].any()


def check_segmentation(recipe):
    assert_padded(recipe.pixel_labels, 255)
    weight = recipe.criterion.weight
    expected = F.cross_entropy(recipe.logits, recipe.pixel_labels, weight, ignore_index=255)
    assert_close(recipe.loss, expected)
    expected_grad = torch.autograd.grad(expected, recipe.logits)[0]
    pixel_count = recipe.pixel_labels.numel()  # scales the gradient above the absolute tolerance
    assert_close(recipe.logits.grad * pixel_count, expected_grad * pixel_count)


def check_language_model(recipe):
    assert_padded(recipe.labels)
    logits, targets = recipe.head(recipe.hidden)[:, :-1], recipe.labels[:, 1:]
    expected = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
    assert_loss_and_grad_close(recipe.loss, expected, recipe.head.weight)
    assert_loss_and_grad_close(recipe.chunked_loss, expected, recipe.head.weight)
    sums = [-F.cross_entropy(*row, reduction="sum") for row in zip(logits, targets, strict=True)]
    assert_close(recipe.sequence_log_probs, torch.stack(sums))
    entropy = torch.special.entr(logits[targets != -100].double().softmax(-1)).sum(-1)
    assert_close(recipe.mean_entropy, entropy.mean().float())


def check_distillation(recipe):
    assert_padded(recipe.is_response, False)
    assert not recipe.is_response[recipe.labels == -100].any()
    student = recipe.head(recipe.hidden[recipe.is_response]).double().log_softmax(-1)
    teacher_logits = (recipe.teacher_hidden @ recipe.teacher_head.T)[recipe.is_response]
    teacher = teacher_logits.double().log_softmax(-1)
    reverse_kl = F.kl_div(teacher, student, log_target=True, reduction="batchmean")
    assert_loss_and_grad_close(recipe.loss, reverse_kl.float(), recipe.head.weight)
    values, indices = teacher.exp().topk(8)
    expected = -(values * student.gather(-1, indices)).sum(-1).mean()
    assert_loss_and_grad_close(recipe.top_k_loss, expected.float(), recipe.head.weight)


def check_sharded_loss(recipe):
    assert_padded(recipe.targets)
    expected = F.cross_entropy(recipe.head(recipe.hidden).flatten(0, 1), recipe.targets.flatten())
    expected_grad = torch.autograd.grad(expected, recipe.head.weight)[0]
    assert_close((recipe.loss.to_local(), recipe.weight.grad.to_local()), (expected, expected_grad))


CHECKS = [
    ("A classifier's output layer", check_classifier),
    ("Focal loss", check_focal_loss),
    ("Calibration", check_calibration),
    ("Contrastive losses", check_clip),
    ("Contrastive losses", check_simclr),
    ("Masked attention", check_attention),
    ("Segmentation", check_segmentation),
    ("Language models", check_language_model),
    ("Distillation", check_distillation),
    ("Multiple devices", check_sharded_loss),
]


def test_every_snippet_has_a_check():
    assert [heading for heading, _ in SNIPPETS] == [heading for heading, _ in CHECKS]


@pytest.mark.parametrize("index", range(len(CHECKS)), ids=[check.__name__ for _, check in CHECKS])
def test_snippet_matches_pytorch(namespaces, index):
    CHECKS[index][1](namespaces[index])
