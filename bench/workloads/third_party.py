"""The baselines that may be missing or may fail: each is imported only when its case runs.

The GPU libraries are called as the versions in bench/third_party.txt expect. Each library rejects
the shapes that it does not support by itself.
"""

import functools
import importlib
import math
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from ..harness.device import IS_GPU_RUN
from ..harness.records import summarize_error
from ..harness.workload import Case
from .sampling import get_settings, is_filtered_softmax
from .transforms import add_backward

CHUNK_TOKEN_COUNT = 4096 if IS_GPU_RUN else 1024  # for the linear losses that take a chunk size


def _make_liger(implementation: str, liger: ModuleType, case: Case) -> Callable:
    if case.operation == "softmax":
        return lambda x, **_: liger.functional.softmax(x, impl=implementation)
    if case.operation == "loss":
        cross_entropy = liger.functional.cross_entropy
        return lambda x, target, **_: cross_entropy(x, target, impl=implementation)[0]
    # Only this entry point takes the chunk's size, as a multiple of x's. It has no `impl` argument.
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    token_count, feature_count, class_count = case.shape
    multiple = math.ceil(CHUNK_TOKEN_COUNT * class_count / (token_count * feature_count))

    def compute_loss(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        liger.set_impl(implementation)
        return liger_fused_linear_cross_entropy(x, weight, target, chunk_mem_const=multiple)

    return compute_loss


def _make_fla(fla: ModuleType, case: Case) -> Callable:
    loss = fla.FusedCrossEntropyLoss()
    return lambda x, target, **_: loss(x, target)


def _make_quack(quack: ModuleType, case: Case) -> Callable:
    if case.operation == "softmax":
        return lambda x, **_: quack.softmax(x)
    return lambda x, target, **_: quack.cross_entropy(x, target)


def _make_linear_loss(name: str, library: ModuleType, case: Case, **options: object) -> Callable:
    loss = getattr(library, name)
    return lambda x, weight, target: loss(x, weight, target, **options)


def _make_chunked_pytorch(acc_policy: str, nn: ModuleType, case: Case) -> Callable:
    """Without `options`, `F.linear_cross_entropy` materializes all the logits."""
    options = nn.LinearCrossEntropyOptions(
        batch_chunk_size=CHUNK_TOKEN_COUNT, chunking_method=None, acc_policy=acc_policy
    )
    return _make_linear_loss("linear_cross_entropy", nn.functional, case, options=options)


def _make_trl_token_chunks(trl: ModuleType, case: Case) -> Callable:
    loss = trl._chunked_cross_entropy_loss
    return lambda x, weight, target: loss(x, weight, 256, shift_labels=target)[0]


def _make_trl_class_chunks(trl: ModuleType, case: Case) -> Callable:
    log_probs = trl._ChunkedLogProbFunction.apply
    return lambda x, weight, target: -log_probs(x, weight, target, 1.0, 8192)[0].mean()


def _make_onnx_runtime(onnxruntime: ModuleType, case: Case) -> Callable:
    from onnx import TensorProto, helper

    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, case.shape)] for name in "xy"]
    node = helper.make_node("Softmax", ["x"], ["y"], axis=case.dim)
    graph = helper.make_graph([node], "softmax", *ends)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda x, **_: session.run(None, {"x": x.numpy()})[0]


def make_array_function(special: ModuleType, case: Case) -> Callable:
    """`special` is `scipy.special`, or our module with the same interface."""
    if case.function == "logsumexp, b":
        return lambda x, b, **_: special.logsumexp(x.numpy(), case.dim, b.numpy())
    return lambda x, **_: getattr(special, case.function)(x.numpy(), case.dim)


