"""`generate(do_sample=True)` under `patch(model, sampling=True)` samples the same distribution."""

import copy
import pickle

import pytest
import torch
import transformers
from torch.testing import assert_close

import fused_softmax as fs
from fused_softmax.huggingface import sampling
from fused_softmax.huggingface.warpers import FusedWarper, fuse_warpers
from support.tiny_models import make_batch, make_tiny_model

SETTINGS = {
    "no filter": {"top_k": 0},
    "temperature": {"top_k": 0, "temperature": 0.6},
    "default top-k": {},
    "top-p": {"top_k": 0, "top_p": 0.7, "temperature": 1.5},
    "min-p": {"top_k": 0, "min_p": 0.2},
    "all four": {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "min_p": 0.05},
    "penalty first": {"repetition_penalty": 1.5, "top_p": 0.8},
    "top-h between": {"temperature": 2.0, "top_h": 0.8, "top_p": 0.9},
    "typical last": {"top_p": 0.9, "typical_p": 0.5, "renormalize_logits": True},
}
WITH_SCORES = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}


def make_models(name="llama"):
    original = make_tiny_model(name).eval()
    original.generation_config.eos_token_id = None
    return fs.patch(copy.deepcopy(original), sampling=True), original


def generate_tokens(model, prompts, max_new_tokens=4, **settings):
    torch.manual_seed(1)
    return model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        max_new_tokens=max_new_tokens,
        **{"do_sample": True} | settings,
    )


def record_calls(module):
    calls = []
    module.register_forward_pre_hook(lambda *arguments: calls.append(None))
    return calls


@pytest.fixture
def draws(monkeypatch):
    """The keywords of each call of `sample`."""
    calls = []

    def record_draw(scores, **settings):
        calls.append(settings)
        return fs.sample(scores, **settings)

    monkeypatch.setattr(sampling, "sample", record_draw)
    return calls


@pytest.mark.parametrize("name", SETTINGS)
def test_token_frequencies_match_original_distribution(name, draws):
    (model, original), prompt, draw_count = make_models(), torch.tensor([[7]]), 4000
    scores = generate_tokens(original, prompt, 1, **SETTINGS[name], **WITH_SCORES).scores[0]
    tokens = generate_tokens(model, prompt.expand(draw_count, 1), 1, **SETTINGS[name])[:, -1]
    counts, expected = tokens.bincount(minlength=97), draw_count * scores[0].softmax(-1)
    assert len(draws) == 1 and not counts[expected == 0].any()
    assert ((counts - expected).abs() <= 5 * expected.sqrt() + 3).all()  # five standard deviations


@pytest.mark.parametrize("name", SETTINGS)
def test_scores_and_transition_scores_match_original(name):
    (model, original), prompts = make_models(), make_batch()["input_ids"]
    output = generate_tokens(model, prompts, **SETTINGS[name], **WITH_SCORES)
    assert torch.equal(output.sequences, generate_tokens(model, prompts, **SETTINGS[name]))
    assert all(type(scores) is torch.Tensor and not vars(scores) for scores in output.scores)
    steps = [
        generate_tokens(original, output.sequences[:, :length], 1, **SETTINGS[name], **WITH_SCORES)
        for length in range(12, 16)
    ]
    scores, logits = [step.scores[0] for step in steps], [step.logits[0] for step in steps]
    assert_close((output.scores, output.logits), (scores, logits), rtol=1e-4, atol=1e-4)
    transitions = [
        model.compute_transition_scores(output.sequences, values, normalize_logits=True)
        for values in (output.scores, scores)
    ]
    assert_close(*transitions, rtol=1e-4, atol=1e-4)
    assert transitions[0].isfinite().all() and transitions[0].sum() < 0


def test_sample_receives_settings_and_no_scores_are_computed(draws, monkeypatch):
    monkeypatch.setattr(FusedWarper, "__call__", lambda *arguments: pytest.fail("computed scores"))
    model = make_models()[0]
    model.generation_config.update(do_sample=True, **SETTINGS["all four"])
    with torch.inference_mode():
        model.generate(make_batch()["input_ids"], max_new_tokens=3)
    assert draws == [SETTINGS["all four"]] * 3


def test_watermark_is_detected():
    (model, original), prompts = make_models(), make_batch()["input_ids"].repeat(8, 1)
    config = transformers.WatermarkingConfig(bias=4.0)
    detector = transformers.WatermarkDetector(original.config, "cpu", config)
    z_scores = []
    for generator in model, original:
        tokens = generate_tokens(generator, prompts, 40, watermarking_config=config, top_p=0.95)
        z_scores.append(detector(tokens[:, 12:], return_dict=True).z_score.mean())
    # Each z-score has a standard deviation of at most 1, so a mean of 32 has at most 0.18.
    assert z_scores[0] == pytest.approx(z_scores[1], abs=0.75) and z_scores[0] > 6


