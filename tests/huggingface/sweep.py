"""Patches a tiny model of every architecture in transformers, and compares it with the original.

`make test-architectures` runs it. It prints one line per model, and exits with 1 on any mismatch.
"""

import argparse
import collections
import contextlib
import copy
import signal
import sys
import warnings
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

sys.path.insert(0, str(Path(__file__).parents[1]))

import fused_softmax as fs
from support.tiny_models import compute_expected_stats

FAMILIES = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "speech": modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    "image-text": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
VOCABULARY_SIZE, MAX_PARAMETERS, TIMEOUT_SECONDS = 211, 40_000_000, 20
# A setting whose name has one of these suffixes is limited to that size.
SIZES = {
    64: "hidden_size d_model n_embd _embed_dim embedding_size embedding_dim emb_dim",
    32: "intermediate_size ffn_dim d_ff d_inner n_inner dff _lora_rank lru_width mamba_d_state",
    16: "head_dim d_kv d_head head_size kv_channels rotary_dim",
    8: "mamba_n_heads",
    4: "attention_heads num_heads n_head n_heads key_value_heads _experts",
    2: "experts_per_tok experts_per_token _topk top_k moe_k",
    1: "n_group topk_group",
    VOCABULARY_SIZE: "vocab_size vocab_size_per_layer_input",
}
# For settings that a default configuration leaves empty.
DEFAULT_SETTINGS = {
    "head_dim": 16,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
}
DEFAULT_SETTINGS |= {"n_shared_experts": 1, "vocab_size": VOCABULARY_SIZE, "pad_token_id": 0}
DEPTH_SETTINGS = "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers depth"


def shrink_config(config, sizes):
    """`sizes` maps a suffix of a setting's name to its maximum value."""
    layers = getattr(config, "num_hidden_layers", None) if "depth" in sizes else None
    for name, value in list(vars(config).items()):
        limit = next((size for suffix, size in sizes.items() if name.endswith(suffix)), None)
        if isinstance(value, transformers.PretrainedConfig):
            shrink_config(value, sizes)
        elif value is None and name in DEFAULT_SETTINGS:
            value = DEFAULT_SETTINGS[name]
        elif name in ("use_cache", "num_kv_shared_layers"):
            value = type(value)(0)
        elif type(value) is int and limit:
            value = min(value, limit)
        elif type(value) is int and name.endswith(("token_id", "token_index", "pad_index")):
            value = value if value < 10 else VOCABULARY_SIZE - 1
        elif isinstance(value, list) and len(value) == layers:
            value = value[: sizes["depth"] - 1] + value[-1:]
        with contextlib.suppress(Exception):  # some settings check themselves against the others
            setattr(config, name, value)
    return config


def generate_size_limits():
    """Yields several `sizes` for `shrink_config`, because none suits every architecture."""
    small = {suffix: size for size, suffixes in SIZES.items() for suffix in suffixes.split()}
    same_heads = {suffix: size for suffix, size in small.items() if size != 16}
    for sizes, depth in (small, 2), (same_heads, 2), (small, 6), (same_heads, 6), (small, None):
        yield sizes | (dict.fromkeys(DEPTH_SETTINGS.split(), depth) if depth else {})


def run_forward_backward(model, inputs):
    torch.manual_seed(0)  # fixes the dropout masks
    output = model(**copy.deepcopy(inputs))
    trained = [p for p in model.parameters() if p.requires_grad]
    return output, torch.autograd.grad(output.loss.sum(), trained, materialize_grads=True)


