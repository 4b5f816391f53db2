"""`token_stats=` on a patched model matches statistics of the original model's logits."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close
from transformers.modeling_outputs import CausalLMOutput

import fused_softmax as fs
from support.tiny_models import (
    CAUSAL_MODEL_TYPES,
    MODEL_CLASSES,
    compute_expected_stats,
    make_batch,
    make_tiny_model,
)

pytestmark = pytest.mark.filterwarnings("error:the patched")
ALL_STATS = {"entropy": True, "argmax": True}


def compute_grads(model, *outputs):
    """Uses an upstream gradient that differs between elements."""
    total = sum((t.flatten() * torch.linspace(-1, 2, t.numel())).sum() for t in outputs)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.autograd.grad(total, parameters, materialize_grads=True)


def assert_stats_match(model, original, inputs, shift=1, temperature=1.0, **keywords):
    torch.manual_seed(0)  # fixes the dropout masks
    output = model(**inputs, token_stats=ALL_STATS | {"temperature": temperature}, **keywords)
    torch.manual_seed(0)
    logits, stats = original(**inputs).logits, output.token_stats
    log_probs, entropy, argmax = compute_expected_stats(
        logits, inputs["labels"], shift, temperature
    )
    assert_close((stats.log_probs, stats.entropy, stats.argmax), (log_probs, entropy, argmax))
    grads = compute_grads(model, stats.log_probs, stats.entropy)
    assert_close(grads, compute_grads(original, log_probs, entropy), rtol=1e-4, atol=1e-4)
    return output


def make_models(name="gemma2", **options):
    original = make_tiny_model(name)
    return fs.patch(copy.deepcopy(original), **options), original


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", [*CAUSAL_MODEL_TYPES, *MODEL_CLASSES])
def test_stats_gradients_and_loss_match(name, training):
    model, original = (m.train(training) for m in make_models(name))
    inputs = make_batch()
    if name == "WhisperForConditionalGeneration":
        inputs = {"labels": inputs["labels"], "input_features": torch.randn(4, 8, 12)}
    output = assert_stats_match(model, original, inputs, shift=int(name in CAUSAL_MODEL_TYPES))
    torch.manual_seed(0)
    assert_close(output.loss, original(**inputs).loss)
    assert output.logits is None and "logits" not in output


@pytest.mark.parametrize("shape", [None, (), (4, 1), (4, 12)], ids=str)
@pytest.mark.parametrize("name", ["gemma2", "cohere"])
def test_temperature_applies_to_stats_and_loss(name, shape):
    inputs = make_batch()
    temperature = 0.7 if shape is None else 0.5 + torch.rand(shape)
    output = assert_stats_match(*make_models(name), inputs, temperature=temperature)
    label_count = (inputs["labels"][:, 1:] != -100).sum()
    assert_close(output.loss, -output.token_stats.log_probs.sum() / label_count)


def test_16_bit_temperature_does_not_round_the_logit_scale():
    model, inputs = make_models("gemma2")[0], make_batch()
    model.config.final_logit_softcapping = 3.3
    temperature = torch.tensor(0.7).bfloat16()
    actual, expected = (
        model(**inputs, token_stats={"temperature": t}).token_stats.log_probs
        for t in (temperature, temperature.float())
    )
    assert torch.equal(actual, expected)


def test_temperature_receives_gradient():
    (model, original), inputs = make_models(), make_batch()
    temperature = torch.tensor(0.7, requires_grad=True)
    log_probs = model(**inputs, token_stats={"temperature": temperature}).token_stats.log_probs
    logits = original(**inputs).logits
    expected = compute_expected_stats(logits, inputs["labels"], 1, temperature)[0]
    assert_close(*(torch.autograd.grad(t.sum(), temperature) for t in (log_probs, expected)))


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.2, "z_loss": 0.01}], ids=str)
@pytest.mark.parametrize("extra", [{}, {"num_items_in_batch": 50}], ids=str)
def test_loss_and_its_gradients_are_unchanged(options, extra):
    (model, original), inputs = make_models(**options), make_batch() | extra
    losses = assert_stats_match(model, original, inputs).loss, model(**inputs).loss
    assert_close(*losses)
    losses = model(**inputs, token_stats=True).loss, losses[1]
    assert_close(*(compute_grads(model, loss) for loss in losses))


def test_only_requested_stats_are_returned():
    model, inputs = make_models()[0].eval(), make_batch()
    for request in True, {}:
        stats = model(**inputs, token_stats=request).token_stats
        assert (stats.log_probs.shape, stats.entropy, stats.argmax) == ((4, 12), None, None)
    for request in False, None:
        assert model(**inputs, token_stats=request).keys() == model(**inputs).keys()


def test_multiple_labels_per_position():
    (model, original), inputs = make_models(), make_batch()
    labels = torch.stack([inputs["labels"], make_batch()["labels"], make_batch()["labels"]], -1)
    output = model(inputs["input_ids"], labels=labels, token_stats=ALL_STATS)
    expected = original(**inputs)
    columns = labels.masked_fill(labels[..., :1] == -100, -100).unbind(-1)
    stats = [compute_expected_stats(expected.logits, column, 1) for column in columns]
    log_probs = torch.stack([column_stats[0] for column_stats in stats], -1)
    assert_close(tuple(vars(output.token_stats).values()), (log_probs, stats[0][1], stats[0][2]))
    assert_close(output.loss, expected.loss)
    grads = compute_grads(model, output.token_stats.log_probs)
    assert_close(grads, compute_grads(original, log_probs), rtol=1e-4, atol=1e-4)


def test_stats_follow_shift_labels():
    inputs = make_batch()
    assert_stats_match(*make_models(), inputs, shift=0, shift_labels=inputs["labels"])


def test_all_labels_ignored():
    inputs = make_batch() | {"labels": torch.full((4, 12), -100)}
    assert assert_stats_match(*make_models(), inputs).loss.isnan()


def select_by_mask(logits, labels):
    keep = labels[:, 1:] != -100
    return F.cross_entropy(logits[:, :-1][keep], labels[:, 1:][keep])


def sum_over_chunks(logits, labels):
    chunks = labels[:, 1:].flatten().split(22)
    logits = logits[:, :-1].flatten(0, 1)
    return F.cross_entropy(logits[:22], chunks[0]) + F.cross_entropy(logits[22:], chunks[1])


def shift_in_place(logits, labels):
    targets = labels.clone()
    targets[:, :-1] = labels[:, 1:]
    targets[:, -1] = 5  # a target that is not a label
    return F.cross_entropy(logits.view(-1, 97), targets.view(-1), reduction="none").sum()


def use_other_ignore_index(logits, labels):
    targets = torch.cat([labels[:, 1:], labels.new_full((4, 1), -100)], 1).flatten()
    return F.cross_entropy(
        logits.flatten(0, 1), torch.where(targets < 0, 0, targets), ignore_index=0
    )


def add_second_token_loss(logits, labels):
    return sum(
        F.cross_entropy(logits[:, :-shift].flatten(0, 1), labels[:, shift:].flatten())
        for shift in (1, 2)
    )


def transpose_classes(logits, labels):
    return F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:])


class CustomLossModel(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels):
        logits = super().forward(input_ids).logits
        return CausalLMOutput(self.compute_loss(logits, labels), logits)


@pytest.mark.parametrize(
    "compute_loss",
    [
        *(select_by_mask, sum_over_chunks, shift_in_place),
        *(use_other_ignore_index, add_second_token_loss, transpose_classes),
    ],
)
def test_stats_follow_any_rearrangement_of_labels(compute_loss):
    original, inputs = CustomLossModel(make_tiny_model().config), make_batch()
    original.eval().compute_loss = compute_loss
    output = assert_stats_match(fs.patch(copy.deepcopy(original)), original, inputs)
    assert_close(output.loss, original(**inputs).loss)
    assert (output.logits is None) == (compute_loss is not transpose_classes)


@pytest.mark.parametrize(
    ("compute_loss", "reason"),
    [
        (lambda logits, labels: logits.square().mean(), "not F.cross_entropy"),
        (lambda logits, labels: F.cross_entropy(logits[0], labels[0] % 7), "not its labels"),
    ],
)
def test_loss_that_does_not_use_labels_raises(compute_loss, reason):
    model = fs.patch(CustomLossModel(make_tiny_model().config))
    model.compute_loss = compute_loss
    with pytest.raises(RuntimeError, match=f"token_stats.*{reason}"):
        model(**make_batch(), token_stats=True)


@pytest.mark.parametrize("variant", ["skip_logits=False", "hooked"])
def test_stats_of_materialized_logits(variant):
    (model, original), inputs = (m.eval() for m in make_models()), make_batch()
    if variant == "hooked":
        for m in model, original:
            m.lm_head.register_forward_hook(lambda module, args, output: 2 * output)
    output = assert_stats_match(model, original, inputs, skip_logits=variant == "hooked")
    assert_close(output.logits, original(**inputs).logits)


@pytest.mark.parametrize("variant", ["wrapper", "hooks"])
def test_positional_labels_and_tuple_output(variant):
    original, inputs = make_tiny_model(), make_batch()
    model = fs.patch(copy.deepcopy(original))
    if variant == "hooks":
        del model.forward
    position = model._fused_softmax.labels_position
    args = inputs["input_ids"], *[None] * (position - 1), inputs["labels"]
    output = model(*args, token_stats=True, return_dict=False)
    expected = compute_expected_stats(original(**inputs).logits, inputs["labels"], 1)[0]
    assert_close((output[1], output[-1].log_probs), (None, expected))


def test_output_can_be_pickled_and_rebuilt():
    with torch.inference_mode():
        output = make_models()[0](**make_batch(), token_stats=True, use_cache=False)
    rebuilt = type(output)(**output), type(output)(dict(output))  # as DDP and Accelerate do
    for other in pickle.loads(pickle.dumps(output)), *rebuilt:
        assert isinstance(other, transformers.modeling_outputs.CausalLMOutputWithPast)
        assert list(other) == ["loss", "token_stats"]
        assert_close(other.token_stats.log_probs, output.token_stats.log_probs)


def test_compiled_model():
    torch.compiler.reset()
    model, original = make_models()
    compiled, graph_counts = torch.compile(model, backend="eager"), []
    for _ in range(3):
        assert assert_stats_match(compiled, original, make_batch()).logits is None
        graph_counts.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    assert 0 < graph_counts[1] == graph_counts[2]


def test_autocast_returns_float32_stats():
    (model, original), inputs = make_models("cohere"), make_batch()
    with torch.autocast("cpu"):
        output = model(**inputs, token_stats=True)
        hidden = original.model(inputs["input_ids"]).last_hidden_state
    logits = 0.25 * hidden.bfloat16().float() @ original.lm_head.weight.bfloat16().float().T
    expected = compute_expected_stats(logits, inputs["labels"], 1)[0]
    assert_close(output.token_stats.log_probs, expected)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"labels": None}, ValueError, "token_stats requires labels"),
        ({"labels": torch.ones(4, 12)}, ValueError, "integer labels.*float32"),
        ({"labels": torch.ones(48).long()}, ValueError, r"labels.*\(48,\)"),
        ({"token_stats": "entropy"}, TypeError, "bool or a dict, got 'entropy'"),
        ({"token_stats": {"softcap": 2.0}}, ValueError, "keys.*got 'softcap'"),
        ({"token_stats": {"temperature": 0}}, ValueError, "temperature.*got 0"),
        ({"token_stats": {"temperature": torch.ones(12)}}, ValueError, r"temperature.*\(12,\)"),
    ],
)
def test_bad_input_raises_before_forward(keywords, error, message):
    model, original = make_models()
    with (
        model.model.register_forward_pre_hook(lambda *args: pytest.fail("forward ran")),
        pytest.raises(error, match=message),
    ):
        model(**make_batch() | {"token_stats": True} | keywords)
    assert_stats_match(model, original, make_batch())


def test_export_raises():
    with pytest.raises(RuntimeError, match=r"token_stats under torch\.export"):
        torch.export.export(make_models()[0], (), make_batch() | {"token_stats": True})
