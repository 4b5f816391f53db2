"""The grid of cases: families of shapes, each with the functions that are measured on it."""

import itertools
import math
import random
from collections.abc import Sequence
from functools import partial

from ..harness.workload import Case

type Shape = tuple[int, ...]

CLASS_COUNTS = (128, 1000, 4096, 32_000, 50_257, 128_256, 262_144)
DTYPES = ("float32", "bfloat16")
MAIN_FAMILIES = ("wide", "narrow", "inner", "few rows")
MAIN_FUNCTIONS = ("softmax", "softmax+backward", "loss+backward")
OPTION_FUNCTIONS = (
    "temperature, mask",
    "smoothing, weights+backward",
    "top-1",
    "token_stats, entropy",
)
NUMPY_FUNCTIONS = ("softmax", "logsumexp", "logsumexp, b")
LINEAR_LOSSES = ("linear loss+backward", "linear loss+backward, 60% ignored")
DIVERGENCE_BETAS = {"KL": 0.0, "reverse KL": 1.0, "Jensen-Shannon": 0.5}
SAMPLING_FILTERS = {
    "no filter": {},
    "min-p": {"min_p": 0.1},
    "top-k": {"top_k": 50},
    "top-k, top-p": {"top_k": 50, "top_p": 0.9},
    "top-p": {"top_p": 0.9},
}
FILTERED_SOFTMAX = "softmax, top-p"  # returns the distribution instead of drawing from it
LOGIT_SCALES = {"4 * randn": 4.0, "randn": 1.0}
END_TO_END_SHAPES = {
    "segmentation": (8, 21, 256, 256),
    "fine-tuning": (8, 128),
    "distillation": (8, 128),
    "generation": (32, 8),
}
DYNAMIC_SHAPE_COUNT = 64  # per call of the "dynamic shapes" family
# Features and classes.
LM_HEADS = {"GPT-2": (768, 50_257), "Qwen2.5-0.5B": (896, 151_936), "Llama 3 8B": (4096, 128_256)}


def _make_shapes(numels: Sequence[int], class_counts: Sequence[int]) -> list[Shape]:
    return [(math.ceil(numel / count), count) for numel in numels for count in class_counts]


def _make_grid(
    family: str,
    functions: Sequence[str],
    shapes: Sequence[Shape],
    dtypes: Sequence[str] = DTYPES,
    dim: int = 1,
    interface: str = "function",
) -> list[Case]:
    grid = itertools.product(functions, dtypes, shapes)
    return [Case(family, name, shape, dim, dtype, interface) for name, dtype, shape in grid]


def _sample_log_uniform(generator: random.Random, low: float, high: float) -> int:
    return round(math.exp(generator.uniform(math.log(low), math.log(high))))


