"""Distils gpt2 into distilgpt2 for a few steps, with PyTorch's loss and with `linear_divergence`.

It downloads both models from huggingface.co. The text is Python's own help on its keywords.
"""

import copy
import itertools
import statistics
import time
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
import transformers

import fused_softmax as fs

STEP_COUNT, TEMPERATURE = 3, 2.0


def compute_pytorch_loss(hidden, weight, teacher_hidden, teacher_weight):
    """Returns the reverse KL, KL(student, teacher)."""
    log_s = (F.linear(hidden, weight) / TEMPERATURE).log_softmax(-1)
    log_t = (F.linear(teacher_hidden, teacher_weight) / TEMPERATURE).log_softmax(-1)
    return (log_s.exp() * (log_s - log_t)).sum(-1).mean()


def compute_fused_loss(*heads):
    return fs.linear_divergence(*heads, beta=1, temperature=TEMPERATURE, chunk_size=256)


def measure_peak_megabytes(call):
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        call()
    events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events)) / 1e6


def train_student(student, teacher, tokens, loss_function):
    """Returns each step's loss, the median seconds per step, and a step's peak memory in MB."""
    student, teacher_weight = copy.deepcopy(student), teacher.lm_head.weight.detach()
    optimizer, losses, seconds = torch.optim.SGD(student.parameters(), 1e-3), [], []

    def run_step():
        with torch.no_grad():
            teacher_hidden = teacher.base_model(tokens).last_hidden_state
        hidden = student.base_model(tokens).last_hidden_state
        loss = loss_function(hidden, student.lm_head.weight, teacher_hidden, teacher_weight)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    for _ in range(STEP_COUNT):
        start = time.perf_counter()
        losses.append(run_step())
        seconds.append(time.perf_counter() - start)
    return losses, statistics.median(seconds), measure_peak_megabytes(run_step)


def compare_losses(student, teacher, tokens):
    results = {}
    for name, function in {"PyTorch": compute_pytorch_loss, "fused": compute_fused_loss}.items():
        results[name] = train_student(student.eval(), teacher.eval(), tokens, function)
        losses, seconds, peak_megabytes = results[name]
        formatted = " ".join(f"{loss:.5f}" for loss in losses)
        print(
            f"{name:8} losses {formatted}   {seconds:.2f} s per step   peak {peak_megabytes:.0f} MB"
        )
    return results


if __name__ == "__main__":
    model_names = "distilbert/distilgpt2", "openai-community/gpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_names[0])
    text = tokenizer(list(topics.values())[:8], max_length=96, truncation=True)["input_ids"]
    compare_losses(
        *map(transformers.AutoModelForCausalLM.from_pretrained, model_names), torch.tensor(text)
    )
