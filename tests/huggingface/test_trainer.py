"""A patched model under `Trainer`, and under trainers that replace its `forward`."""

import copy
import functools
import warnings
from types import MethodType

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close
from transformers.modeling_outputs import CausalLMOutput

import fused_softmax as fs
from support.tiny_models import make_batch, make_tiny_model, run_forward_backward

pytest.importorskip("accelerate")
pytestmark = pytest.mark.filterwarnings("error:the patched")

DATASET = [{"input_ids": row, "labels": row} for row in torch.arange(1, 49).view(4, 12)]


@pytest.fixture
def make_trainer(tmp_path):
    def make(model, label_smoothing_factor=0.0, **options):
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=1,
            use_cpu=True,
            save_strategy="no",
            disable_tqdm=True,
            label_smoothing_factor=label_smoothing_factor,
        )
        return transformers.Trainer(model, arguments, train_dataset=DATASET, **options)

    return make


def compute_loss(output, labels, num_items_in_batch=None):
    return F.cross_entropy(output.logits[:, :-1].mT, labels[:, 1:])


@pytest.mark.parametrize("option", ["z_loss", "label_smoothing"])
@pytest.mark.parametrize(
    "setting", [{"label_smoothing_factor": 0.1}, {"compute_loss_func": compute_loss}], ids=min
)
def test_loss_options_raise_when_trainer_removes_labels(make_trainer, option, setting):
    original = make_tiny_model()
    model = fs.patch(copy.deepcopy(original), **{option: 0.1})
    with pytest.raises(RuntimeError, match=rf"{option}=0.1.*without labels.*{min(setting)}"):
        make_trainer(model, **setting).train()
    assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("variant", ["eager", "tuple", "compiled", "hooks"])
def test_loss_options_raise_only_in_backward_of_a_call_without_labels(variant):
    original, tokens = make_tiny_model(), make_batch()["input_ids"]
    model = fs.patch(copy.deepcopy(original), z_loss=0.1)
    if variant == "compiled":
        torch.compiler.reset()
        model = torch.compile(model, backend="eager")
    if variant == "hooks":
        del model.forward
    logits, expected = model(tokens, return_dict=variant != "tuple")[0], original(tokens).logits
    assert_close(logits, expected)
    with pytest.raises(RuntimeError, match=r"z_loss=0.1.*without labels"):
        logits.sum().backward()
    model(tokens, skip_logits=False).logits.sum().backward()
    expected.sum().backward()
    assert_close(*([parameter.grad for parameter in m.parameters()] for m in (model, original)))


def test_trainer_that_removes_labels_trains_without_loss_options(make_trainer):
    original = make_tiny_model()
    model = fs.patch(copy.deepcopy(original))
    with pytest.warns(UserWarning, match="without labels"):
        make_trainer(model, label_smoothing_factor=0.1).train()
    make_trainer(original, label_smoothing_factor=0.1).train()
    assert_close(model.state_dict(), original.state_dict())


def test_evaluation_returns_logits_only_when_trainer_uses_them(make_trainer):
    def compute_metrics(prediction):
        return {"mean_logit": prediction.predictions.mean()}

    original, has_logits = make_tiny_model(), []
    model = fs.patch(copy.deepcopy(original), evaluation=True)
    model.register_forward_hook(lambda _, args, output: has_logits.append("logits" in output))
    expected = make_trainer(original).predict(DATASET)
    assert expected.predictions.shape == (4, 12, 97)
    assert_close(make_trainer(model).predict(DATASET).predictions, expected.predictions)
    metrics = make_trainer(model, compute_metrics=compute_metrics).evaluate(DATASET)
    assert metrics["eval_mean_logit"] == pytest.approx(expected.predictions.mean())
    loss = make_trainer(model).evaluate(DATASET)["eval_loss"]
    assert loss == pytest.approx(expected.metrics["test_loss"], rel=1e-5)
    assert has_logits == [True, True, False]


@pytest.mark.parametrize("prediction_loss_only", [False, True])
def test_data_parallel_replica_returns_logits_for_predictions(prediction_loss_only):
    """`nn.DataParallel` replicates inside `prediction_step`, and calls on another thread."""

    def prediction_step(model, prediction_loss_only):
        return model._replicate_for_data_parallel()

    model = fs.patch(make_tiny_model(), evaluation=True).eval()
    replica = prediction_step(model, prediction_loss_only)
    assert (replica(**make_batch()).logits is None) == prediction_loss_only
    assert model(**make_batch()).logits is None


def replace_forward(model):
    """Computes the loss from the backbone and the head's weight, as TRL's `SFTTrainer` does."""

    @functools.wraps(type(model).forward)
    def forward(self, input_ids, labels=None, shift_labels=None):
        hidden = self.model(input_ids).last_hidden_state[:, :-1]
        target = labels[:, 1:] if shift_labels is None else shift_labels
        return CausalLMOutput(fs.linear_cross_entropy(hidden, self.lm_head.weight, target))

    model.forward = MethodType(forward, model)
    return model


@pytest.mark.parametrize("label_name", ["labels", "shift_labels"])
@pytest.mark.parametrize("patched_first", [True, False])
def test_forward_that_computes_no_logits_does_not_warn(patched_first, label_name):
    def make_model(**options):
        model = copy.deepcopy(original)
        model.lm_head.register_forward_hook(lambda *arguments: None)  # would prevent fusion
        if patched_first:
            return replace_forward(fs.patch(model, **options))
        return fs.patch(replace_forward(model), **options)

    original, inputs = make_tiny_model(), make_batch()
    expected = original(**inputs).loss
    if label_name == "shift_labels":
        inputs["shift_labels"] = inputs.pop("labels")[:, 1:]
    with warnings.catch_warnings(action="error"):
        assert_close(make_model()(**inputs).loss, expected)
    with pytest.raises(RuntimeError, match=r"z_loss.*(does not call its head|without labels)"):
        run_forward_backward(make_model(z_loss=0.1), **inputs)


@pytest.mark.parametrize("return_dict", [True, False])
def test_logits_computed_without_calling_the_head_warn(return_dict):
    class InlineHead(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels):
            logits = F.linear(self.model(input_ids).last_hidden_state, self.lm_head.weight)
            output = CausalLMOutput(F.cross_entropy(logits.mT, labels), logits)
            return output if return_dict else output.to_tuple()

    with pytest.warns(UserWarning, match="materializes its logits.*does not call its head"):
        fs.patch(InlineHead(make_tiny_model().config))(**make_batch())
