"""Declares the tensors that each kernel reads and writes, for all backends and layers.

A record is a NamedTuple of tensors, and an operand is one of its fields. An operand that is None
disables its option at compile time. The comments use this notation:

    u = softcap * tanh(x / softcap), or -inf where the mask is False
    d = (u - max_logit) * scale / temperature
    p = exp(d) / (1 + sum_exp_m1)
    q = (soft_coefficient * soft + uniform_coefficient) * weight
"""

import dataclasses
import enum
import functools
import typing
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple, Protocol

import torch
from torch import Tensor


class Role(enum.Enum):
    """The shape of an operand, in terms of the logits' shape."""

    ELEMENT = enum.auto()  # the logits' shape
    ROW = enum.auto()  # that shape without `dim`, or 0-dim if all rows share the value
    CLASS = enum.auto()  # (class_count,)
    TOP_K = enum.auto()  # the logits' shape, with `top_k` as the size of `dim`
    SCALAR = enum.auto()  # 0-dim


PerElement = Annotated[Tensor, Role.ELEMENT]
PerRow = Annotated[Tensor, Role.ROW]
PerClass = Annotated[Tensor, Role.CLASS]
PerTopK = Annotated[Tensor, Role.TOP_K]
Scalar = Annotated[Tensor, Role.SCALAR]
Record = tuple[Tensor | None, ...]  # any of the records below


class Logits(NamedTuple):
    x: PerElement
    mask: PerElement | None = None
    temperature: PerRow | None = None


class Labels(NamedTuple):
    """A row whose target is `ignore_index` returns zeros, and `ignore_index` as its argmax."""

    target: PerRow | None = None
    soft: PerElement | None = None  # a probability for each class
    weight: PerClass | None = None


class SoftmaxInputs(NamedTuple):
    """`Logits`, and a bias that is added after the temperature. A bias of -inf masks."""

    x: PerElement
    mask: PerElement | None = None
    temperature: PerRow | None = None
    bias: PerElement | None = None


class SoftmaxOutput(NamedTuple):
    y: PerElement  # p, or log p. `x` is cast to this dtype first.


class SoftmaxBackwardInputs(NamedTuple):
    y: PerElement
    grad: PerElement
    x: PerElement | None = None  # needed under a softcap, and for the temperature's gradient
    mask: PerElement | None = None
    temperature: PerRow | None = None
    bias: PerElement | None = None


class SoftmaxGrads(NamedTuple):
    x: PerElement
    temperature: PerRow | None = None
    bias: PerElement | None = None


class RowStats(NamedTuple):
    """`sum_exp_m1` excludes the maximum's term, which keeps a confident row's loss accurate.

    With `CompileFlags.includes_soft_loss`, `loss` is `soft_loss + soft_coefficient * loss`, or for
    soft targets `soft_loss` with a weight of 1. `includes_z_loss` adds `z_loss * lse ** 2` to it.
    With either flag, `loss_mean` has a gradient of 0 where `weight_sum` is 0.
    """

    max_logit: PerRow  # the largest u
    sum_exp_m1: PerRow  # sum(exp(d)) - 1
    loss: PerRow | None = None  # -weight[target] * log p[target]; without a target, at the argmax
    lse: PerRow | None = None  # logsumexp
    soft_loss: PerRow | None = None  # -sum(q * log p)
    target_prob_sum: PerRow | None = (
        None  # sum(q); present with `soft_loss` and `includes_soft_loss`
    )
    entropy: PerRow | None = None
    argmax: PerRow | None = None
    loss_sum: Scalar | None = None
    loss_mean: Scalar | None = None  # loss_sum / weight_sum
    weight_sum: Scalar | None = None  # of weight[target]; required by the two above


class RequestedStats(NamedTuple):
    """Which of the optional `RowStats` to compute."""

    loss: bool = False
    lse: bool = False
    soft_loss: bool = False
    entropy: bool = False
    argmax: bool = False
    loss_sum: bool = False
    loss_mean: bool = False
    weight_sum: bool = False


class SavedStats(NamedTuple):
    """The fields of `RowStats` that backward reads."""

    max_logit: PerRow
    sum_exp_m1: PerRow
    target_prob_sum: PerRow | None = None
    entropy: PerRow | None = None
    weight_sum: Scalar | None = None  # divides the gradient of `loss`, to make it that of the mean


