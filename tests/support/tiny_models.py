"""Hugging Face language models of one small layer, with random weights."""

import torch
import transformers
from torch.testing import assert_close

SIZES = {"vocab_size": 97, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
DECODER = {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 16}
CAUSAL_MODEL_TYPES = {
    "llama": DECODER,
    "qwen2": DECODER,
    "qwen3": DECODER | {"tie_word_embeddings": True},
    "gemma2": DECODER | {"final_logit_softcapping": 1.5},
    "cohere": DECODER | {"logit_scale": 0.25},
    "granite": DECODER | {"logits_scaling": 4.0},
    "mixtral": DECODER | {"num_local_experts": 2, "output_router_logits": True},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 32, "dropout": 0.0},
    "phi": {"intermediate_size": 32},  # its head has a bias
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
}

BART = {"d_model": 32, "dropout": 0.0, "decoder_start_token_id": 0} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 32}.items()
}
WHISPER = BART | {"num_mel_bins": 8, "max_source_positions": 6, "init_std": 0.3}
ENCODER = {"intermediate_size": 32}
MODEL_CLASSES = {
    "BertForMaskedLM": ENCODER,
    "RobertaForMaskedLM": ENCODER,
    "ModernBertForMaskedLM": ENCODER | {"cls_token_id": 1, "sep_token_id": 2},
    "T5ForConditionalGeneration": {"d_ff": 32, "d_kv": 8, "decoder_start_token_id": 0},
    "BartForConditionalGeneration": BART,
    "BartForCausalLM": BART,
    "WhisperForConditionalGeneration": WHISPER,
    "WhisperForCausalLM": WHISPER,
}


def make_tiny_model(name="llama"):
    """`name` is a key of `CAUSAL_MODEL_TYPES` or of `MODEL_CLASSES`."""
    token_ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0)
    settings = SIZES | (CAUSAL_MODEL_TYPES | MODEL_CLASSES)[name] | token_ids
    settings["initializer_range"] = 0.3
    if name in MODEL_CLASSES:
        model_class = getattr(transformers, name)
        return model_class(model_class.config_class(**settings)).train()
    config = transformers.AutoConfig.for_model(name, **settings)
    return transformers.AutoModelForCausalLM.from_config(config).train()


def make_batch():
    tokens = torch.randint(1, 97, (4, 12))
    return {"input_ids": tokens, "labels": tokens.masked_fill(torch.rand(4, 12) < 0.3, -100)}


def run_forward_backward(model, **inputs):
    model.zero_grad()
    torch.manual_seed(0)  # fixes the dropout masks
    output = model(**inputs)
    output.loss.backward()
    return output, [p.grad for p in model.parameters()]


def assert_models_match(patched, original, fused=True, **extra):
    """Compares loss, gradients and logits. An input that is None in `extra` is omitted."""
    inputs = {name: t for name, t in (make_batch() | extra).items() if t is not None}
    output, grads = run_forward_backward(patched, **inputs)
    expected, expected_grads = run_forward_backward(original, **inputs)
    assert_close((output.loss, grads), (expected.loss, expected_grads), rtol=1e-4, atol=1e-5)
    assert_close(output.logits, None if fused else expected.logits)


def compute_expected_stats(logits, labels, shift, temperature=1.0):
    """Returns `(log_probs, entropy, argmax)` per label. Row `i - shift` predicts label `i`."""
    log_probs = (logits.roll(shift, 1) / torch.as_tensor(temperature)[..., None]).log_softmax(-1)
    non_ignored = (labels != -100) & (torch.arange(labels.shape[1]) >= shift)
    return (
        log_probs.gather(-1, labels.clamp(min=0)[..., None])[..., 0] * non_ignored,
        -(log_probs.exp() * log_probs).sum(-1) * non_ignored,
        log_probs.argmax(-1).where(non_ignored, -100),
    )
