"""A patched model with PEFT adapters on its head matches the unpatched one, without logits."""

import copy

import pytest
import torch
from torch.testing import assert_close

import fused_softmax as fs
from support.tiny_models import (
    assert_models_match,
    compute_expected_stats,
    make_batch,
    make_tiny_model,
    run_forward_backward,
)

peft = pytest.importorskip("peft")
pytestmark = [
    pytest.mark.filterwarnings("error:the patched"),
    pytest.mark.filterwarnings("ignore:.*tie_word_embeddings"),
]

LORA = {"target_modules": ["q_proj", "lm_head"], "r": 4, "lora_alpha": 6}
ADAPTERS = {
    "backbone only": {"target_modules": ["q_proj"]},
    "modules_to_save": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    "trainable tokens": {"target_modules": ["q_proj"], "trainable_token_indices": [3, 50, 96]},
    "trainable head tokens": {
        "target_modules": ["q_proj"],
        "trainable_token_indices": {"lm_head": [3, 50, 96]},
    },
    "LoRA": LORA,
    "LoRA with dropout": LORA | {"lora_dropout": 0.3, "use_rslora": True},
}


@pytest.fixture(autouse=True)
def force_numba_backend():
    """Without a forced backend, such a small head falls back to `F.linear`."""
    with fs.backend("numba"):
        yield


def randomize_adapters(model):
    """A freshly initialized adapter leaves the logits unchanged."""
    for name, parameter in model.named_parameters():
        if any(part in name for part in ("lora_", "modules_to_save", "trainable_tokens")):
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model.train()


def add_adapter(model, **settings):
    torch.manual_seed(1)
    return randomize_adapters(peft.get_peft_model(model, peft.LoraConfig(**settings)))


def make_models(name="llama", **settings):
    original = add_adapter(make_tiny_model(name), **settings)
    return fs.patch(copy.deepcopy(original)), original


@pytest.mark.parametrize("name", ["llama", "gemma2", "cohere", "phi"])
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_loss_and_gradients_match(adapter, name):
    assert_models_match(*make_models(name, **ADAPTERS[adapter]))


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_patch_before_adding_adapter(adapter):
    original = make_tiny_model("qwen3")
    model = add_adapter(fs.patch(copy.deepcopy(original)), **ADAPTERS[adapter])
    assert_models_match(model, add_adapter(original, **ADAPTERS[adapter]))


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_token_stats_and_their_gradients_match(adapter):
    (model, original), inputs = make_models("gemma2", **ADAPTERS[adapter]), make_batch()
    torch.manual_seed(0)
    output = model(**inputs, token_stats={"temperature": 0.7})
    torch.manual_seed(0)
    expected = compute_expected_stats(original(**inputs).logits, inputs["labels"], 1, 0.7)[0]
    assert_close((output.token_stats.log_probs, output.logits), (expected, None))
    (output.token_stats.log_probs.sin().mean() + expected.sin().mean()).backward()
    assert_close(*([p.grad for p in m.parameters()] for m in (model, original)))


@pytest.mark.parametrize("state", ["merged", "disabled"])
@pytest.mark.parametrize("adapter", [*ADAPTERS, "DoRA"])
def test_merged_or_disabled_adapter(adapter, state):
    models = make_models("gemma2", **ADAPTERS.get(adapter, LORA | {"use_dora": True}))
    for model in models:
        model.merge_adapter() if state == "merged" else model.disable_adapter_layers()
        model.get_decoder().norm.requires_grad_()
    assert_models_match(*models)


def test_several_active_adapters_and_lora_bias():
    original = add_adapter(make_tiny_model("phi"), **LORA, lora_dropout=0.2)
    for name, settings in {"second": {"r": 3, "lora_bias": True}, "inactive": {}}.items():
        original.add_adapter(name, peft.LoraConfig(**LORA | settings))
    randomize_adapters(original).base_model.set_adapter(["default", "second"])
    assert_models_match(fs.patch(copy.deepcopy(original)), original)


def test_trainable_base_weight():
    assert_models_match(*(model.requires_grad_() for model in make_models("phi", **LORA)))


def test_standalone_trainable_tokens():
    config = peft.TrainableTokensConfig(token_indices=[3, 50])
    original = randomize_adapters(peft.get_peft_model(make_tiny_model("qwen3"), config))
    assert_models_match(fs.patch(copy.deepcopy(original)), original)


def test_rank_equal_to_vocabulary_size():
    """`lora_A`'s output then has the logits' shape."""
    with pytest.warns(UserWarning, match="materializes its logits"):
        assert_models_match(*make_models(**LORA | {"r": 97}), fused=False)


@pytest.mark.parametrize("autocast", [False, True])
def test_float32_adapter_on_bfloat16_head(autocast):
    """The error against float32 is at most twice the unpatched model's."""

    def compute_head_grads(model):
        with torch.autocast("cpu", enabled=autocast and model is not reference):
            run_forward_backward(model, **inputs)
        return [p.grad for p in model.lm_head.parameters() if p.requires_grad]

    original, inputs = add_adapter(make_tiny_model().bfloat16(), **LORA), make_batch()
    reference, model = copy.deepcopy(original).float(), fs.patch(copy.deepcopy(original))
    grads = zip(*map(compute_head_grads, (model, original, reference)), strict=True)
    for actual, unpatched, expected in grads:
        assert actual.dtype == torch.float32
        assert (actual - expected).norm() <= 2 * (unpatched - expected).norm()


def test_adapter_per_sequence_matches():
    models = [model.eval() for model in make_models(**LORA)]
    inputs = make_batch() | {"adapter_names": ["default", "__base__"] * 2}
    assert_close(models[0](**inputs, skip_logits=True).loss, models[1](**inputs).loss)


@pytest.mark.parametrize("cause", ["DoRA", "IA3", "hook", "negative scale"])
def test_unsupported_adapter_falls_back_and_warns(cause):
    if cause == "IA3":
        config = peft.IA3Config(target_modules=["lm_head"], feedforward_modules=[])
        original = peft.get_peft_model(make_tiny_model(), config)
    else:
        original = add_adapter(make_tiny_model(), **LORA, use_dora=cause == "DoRA")
    if cause == "hook":
        original.lm_head.lora_B["default"].register_forward_hook(lambda m, args, x: x.relu())
    if cause == "negative scale":
        original.lm_head.set_scale("default", -1.0)
    reason = {"DoRA": "Dora", "IA3": "ia3", "hook": "hook", "negative scale": "mul"}[cause]
    with pytest.warns(UserWarning, match=f"materializes its logits.*{reason}"):
        assert_models_match(fs.patch(copy.deepcopy(original)), original, fused=False)


def test_compiled_model():
    torch.compiler.reset()
    model, original = make_models(**LORA)
    assert_models_match(torch.compile(model, backend="eager"), original)