class StatGrads(NamedTuple):
    """Gradients of the `RowStats`."""

    loss: PerRow | None = None
    lse: PerRow | None = None
    soft_loss: PerRow | None = None
    entropy: PerRow | None = None


class LogitGrads(NamedTuple):
    x: PerElement  # row_stats_backward may write it over the logits
    temperature: PerRow | None = None


class LossAndGrads(NamedTuple):
    """The fields of `LogitGrads`, then those of `RowStats`."""

    x: PerElement
    temperature: PerRow | None = None
    max_logit: PerRow | None = None
    sum_exp_m1: PerRow | None = None
    loss: PerRow | None = None
    lse: PerRow | None = None
    soft_loss: PerRow | None = None
    target_prob_sum: PerRow | None = None
    entropy: PerRow | None = None
    argmax: PerRow | None = None
    loss_sum: Scalar | None = None
    loss_mean: Scalar | None = None
    weight_sum: Scalar | None = None


class DivergenceInputs(NamedTuple):
    """Two sets of logits, whose softmaxes are `s` and `t`. An ignored row returns 0."""

    x: PerElement
    teacher: PerElement
    temperature: PerRow | None = None
    non_ignored: PerRow | None = None


class DivergenceNormalizers(NamedTuple):
    """Whole-row statistics, for a kernel that reads only a shard of the classes."""

    max_logit: PerRow | None = None
    sum_exp_m1: PerRow | None = None
    teacher_max_logit: PerRow | None = None
    teacher_sum_exp_m1: PerRow | None = None


class DivergenceStats(NamedTuple):
    """`m` is `student_coefficient * s + teacher_coefficient * t` with `use_mixture`, else `s`.

    A KL is summed from terms `p * log(p / m) - p + m`. None is negative, so nothing cancels, and a
    rounding error in a row's sum affects them only to second order.
    """

    max_logit: PerRow
    sum_exp_m1: PerRow
    teacher_max_logit: PerRow
    teacher_sum_exp_m1: PerRow
    kl: PerRow  # KL(s, m)
    teacher_kl: PerRow  # KL(t, m)
    divergence: PerRow | None = None  # the sum of each KL times its side's coefficient


class DivergenceGrad(NamedTuple):
    divergence: PerRow


class DivergenceInputGrads(NamedTuple):
    """Each side's gradient may overwrite its logits."""

    x: PerElement | None = None
    teacher: PerElement | None = None
    temperature: PerRow | None = None


class DivergenceAndGrads(NamedTuple):
    """The fields of `DivergenceInputGrads`, then the result."""

    x: PerElement | None
    teacher: PerElement | None
    temperature: PerRow | None
    divergence: PerRow


class TopkOutput(NamedTuple):
    """The largest first, and among equals the lower class. NaN ranks as +inf."""

    log_probs: PerTopK
    indices: PerTopK
    max_logit: PerRow
    sum_exp_m1: PerRow


RANDOM_BITS = 53
PHILOX_ROUND_COUNT = 10
PHILOX_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
PHILOX_KEY_INCREMENTS = 0x9E3779B9, 0xBB67AE85
MAX_SELECTION_CLASSES = 1 << 20  # per row, for the kernels that search for a threshold


class Filters(NamedTuple):
    """Applied in this order, after the bias. A setting that is None is the one in `Scalars`."""

    top_k: PerRow | None = None
    top_p: PerRow | None = None
    min_p: PerRow | None = None


class RandomSource(NamedTuple):
    """Provides `RANDOM_BITS` bits per row: `bits` itself, or else `reference.random`'s Philox.

    With `seed`, that is the key, and the counter is `offset`, or `Scalars.offset` if that is None.
    With neither (GPU only), the key is `Scalars.seed`, and the counter is `Scalars.offset` in its
    low 64 bits and the row's index in its high 64 bits, as in PyTorch's CUDA generator.
    """

    seed: PerRow | None = None
    offset: PerRow | None = None
    bits: PerRow | None = None


class SampleOutput(NamedTuple):
    """A temperature of 0 selects the first argmax of `u + bias`, and a `log_probs` of 0."""

    indices: PerRow  # -1 where max_logit is not finite, or a setting is out of range
    log_probs: PerRow


class WeightedTerms(NamedTuple):
    """A weight of 0 excludes its term, whatever the value of `x`."""

    x: PerElement
    weight: PerElement


