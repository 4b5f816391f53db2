"""A patched model returns the original model's loss and gradients."""

import copy
import inspect
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from transformers.modeling_outputs import CausalLMOutput

import fused_softmax as fs
from fused_softmax.huggingface.deferred import DeferredLogits
from support import reference
from support.tiny_models import (
    CAUSAL_MODEL_TYPES,
    MODEL_CLASSES,
    assert_models_match,
    make_batch,
    make_tiny_model,
    run_forward_backward,
)

pytestmark = pytest.mark.filterwarnings("error:the patched")


@pytest.fixture(autouse=True)
def force_numba_backend():
    """Without a forced backend, such a small head falls back to `F.linear`."""
    with fs.backend("numba"):
        yield


def expect_fallback_warning(reason):
    return pytest.warns(UserWarning, match=f"materializes its logits.*{reason}")


@pytest.mark.parametrize("name", [*CAUSAL_MODEL_TYPES, *MODEL_CLASSES])
def test_same_loss_and_gradients_without_logits(name, monkeypatch):
    original, extra = make_tiny_model(name), {}
    if name == "WhisperForConditionalGeneration":
        extra = {"input_ids": None, "input_features": torch.randn(4, 8, 12)}
    if name == "BartForConditionalGeneration":
        original.final_logits_bias.normal_()
    model = fs.patch(copy.deepcopy(original))
    monkeypatch.setattr(DeferredLogits, "_compute_once", lambda self: pytest.fail("materialized"))
    assert_models_match(model, original, **extra)


def test_output_has_no_logits_key():
    output = fs.patch(make_tiny_model())(**make_batch(), use_cache=False)
    assert {key: t.detach().shape for key, t in output.items()} == {"loss": ()}
    assert output.logits is None and len(output.to_tuple()) == 1


def test_shift_labels_and_gradient_accumulation():
    original, inputs = make_tiny_model(), make_batch()
    model = fs.patch(copy.deepcopy(original))
    assert_models_match(model, original, shift_labels=inputs["labels"], num_items_in_batch=50)
    count = (inputs["labels"][:, 1:] != -100).sum()
    model.zero_grad()
    for part in slice(1), slice(1, None):
        model(**{k: t[part] for k, t in inputs.items()}, num_items_in_batch=count).loss.backward()
    assert_close([p.grad for p in model.parameters()], run_forward_backward(original, **inputs)[1])


def test_evaluation_generation_and_checkpoints_are_unchanged(tmp_path):
    original, inputs = make_tiny_model(), make_batch()
    model = fs.patch(copy.deepcopy(original))
    assert inspect.signature(model.forward) == inspect.signature(original.forward)
    with expect_fallback_warning("without labels"):
        assert torch.equal(model(inputs["input_ids"]).logits, original(inputs["input_ids"]).logits)
    assert model(**inputs, return_dict=False)[1] is None
    assert torch.equal(model.eval()(**inputs).logits, original.eval()(**inputs).logits)
    assert torch.equal(
        *(m.generate(inputs["input_ids"], max_new_tokens=3) for m in (model, original))
    )
    for name, saved in ("patched", model), ("original", original):
        saved.save_pretrained(tmp_path / name)
    for file in (tmp_path / "original").iterdir():
        assert file.read_bytes() == (tmp_path / "patched" / file.name).read_bytes()


def test_evaluation_and_skip_logits():
    original, inputs = make_tiny_model(), make_batch()
    model = fs.patch(copy.deepcopy(original))
    expected = original(**inputs)
    for evaluation, training, skip_logits, fused in [
        (False, False, True, True),
        (False, True, False, False),
        (True, False, None, True),
        (True, False, False, False),
        (False, False, None, False),
    ]:
        fs.patch(model, evaluation=evaluation).train(training)
        with torch.set_grad_enabled(training):
            output = model(**inputs, skip_logits=skip_logits)
        assert_close(
            (output.loss, output.logits), (expected.loss, None if fused else expected.logits)
        )
    with pytest.raises(ValueError, match=r"skip_logits.*labels"):
        model(inputs["input_ids"], skip_logits=True)


@pytest.mark.parametrize("variant", ["fused", "skip_logits=False", "hooked"])
@pytest.mark.parametrize("name", ["gemma2", "BertForMaskedLM"])
def test_label_smoothing_and_z_loss_apply_on_every_training_path(name, variant):
    original, inputs, options = (
        make_tiny_model(name),
        make_batch(),
        {"label_smoothing": 0.2, "z_loss": 0.01},
    )
    model = fs.patch(copy.deepcopy(original), evaluation=True, **options)
    if variant == "hooked":
        model.get_output_embeddings().register_forward_hook(lambda *arguments: None)
    with warnings.catch_warnings(action="ignore"):
        output, grads = run_forward_backward(
            model, **inputs, skip_logits=variant != "skip_logits=False"
        )
    torch.manual_seed(0)
    logits, labels = original(inputs["input_ids"]).logits, inputs["labels"]
    operands = (logits[:, :-1], labels[:, 1:]) if name == "gemma2" else (logits, labels)
    loss = reference.cross_entropy(*operands, dim=-1, **options)
    expected = loss, torch.autograd.grad(loss, list(original.parameters()))
    assert_close((output.loss, grads), expected, rtol=1e-4, atol=1e-5)
    assert_close(output.logits, None if variant == "fused" else logits)
    assert_close(model.eval()(**inputs).loss, original.eval()(**inputs).loss)