def _make_warpers(transformers: ModuleType, case: Case) -> Callable:
    warper_types = {
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    warpers = [warper_types[name](value) for name, value in get_settings(case).items()]

    def compute_probs(x: Tensor) -> Tensor:
        for warper in warpers:
            x = warper(None, x)
        return x.softmax(-1)

    return compute_probs if is_filtered_softmax(case) else lambda x: compute_probs(x).multinomial(1)


def _make_flashinfer(sampling: ModuleType, case: Case) -> Callable:
    filters = get_settings(case)
    if is_filtered_softmax(case):
        return lambda x: sampling.top_p_renorm_probs(sampling.softmax(x), **filters)
    temperature = filters.pop("temperature")
    prefix = "_".join([*filters, "sampling"])
    if len(filters) == 1:  # a single filter has no entry point that takes logits
        sample = getattr(sampling, f"{prefix}_from_probs")
        return lambda x: sample(sampling.softmax(x, temperature), **filters)
    sample = getattr(sampling, f"{prefix}_from_logits")
    return lambda x: sample(x / temperature, **filters)


class Baseline(NamedTuple):
    module_name: str
    make_forward: Callable[[ModuleType, Case], Callable]
    is_applicable: Callable[[Case], bool]


def _match_gpu_operations(*operations: str) -> Callable[[Case], bool]:
    families = "wide", "narrow", "few rows", "linear", "LM heads"
    return lambda case: IS_GPU_RUN and case.family in families and case.operation in operations


def _is_plain_cpu_softmax(case: Case) -> bool:
    is_plain = (case.function, case.dtype, case.interface) == ("softmax", "float32", "function")
    return is_plain and not IS_GPU_RUN and case.family != "transposed"


def _is_lm_head_loss(case: Case) -> bool:
    return (case.family, case.operation) == ("LM heads", "linear loss")


BASELINES = {
    "PyTorch, chunked": Baseline(
        "torch.nn",
        partial(_make_chunked_pytorch, "compact"),
        lambda case: case.operation == "linear loss",
    ),
    # "auto" accumulates in float32, which is faster on a CPU that emulates 16-bit matmuls.
    "PyTorch, chunked auto": Baseline(
        "torch.nn",
        partial(_make_chunked_pytorch, "auto"),
        lambda case: case.operation == "linear loss" and case.dtype != "float32",
    ),
    "ONNX Runtime": Baseline("onnxruntime", _make_onnx_runtime, _is_plain_cpu_softmax),
    "SciPy": Baseline("scipy.special", make_array_function, lambda case: case.family == "NumPy"),
    "TRL, tokens": Baseline("trl.trainer.sft_trainer", _make_trl_token_chunks, _is_lm_head_loss),
    "TRL, classes": Baseline("trl.trainer.utils", _make_trl_class_chunks, _is_lm_head_loss),
    "transformers": Baseline("transformers", _make_warpers, lambda case: case.family == "sampling"),
    "FlashInfer": Baseline(
        "flashinfer.sampling",
        _make_flashinfer,
        lambda case: IS_GPU_RUN and case.family == "sampling",
    ),
    # On Hopper, Liger defaults to CuTe for softmax and the linear loss, and to Triton for the loss.
    **{
        name: Baseline(
            "liger_kernel",
            partial(_make_liger, implementation),
            _match_gpu_operations("softmax", "loss", "linear loss"),
        )
        for name, implementation in (("Liger", "nvidia-triton"), ("Liger CuTe", "nvidia-cutedsl"))
    },
    "Liger SM90": Baseline(  # it has its own matmul kernels, and no dispatcher selects it
        "liger_kernel.ops.cutedsl.ops.fused_linear_cross_entropy_sm90",
        partial(_make_linear_loss, "liger_fused_linear_cross_entropy_sm90"),
        _match_gpu_operations("linear loss"),
    ),
    "FLA": Baseline("fla.modules", _make_fla, _match_gpu_operations("loss")),
    "QuACK": Baseline("quack", _make_quack, _match_gpu_operations("softmax", "loss")),
    "QuACK linear": Baseline(  # untuned, since autotuning compiles every matmul configuration
        "quack.linear_cross_entropy",
        partial(_make_linear_loss, "chunked_linear_cross_entropy", tuned=False),
        _match_gpu_operations("linear loss"),
    ),
    "CCE": Baseline(
        "cut_cross_entropy",
        partial(_make_linear_loss, "linear_cross_entropy"),
        _match_gpu_operations("linear loss"),
    ),
}


@functools.cache
def _import_module(name: str) -> ModuleType | str:
    """Returns the module, or its import error's summary. A second import could fail differently."""
    try:
        return importlib.import_module(name)
    except Exception as error:
        return summarize_error(error)


def _make_implementation(baseline: Baseline, case: Case) -> Callable:
    if isinstance(module := _import_module(baseline.module_name), str):
        raise ImportError(module)
    return add_backward(baseline.make_forward(module, case), case)


def get_factories(case: Case) -> dict[str, Callable[[], Callable]]:
    """Returns a factory for each baseline that applies to `case`."""
    return {
        name: partial(_make_implementation, baseline, case)
        for name, baseline in BASELINES.items()
        if baseline.is_applicable(case)
    }