class WeightedSum(NamedTuple):
    """`sum(weight * exp(x))` is `exp(max_logit) * (sum_at_max + sum_below_max)`."""

    max_logit: PerRow
    sum_at_max: PerRow
    sum_below_max: PerRow


class Bits(NamedTuple):
    x: PerElement  # integers, so that no value is rounded


class Scalars(NamedTuple):
    """Numbers that are passed at each launch, so that a new value needs no compilation."""

    scale: float = 1.0
    softcap: float = 0.0  # 0 for none
    ignore_index: int = -100
    soft_coefficient: float = 1.0
    uniform_coefficient: float = 0.0
    teacher_softcap: float = 0.0
    student_coefficient: float = 0.0
    teacher_coefficient: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    z_loss: float = 0.0
    seed: int = 0
    offset: int = 0


class CompileFlags(NamedTuple):
    """Options that select compiled code, in addition to the operands that are present."""

    log: bool = False
    scaled: bool = False
    capped: bool = False
    teacher_capped: bool = False
    use_mixture: bool = False
    has_large_k: bool = False
    includes_soft_loss: bool = False
    includes_z_loss: bool = False
    # Whether each filter is a tensor, or a number that can remove a class.
    has_top_k: bool = False
    has_top_p: bool = False
    has_min_p: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    """A kernel's declaration. Each backend has a function of this name."""

    name: str
    # By parameter. The last record is written. The first operand defines the shape.
    records: dict[str, type]
    reduces: bool  # it needs a statistic of the whole row, such as the maximum
    writes_elements: bool
    exponentiates: bool
    is_two_pass: bool = False  # it needs the row again after reducing it
    may_split_rows: bool = True  # over GPU programs, which takes a launch per reduction
    selects: bool = False  # it searches a row for a threshold
    applies_filters: bool = False  # a row's kept classes must not depend on the batch's layout
    is_plain_softmax: bool = False  # it writes the unfiltered softmax of "logits.x" to "out.y"
    reused_exp_count: int = 0  # per class: exponentials that a pass after their sum needs again
    exact_sum_exp_m1: bool = False  # a small `sum_exp_m1` must keep its relative accuracy
    # The operands whose values must be in range. A backward kernel has none: forward has seen them.
    checked_operands: tuple[str, ...] = ()

    @functools.cached_property
    def operands(self) -> dict[str, Role]:
        """Each operand's role, in order, by parameter and field, such as "logits.x"."""
        return {
            f"{parameter}.{field}": role
            for parameter, record in self.records.items()
            for field, role in get_roles(record).items()
        }