def test_unpatch_restores_all_attributes():
    def copy_attributes(model):
        return [
            {k: copy.copy(v) if isinstance(v, dict) else v for k, v in vars(m).items()}
            for m in model.modules()
        ]

    model = make_tiny_model()
    before = copy_attributes(model)
    run_forward_backward(fs.patch(fs.patch(model)), **make_batch())
    with pytest.raises(IndexError):
        model(input_ids=torch.ones(1, 2).long(), labels=torch.full((1, 2), 97))
    assert copy_attributes(fs.unpatch(fs.unpatch(model))) == before


def test_copy_pickle_and_replica():
    original = make_tiny_model()
    model = fs.patch(copy.deepcopy(original))
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_models_match(other, original)
        assert_models_match(fs.patch(other), original)
        assert_models_match(fs.unpatch(other), original, fused=False)
        assert vars(other).keys() == vars(original).keys() and not other._forward_hooks
    assert_models_match(model, original)
    replica = model._replicate_for_data_parallel()
    assert replica.forward.__self__ is replica


@pytest.mark.parametrize("where", ["cls.predictions.decoder", "cls", "everywhere"])
@pytest.mark.parametrize("kind", ["forward", "full_backward"])
@pytest.mark.filterwarnings("ignore:For backward hooks", "ignore:Full backward hook")
def test_hooks_receive_materialized_logits_and_warn_once(where, kind, monkeypatch):
    def double_logits(module, first, second):
        if kind == "forward":
            return 2 * second if torch.is_tensor(second) and second.shape[-1:] == (97,) else None
        return (2 * first[0],) if second[0].shape[-1:] == (97,) else None

    monkeypatch.setattr(torch.nn.modules.module, "_global_is_full_backward_hook", None)
    original = make_tiny_model("BertForMaskedLM")
    if where == "everywhere":
        hook = getattr(torch.nn.modules.module, f"register_module_{kind}_hook")(double_logits)
    else:
        hook = getattr(original.get_submodule(where), f"register_{kind}_hook")(double_logits)
    with hook, expect_fallback_warning("hook") as caught:
        model = fs.patch(copy.deepcopy(original))
        for _ in range(2):
            assert_models_match(model, original, fused=False)
    assert sum("the patched" in str(warning.message) for warning in caught) == 1


class LossOnlyModel(transformers.LlamaForCausalLM):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs).loss


class CustomLossModel(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels):
        logits = super().forward(input_ids).logits[:, :-1, :90].float()
        return F.cross_entropy(logits.reshape(-1, 90), labels[:, 1:].flatten().clamp(max=89))


@pytest.mark.parametrize("kind", [LossOnlyModel, CustomLossModel])
def test_subclass_that_returns_only_the_loss(kind):
    original, inputs = kind(make_tiny_model().config).train(), make_batch()
    losses = [(m(**inputs), m) for m in (fs.patch(copy.deepcopy(original)), original)]
    results = [(loss, torch.autograd.grad(loss, list(m.parameters()))) for loss, m in losses]
    assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_head_inside_checkpoint_falls_back(reentrant):
    class Checkpointed(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels):
            def compute_loss(hidden):
                return F.cross_entropy(self.lm_head(hidden), labels.flatten())

            hidden = self.model(input_ids).last_hidden_state.flatten(0, 1)
            return CausalLMOutput(checkpoint(compute_loss, hidden, use_reentrant=reentrant), hidden)

    original = Checkpointed(make_tiny_model().config).train()
    with expect_fallback_warning("checkpoint"):
        assert_models_match(fs.patch(copy.deepcopy(original)), original, fused=False)
    with pytest.raises(RuntimeError, match=r"label_smoothing.*checkpoint"):
        fs.patch(original, label_smoothing=0.1)(**make_batch())


def test_activation_offloading_stays_fused():
    original = make_tiny_model()
    with torch.autograd.graph.save_on_cpu():
        assert_models_match(fs.patch(copy.deepcopy(original)), original)


def test_loss_that_is_not_cross_entropy():
    original = make_tiny_model()
    original.loss_function = lambda logits, **others: logits.square().mean()
    with expect_fallback_warning("not F.cross_entropy"):
        assert_models_match(fs.patch(copy.deepcopy(original)), original, fused=False)
    with pytest.raises(RuntimeError, match="label_smoothing"):
        fs.patch(original, label_smoothing=0.1)(**make_batch())


def test_compiled_and_checkpointed():
    original = make_tiny_model("gemma2")
    model = fs.patch(copy.deepcopy(original))
    compiled = torch.compile(model, backend="aot_eager")
    graphs = []
    for _ in range(3):
        assert_models_match(compiled, original)
        graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    assert 0 < graphs[1] == graphs[2]
    model.gradient_checkpointing_enable()
    assert_models_match(model, original)


def test_unsupported_models_raise():
    class NoLabels(transformers.LlamaForCausalLM):
        def forward(self, input_ids):
            return super().forward(input_ids)

    model = make_tiny_model()
    for reason, other in {"head": model.model, "labels": NoLabels(model.config)}.items():
        with pytest.raises(ValueError, match=reason):
            fs.patch(other)
    with pytest.raises(TypeError, match="Linear"):
        fs.patch(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="z_loss"):
        fs.patch(model, z_loss=-1)
    assert "forward" not in vars(model)