def _make_random_cases(case_count: int, max_bytes: float = 1e9) -> list[Case]:
    """Returns cases whose shapes, dtypes and interfaces were not used for tuning."""
    generator, cases = random.Random(1), []
    functions = *MAIN_FUNCTIONS, *OPTION_FUNCTIONS, "log_softmax+backward", "logsumexp+backward"
    functions += "top-5", "layer+backward"
    for index in range(case_count):
        dtype = generator.choice((*DTYPES, "float16", "float64"))
        max_numel = max_bytes / (8 if dtype == "float64" else 4)
        numel = 10 * (max_numel / 10) ** (index / (case_count - 1))
        class_count = _sample_log_uniform(generator, 2, min(numel, 300_000))
        row_count, function = max(round(numel / class_count), 1), functions[index % len(functions)]
        is_main = function in MAIN_FUNCTIONS
        inner_size = round(row_count ** generator.choice((0, 0, 0.8))) if is_main else 1
        shape = (row_count // inner_size, class_count, inner_size)[: 2 + (inner_size > 1)]
        interface = generator.choice(("function", "module" if is_main else "function", "compiled"))
        cases.append(Case("random", function, shape, 1, dtype, interface))
    return cases


def _make_random_shape_cases(case_count: int) -> list[Case]:
    """Returns cases of each of `MAIN_FAMILIES` in rotation, of 100,000 to 20 million elements."""
    generator, cases = random.Random(2), []
    sample_size = partial(_sample_log_uniform, generator)
    for index in range(case_count):
        numel = sample_size(1e5, 2e7)
        wide, narrow, inner = sample_size(128, numel / 9), sample_size(2, 16), sample_size(2, 300)
        batch_size, row_count = sample_size(1, 8), sample_size(1, 8)
        shape = [
            (numel // wide, wide),
            (numel // narrow, narrow),
            (batch_size, inner, numel // (batch_size * inner)),
            (row_count, sample_size(1e5, 3e5)),
        ][index % 4]
        function = MAIN_FUNCTIONS[index % 3]
        cases.append(Case("random shapes", function, shape, 1, generator.choice(DTYPES)))
    return cases


def list_cases(gpu: bool) -> list[Case]:
    """Returns every case of a GPU run, or of a CPU run."""
    # A CPU's sizes fit in L2, in L3 and in neither. A GPU's inputs are far larger than its L2.
    numels = (1 << 28,) if gpu else (1 << 17, 1 << 20, 1 << 24)
    extreme_numels = numels if gpu else (1 << 17, 1 << 23)
    float32, bfloat16 = DTYPES[:1], DTYPES[1:]
    device_dtypes = bfloat16 if gpu else DTYPES
    softmaxes, losses = MAIN_FUNCTIONS[:2], MAIN_FUNCTIONS[2:]
    if gpu:
        inner = [(8, 21, 512, 512), (8, 150, 250, 250)]
        attention, transposed = [(16, 16, 1024, 1024)], [(8192, 4096)]
        row_count, token_counts = 4096, (8192, 8192, 8192)
    else:
        inner = [(2, 21, 99, 99), (4, 150, 128, 128)]
        attention = [(2, 12, 197, 197), (4, 12, 512, 512)]
        transposed = [(1024, 2048), (500, 700), (96, 50_257), (4, 21, 96, 96)]
        row_count, token_counts = 320, (2048, 1024, 512)
    heads = [(count, *head) for count, head in zip(token_counts, LM_HEADS.values(), strict=True)]
    gpt2_head = LM_HEADS["GPT-2"]
    scaling = [(row_count, 32_000), (10 * row_count, 32_000), (row_count, 320_000)]
    divergences = [f"{name}+backward" for name in DIVERGENCE_BETAS]
    divergence_shapes = _make_shapes(extreme_numels, (10, 1000, 128_256))
    sampler_names = *SAMPLING_FILTERS, FILTERED_SOFTMAX
    samplers = [f"{name}, {logits}" for logits in LOGIT_SCALES for name in sampler_names]
    cases = [
        *_make_grid("wide", MAIN_FUNCTIONS, _make_shapes(numels, CLASS_COUNTS)),
        *_make_grid("narrow", MAIN_FUNCTIONS, _make_shapes(numels, (2, 3, 10, 16))),
        *_make_grid("inner", MAIN_FUNCTIONS, inner),
        *_make_grid("inner", softmaxes, [(16_384, 4096) if gpu else (1000, 1000)], dim=0),
        *_make_grid("few rows", softmaxes, [(count, 128_256) for count in (1, 2, 4, 8)]),
        *_make_grid("options", OPTION_FUNCTIONS, [(32, 32_000)] * (not gpu) + scaling[:1]),
        *_make_grid("small", MAIN_FUNCTIONS, [(32, 10)], float32),
        *_make_grid("scaling", MAIN_FUNCTIONS[1:], scaling, float32),
        *_make_grid("linear", LINEAR_LOSSES[:1], heads, bfloat16),
        *_make_grid(
            "linear", [LINEAR_LOSSES[1], "linear_token_stats+backward"], heads[:1], bfloat16
        ),
        *_make_grid("divergence", divergences, divergence_shapes, device_dtypes),
        Case("linear", "linear divergence+backward", (heads[0][0] // 2, *gpt2_head), 1, "bfloat16"),
        *(
            Case("topk", f"top-{k}", shape, 1, dtype)
            for k, class_count in ((2, 64), (8, 128), (5, 1000), (64, 4096), (20, 128_256))
            for dtype in device_dtypes
            for shape in _make_shapes(extreme_numels, [class_count])
        ),
        *_make_grid("bias", ["bias"], attention, dim=3),
        *_make_grid("transposed", MAIN_FUNCTIONS, transposed, device_dtypes),
        *_make_grid("transposed", softmaxes, transposed[:1], device_dtypes, dim=0),
        *_make_random_cases(12 if gpu else 44),
        *_make_grid("sampling", samplers, [(count, 128_256) for count in (1, 32, 256)], float32),
    ]
    if gpu:
        small = _make_shapes((1 << 16, 1 << 20, 1 << 23), [1024])
        return cases + _make_grid("small", ["softmax"], small)
    model_samplers = [f"{name}, distilgpt2" for name in SAMPLING_FILTERS if "top" in name]
    vocabularies = [(1, 32_000), (1, 262_144), (8, 128_256), (24, 100_277), (64, 50_257)]
    masked, numpy_shapes = ["temperature, mask"], _make_shapes(numels, (10, 1000, 50_257))
    warm_shapes = _make_shapes(numels[-1:], (1000, 50_257))
    return [
        *cases,
        *_make_grid("linear", LINEAR_LOSSES, heads[:1], float32),
        *_make_grid("linear", LINEAR_LOSSES[:1], [(24, *gpt2_head), (512, *gpt2_head)], float32),
        *_make_grid("transposed", softmaxes, [(100, 384, 50)], dim=0),  # stride 1 on a third axis
        *_make_random_shape_cases(48),
        *_make_grid("idle", MAIN_FUNCTIONS, [(384, 30_522)], float32),
        *_make_grid("idle", ["softmax"], [(2000, 1000), (2400, 30_522)], float32),
        *_make_grid("dynamic shapes", masked, [(12, 1, 400), (12, 64, 700)], float32, dim=2),
        *_make_grid("dynamic shapes", masked, [(12, 12, 1, 400)], float32, dim=3),
        *_make_grid("dynamic shapes", losses, [(200, 100), (200, 50_257)], float32),
        *_make_grid("sampling", model_samplers, vocabularies, float32),
        *(Case("end-to-end", name, shape) for name, shape in END_TO_END_SHAPES.items()),
        *_make_grid("NumPy", NUMPY_FUNCTIONS, numpy_shapes, ("float32", "float64"), 1, "NumPy"),
        Case("override", "100 other operators", (32, 10)),
        *_make_grid("warm memory", MAIN_FUNCTIONS, warm_shapes, float32),
    ]


def _select_stage(case: Case) -> str:
    """The headline stage has the linear heads, and a few bfloat16 cases of the main families."""
    class_counts = {"wide": (4096, 50_257, 128_256), "narrow": (10,), "inner": (21,)}
    if case.dtype == "bfloat16" and (
        case.family in ("linear", "options")
        or case.shape[case.dim] in class_counts.get(case.family, ())
        or (case.family == "few rows" and case.shape[0] == 1)
    ):
        return "headline"
    return case.family if case.family in ("wide", "sampling") else "shapes"


def list_gpu_stages() -> dict[str, list[Case]]:
    """Returns the GPU cases of each stage of gpu.sh, in order of importance."""
    order = "wide", "linear", "narrow", "inner", "few rows", "options", "divergence", "topk", "bias"
    order += "transposed", "small", "scaling", "random", "sampling"
    stages: dict[str, list[Case]] = {}
    for case in sorted(list_cases(gpu=True), key=lambda c: (order.index(c.family), c.dtype)):
        stages.setdefault(_select_stage(case), []).append(case)
    return stages