SOFTMAX_FORWARD = Kernel(
    "softmax_forward",
    {"logits": SoftmaxInputs, "out": SoftmaxOutput},
    reduces=True,
    writes_elements=True,
    exponentiates=True,
    is_two_pass=True,
    is_plain_softmax=True,
    reused_exp_count=1,
    checked_operands=("logits.temperature",),
)
SOFTMAX_BACKWARD = Kernel(
    "softmax_backward",
    {"saved": SoftmaxBackwardInputs, "out": SoftmaxGrads},
    reduces=True,
    writes_elements=True,
    exponentiates=False,
    is_two_pass=True,
)
ROW_STATS_FORWARD = Kernel(
    "row_stats_forward",
    {"logits": Logits, "labels": Labels, "out": RowStats},
    reduces=True,
    writes_elements=False,
    exponentiates=True,
    exact_sum_exp_m1=True,
    checked_operands=("logits.temperature", "labels.target"),
)
ROW_STATS_BACKWARD = Kernel(
    "row_stats_backward",
    {
        "logits": Logits,
        "labels": Labels,
        "stats": SavedStats,
        "grads": StatGrads,
        "out": LogitGrads,
    },
    reduces=False,
    writes_elements=True,
    exponentiates=True,
)
# Forward and backward in one, for a caller that already has the upstream gradient.
LOSS_AND_GRADS = Kernel(
    "loss_and_grads",
    {"logits": Logits, "labels": Labels, "grads": StatGrads, "out": LossAndGrads},
    reduces=True,
    writes_elements=True,
    exponentiates=True,
    is_two_pass=True,
    reused_exp_count=1,
    may_split_rows=False,
    exact_sum_exp_m1=True,
    checked_operands=("logits.temperature", "labels.target"),
)
DIVERGENCE_FORWARD = Kernel(
    "divergence_forward",
    {"pair": DivergenceInputs, "normalizers": DivergenceNormalizers, "out": DivergenceStats},
    reduces=True,
    writes_elements=False,
    exponentiates=True,
    is_two_pass=True,
    reused_exp_count=2,
    exact_sum_exp_m1=True,
    checked_operands=("pair.temperature",),
)
DIVERGENCE_BACKWARD = Kernel(
    "divergence_backward",
    {
        "pair": DivergenceInputs,
        "stats": DivergenceStats,
        "grads": DivergenceGrad,
        "out": DivergenceInputGrads,
    },
    reduces=False,
    writes_elements=True,
    exponentiates=True,
)
DIVERGENCE_AND_GRADS = Kernel(
    "divergence_and_grads",
    {"pair": DivergenceInputs, "grads": DivergenceGrad, "out": DivergenceAndGrads},
    reduces=True,
    writes_elements=True,
    exponentiates=True,
    is_two_pass=True,
    may_split_rows=False,
    reused_exp_count=2,
    exact_sum_exp_m1=True,
    checked_operands=("pair.temperature",),
)
TOPK = Kernel(
    "topk",
    {"logits": SoftmaxInputs, "out": TopkOutput},
    reduces=True,
    writes_elements=False,
    exponentiates=True,
    selects=True,
    exact_sum_exp_m1=True,
    checked_operands=("logits.temperature",),
)
SAMPLE = Kernel(
    "sample",
    {"logits": SoftmaxInputs, "filters": Filters, "random": RandomSource, "out": SampleOutput},
    reduces=True,
    writes_elements=False,
    exponentiates=True,
    selects=True,
    applies_filters=True,
    exact_sum_exp_m1=True,
    checked_operands=("logits.x",),
)
FILTERED_SOFTMAX = Kernel(
    "filtered_softmax",
    {"logits": SoftmaxInputs, "filters": Filters, "out": SoftmaxOutput},
    reduces=True,
    writes_elements=True,
    exponentiates=True,
    selects=True,
    applies_filters=True,
    exact_sum_exp_m1=True,
    checked_operands=("logits.temperature", "filters.top_k", "filters.top_p", "filters.min_p"),
)
# Only NumPy's arrays reach this one, so it has no GPU form.
WEIGHTED_SUM = Kernel(
    "weighted_sum",
    {"terms": WeightedTerms, "out": WeightedSum},
    reduces=True,
    writes_elements=False,
    exponentiates=True,
)
# Only the CPU's launcher uses this one.
COPY = Kernel(
    "copy", {"source": Bits, "out": Bits}, reduces=False, writes_elements=True, exponentiates=False
)

FIELD_NAMES = frozenset(
    field
    for kernel in globals().copy().values()
    if isinstance(kernel, Kernel)
    for record in kernel.records.values()
    for field in record.__annotations__
)


class Launch(Protocol):
    """The interface of each backend's `launch.Launch`: a kernel that is prepared for one layout."""

    kernel: Kernel
    checks_targets: bool  # a forward kernel reports a target that is out of range by itself
    checks_settings: bool  # ... and a bad temperature, or a row that cannot be sampled
    scratch: Sequence[tuple[int, torch.dtype]]  # the size and dtype of each workspace

    def __init__(
        self, kernel: Kernel, dim: int, records: Sequence[Any], flags: CompileFlags
    ) -> None:
        """Reads only metadata: the last record's tensors may be on the meta device."""

    def run(self, tensors: Sequence[Tensor], scalars: Scalars) -> None:
        """`tensors` has the operands that are not None, in order, and then the workspaces.

        Each has the layout that the launch was prepared for, and is on the current device.
        """


@functools.cache
def get_roles(record: type) -> dict[str, Role]:
    """Returns the role of each field of `record`."""
    roles = {}
    for field, hint in typing.get_type_hints(record, include_extras=True).items():
        tensor = hint if typing.get_origin(hint) is Annotated else typing.get_args(hint)[0]
        roles[field] = tensor.__metadata__[0]
    return roles


def require_tensor(operand: Tensor | None) -> Tensor:
    """Narrows the type of an optional operand that must be present."""
    assert operand is not None
    return operand