@pytest.mark.parametrize("patch_draft", [True, False])
def test_draft_tokens_from_a_copy_are_all_accepted(patch_draft):
    call_counts = []
    for model in make_models():
        draft = copy.deepcopy(model) if patch_draft else fs.unpatch(copy.deepcopy(model))
        draft.generation_config.update(num_assistant_tokens=5, assistant_confidence_threshold=0)
        calls = record_calls(model)
        tokens = generate_tokens(model, torch.tensor([[7, 3]]), 24, assistant_model=draft, top_k=20)
        assert tokens.shape == (1, 26)
        call_counts.append(len(calls))
    assert call_counts == [4, 4]


@pytest.mark.parametrize("settings", [*SETTINGS.values(), {"top_p": 0.01}, {"min_p": 1.0}], ids=str)
def test_beam_sampling_matches_original(settings):
    prompts = make_batch()["input_ids"]
    output, expected = (
        generate_tokens(model, prompts, num_beams=3, eos_token_id=0, **settings, **WITH_SCORES)
        for model in make_models()
    )
    for name in "sequences", "sequences_scores", "scores":
        assert_close(output[name], expected[name])


def test_greedy_decoding_is_unchanged(draws):
    prompts = make_batch()["input_ids"]
    assert torch.equal(*(generate_tokens(m, prompts, do_sample=False) for m in make_models()))
    assert not draws


@pytest.mark.parametrize("name", ["gpt2", "BartForConditionalGeneration"])
def test_top_k_of_one_is_greedy(name, draws):
    (model, original), prompts = make_models(name), make_batch()["input_ids"]
    expected = generate_tokens(original, prompts, do_sample=False)
    assert torch.equal(generate_tokens(model, prompts, top_k=1), expected) and len(draws) == 4


def test_warpers_in_any_order_return_the_same_scores():
    processors = [
        transformers.TopPLogitsWarper(0.95),
        transformers.TemperatureLogitsWarper(3.0),
        transformers.TopKLogitsWarper(30),
        transformers.MinPLogitsWarper(0.9, min_tokens_to_keep=5),
        transformers.TopKLogitsWarper(3, filter_value=-50.0),
    ]
    fused, scores = fuse_warpers(processors), torch.randn(6, 97)
    assert [list(warper.settings) for warper in fused[:-1]] == [
        *(["top_p"], ["temperature", "top_k"], ["min_p"])
    ]
    for count, original_count in (3, 4), (4, 5):
        assert_close(
            transformers.LogitsProcessorList(fused[:count])(None, scores),
            transformers.LogitsProcessorList(processors[:original_count])(None, scores),
        )


def test_custom_decoding_loop_reads_ordinary_values():
    def decode(model, input_ids, logits_processor, **kwargs):
        scores = logits_processor(input_ids, model(input_ids).logits[:, -1])
        probabilities = torch.nn.functional.softmax(scores, dim=-1)
        banned = logits_processor(input_ids, model(input_ids).logits[:, -1])
        banned[:, :90] = -100.0
        return scores + 0, probabilities + 0, torch.nn.functional.softmax(banned, dim=-1)

    prompts = make_batch()["input_ids"]
    settings = SETTINGS["all four"] | {"custom_generate": decode}
    assert_close(*(generate_tokens(model, prompts, **settings) for model in make_models()))


def test_copies_keep_sampling_and_unpatch_removes_it(draws):
    (model, original), prompts = make_models(), make_batch()["input_ids"]
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert torch.equal(generate_tokens(other, prompts), generate_tokens(model, prompts))
    assert len(draws) == 16
    for other in fs.patch(copy.deepcopy(model)), fs.unpatch(model):
        assert torch.equal(generate_tokens(other, prompts), generate_tokens(original, prompts))
    assert len(draws) == 16 and vars(model).keys() == vars(original).keys()


def test_peft_model_samples(draws):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "lm_head"], task_type="CAUSAL_LM")
    model = fs.patch(peft.get_peft_model(make_tiny_model(), config).eval(), sampling=True)
    generate_tokens(model, make_batch()["input_ids"], 1)
    assert draws == [{"top_k": 50}]


def test_model_without_generate_raises():
    model = make_tiny_model("BertForMaskedLM")
    with pytest.raises(ValueError, match="sampling=True requires generate"):
        fs.patch(model, sampling=True)
    assert "forward" not in vars(model)


def test_model_with_its_own_processor_getter_raises():
    model = make_tiny_model()
    getter = model._get_logits_processor = lambda *args, **kwargs: []
    with pytest.raises(ValueError, match="would replace this model's own _get_logits_processor"):
        fs.patch(model, sampling=True)
    assert model._get_logits_processor is getter and "forward" not in vars(model)
