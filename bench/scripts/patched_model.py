"""Times per-token log-probabilities with backward: a patched model, the unpatched one, and TRL's.

The model has Qwen2.5-0.5B's head and no decoder layers. TRL is included where it is installed.
"""

import argparse
import copy
import importlib.util
import statistics
from collections.abc import Callable
from functools import partial

import torch
import transformers
from torch import Tensor, nn

import fused_softmax as fs

from ..harness.device import DEVICE, IS_GPU_RUN
from ..harness.memory import measure_peak_bytes
from ..harness.timing import Schedule, compute_ratios, time_calls
from ..reporting.markdown import format_duration, format_row, format_table
from ..workloads.cases import LM_HEADS

HEADER = "dtype", "Implementation", "Time", "Time / ours", "Peak MB"
SCHEDULE = Schedule(total_seconds=10, min_rounds=2)


def compute_fused(model: nn.Module, tokens: Tensor) -> Tensor:
    return model(tokens, labels=tokens, token_stats=True).token_stats.log_probs[:, 1:]


def compute_unpatched(model: nn.Module, tokens: Tensor) -> Tensor:
    log_probs = model(tokens).logits[:, :-1].log_softmax(-1, dtype=torch.float32)
    return log_probs.gather(-1, tokens[:, 1:, None])[..., 0]


def compute_trl(model: nn.Module, tokens: Tensor) -> Tensor:
    return model(tokens, labels=tokens, fused_lm_head=True).log_probs


def run_step(compute_log_probs: Callable, model: nn.Module, tokens: Tensor) -> Tensor:
    log_probs = compute_log_probs(model, tokens)
    torch.autograd.grad(log_probs.mean(), [p for p in model.parameters() if p.requires_grad])
    return log_probs.detach()


def make_steps(token_count: int, dtype: torch.dtype) -> dict[str, Callable[[], Tensor]]:
    hidden_size, vocab_size = LM_HEADS["Qwen2.5-0.5B"]
    config = transformers.Qwen2Config(
        vocab_size=vocab_size, hidden_size=hidden_size, num_hidden_layers=0, use_cache=False
    )
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()
        tokens = torch.randint(vocab_size, (1, token_count))
    model.get_input_embeddings().requires_grad_(False)  # its gradient would dominate peak memory

    def copy_model() -> nn.Module:
        return copy.deepcopy(model, {id(p): p for p in model.parameters()})  # shares the weights

    steps = {
        "ours": (compute_fused, fs.patch(copy_model())),
        "unpatched": (compute_unpatched, model),
    }
    if importlib.util.find_spec("trl"):
        from trl.trainer.utils import add_fused_lm_head

        add_fused_lm_head(trl_model := copy_model())
        steps["TRL"] = compute_trl, trl_model
    return {name: partial(run_step, *step, tokens) for name, step in steps.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16" if IS_GPU_RUN else "float32"])
    arguments = parser.parse_args()
    print(format_table(HEADER))
    for dtype in arguments.dtypes:
        steps = make_steps(arguments.tokens, getattr(torch, dtype))
        results: list[Tensor] = []
        peaks = {
            name: measure_peak_bytes(lambda step=step, results=results: results.append(step()))
            for name, step in steps.items()
        }
        # The baselines round their logits to `dtype`.
        tolerance = max(4 * torch.finfo(getattr(torch, dtype)).eps, 1e-4)
        for result in results[1:]:
            torch.testing.assert_close(result, results[0], rtol=0, atol=tolerance)
        seconds = time_calls(steps, SCHEDULE).wall_seconds
        ratios = compute_ratios(seconds)
        for name in steps:
            duration = format_duration(statistics.median(seconds[name]))
            ratio = f"{ratios[name][1]:.2f}x" if name in ratios else ""
            print(
                format_row([dtype, name, duration, ratio, f"{peaks[name] / 1e6:.0f}"]), flush=True
            )


if __name__ == "__main__":
    main()