def make_original_model(model_class, family):
    """Returns a model, its inputs and its results, for the first size limits that train."""
    tokens = torch.randint(10, 90, (2, 16))
    inputs = {"input_ids": tokens, "labels": tokens.masked_fill(tokens < 30, -100)}
    for sizes in generate_size_limits():
        with contextlib.suppress(Exception):
            config = shrink_config(model_class.config_class(), sizes)
            if config.is_encoder_decoder and not hasattr(config, "decoder_start_token_id"):
                config.decoder_start_token_id = 0
            if family == "causal" and hasattr(config, "is_decoder"):
                config.is_decoder = True
            if family == "speech":
                frames = 2 * config.max_source_positions
                inputs = {"input_features": torch.randn(2, config.num_mel_bins, frames)}
                inputs["labels"] = tokens
            with torch.device("meta"):
                size = model_class(copy.deepcopy(config)).num_parameters()
            if size <= MAX_PARAMETERS:
                model = model_class(config).float().train()
                run_forward_backward(
                    model, inputs
                )  # some models change their attention on a first call
                result = run_forward_backward(model, inputs)
                if all(grad.isfinite().all() for grad in result[1]):
                    return model, inputs, result
    return None


def assert_token_stats_match(model, inputs, expected):
    """The loss is computed from the stats, so matching `expected.loss` verifies the shift."""
    torch.manual_seed(0)
    with torch.no_grad():
        output = model(**copy.deepcopy(inputs), token_stats={"entropy": True, "argmax": True})
    assert getattr(output, "logits", None) is None, "token_stats materializes the logits"
    torch.testing.assert_close(output.loss, expected.loss, rtol=1e-4, atol=0)
    stats, labels, logits = output.token_stats, inputs["labels"], expected.logits.detach()
    logits = logits[:, -labels.shape[1] :]
    for shift in 0, 1, 2:
        log_probs, entropy, argmax = compute_expected_stats(logits, labels, shift)
        if torch.equal(stats.argmax, argmax):
            return torch.testing.assert_close(
                (stats.log_probs, stats.entropy), (log_probs, entropy)
            )
    raise AssertionError("token_stats.argmax matches the logits at no shift")


def check_architecture(name, family):
    signal.alarm(TIMEOUT_SECONDS)
    try:
        original = make_original_model(getattr(transformers, name), family)
    except (AttributeError, ImportError, Timeout):
        original = None
    signal.alarm(0)
    if original is None:
        return "not shrunk", ""
    model, inputs, (expected, expected_grads) = original
    repeated_loss = run_forward_backward(model, inputs)[0].loss
    if not torch.allclose(repeated_loss, expected.loss):
        return "not shrunk", "the original model's loss does not repeat"
    try:
        fs.patch(model)
    except ValueError as error:
        return "refused", error
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", "the patched")
            output, grads = run_forward_backward(model, inputs)
        actual_grad, expected_grad = (
            torch.cat([g.flatten() for g in side]) for side in (grads, expected_grads)
        )
        torch.testing.assert_close(output.loss, expected.loss, rtol=1e-4, atol=0)
        assert (actual_grad - expected_grad).norm() <= 1e-3 * expected_grad.norm(), (
            "the gradients differ"
        )
        if getattr(output, "logits", None) is None:
            assert_token_stats_match(model, inputs, expected)
    except Exception as error:
        return "wrong", repr(error)
    if getattr(output, "logits", None) is None:
        return "fused", ""
    return ("warned", caught[0].message) if caught else ("wrong", "logits, and no warning")


class Timeout(BaseException):
    pass


def raise_timeout(*_):
    raise Timeout


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="model class names; default: all")
    names, counts, seen = parser.parse_args().names, collections.Counter(), set()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    signal.signal(signal.SIGALRM, raise_timeout)
    for family, classes in FAMILIES.items():
        for name in classes.values():
            if name not in seen and (not names or name in names):
                seen.add(name)
                torch.manual_seed(0)
                result, reason = check_architecture(name, family)
                counts[family, result] += 1
                print(family, name, result, reason, sep="\t", flush=True)
    for (family, result), count in sorted(counts.items()):
        print(f"{family}: {count} {result}")
    return any(result == "wrong" for _, result in counts)


if __name__ == "__main__":
    sys.exit(main())
