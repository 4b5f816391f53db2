"""Explicit SIMD values for Numba.

A `Vector` is a block of lanes, rows by classes, that broadcasts like an array. Python code that
computes with them emits LLVM instructions, and `@inline` lets a Numba function call such code.
LLVM splits each vector into the target's registers, so no code here depends on an instruction set.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin, models, register_model

BOOL, I16, I32, I64 = ir.IntType(1), ir.IntType(16), ir.IntType(32), ir.IntType(64)
F32, F64 = ir.FloatType(), ir.DoubleType()
Shape = tuple[int, int]
Combine = Callable[["Vector", "Vector"], "Vector"]


def make_vector_type(element_type: ir.Type, lane_count: int) -> ir.Type:
    """A single lane is a scalar type, which LLVM's loop optimizations can analyze."""
    return element_type if lane_count == 1 else ir.VectorType(element_type, lane_count)


def _make_operator(
    float_opcode: str, integer_opcode: str, *, swap: bool = False
) -> Callable[..., Vector]:
    def apply_operator(self: Vector, other: Operand) -> Vector:
        a, b = promote_operands(other, self) if swap else promote_operands(self, other)
        emit = getattr(a.builder, float_opcode if a.is_float else integer_opcode)
        return a.with_value(emit(a.value, b.value))

    return apply_operator


def _make_comparison(symbol: str) -> Callable[..., Any]:
    def compare_lanes(self: Vector, other: Operand) -> Vector:
        a, b = promote_operands(self, other)
        compare_floats = a.builder.fcmp_unordered if symbol == "!=" else a.builder.fcmp_ordered
        emit = compare_floats if a.is_float else a.builder.icmp_signed
        return a.with_value(emit(symbol, a.value, b.value))

    return compare_lanes


class Vector:
    """`shape[0] * shape[1]` lanes, row-major. Type promotion ignores an `is_weak` operand."""

    def __init__(
        self, builder: ir.IRBuilder, value: ir.Value, shape: Shape = (1, 1), is_weak: bool = False
    ) -> None:
        self.builder, self.value, self.shape, self.is_weak = builder, value, shape, is_weak
        self.lane_count = shape[0] * shape[1]
        self.element_type = value.type if self.lane_count == 1 else value.type.element
        self.is_float = not isinstance(self.element_type, ir.IntType)

    __add__ = __radd__ = _make_operator("fadd", "add")
    __mul__ = __rmul__ = _make_operator("fmul", "mul")
    __sub__ = _make_operator("fsub", "sub")
    __rsub__ = _make_operator("fsub", "sub", swap=True)
    __truediv__ = _make_operator("fdiv", "")
    __rtruediv__ = _make_operator("fdiv", "", swap=True)
    __floordiv__, __mod__ = _make_operator("", "udiv"), _make_operator("", "urem")
    __lshift__, __rshift__ = _make_operator("", "shl"), _make_operator("", "lshr")
    __and__, __or__ = _make_operator("", "and_"), _make_operator("", "or_")
    __xor__ = _make_operator("", "xor")
    __lt__, __le__, __gt__, __ge__ = map(_make_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = _make_comparison("=="), _make_comparison("!=")

    def __neg__(self) -> Vector:
        return self.with_value(self.builder.fneg(self.value))

    def __invert__(self) -> Vector:
        return self.with_value(self.builder.not_(self.value))

    def abs(self) -> Vector:
        return self.call_intrinsic("llvm.fabs")

    def with_value(self, value: ir.Value) -> Vector:
        return Vector(self.builder, value, self.shape)

    def to(self, element_type: ir.Type, *, signed: bool = True) -> Vector:
        if element_type == self.element_type:
            return self.with_value(self.value)
        signed = signed and self.element_type != BOOL
        if self.is_float:
            is_wider = element_type == F64 or self.element_type == ir.HalfType()
            cast = "fpext" if is_wider else "fptrunc"
        elif not isinstance(element_type, ir.IntType):
            cast = "sitofp" if signed else "uitofp"
        elif element_type.width < self.element_type.width:
            cast = "trunc"
        else:
            cast = "sext" if signed else "zext"
        result_type = make_vector_type(element_type, self.lane_count)
        return self.with_value(getattr(self.builder, cast)(self.value, result_type))

    def bitcast(self, element_type: ir.Type) -> Vector:
        result_type = make_vector_type(element_type, self.lane_count)
        return self.with_value(self.builder.bitcast(self.value, result_type))

    def select_lanes(self, lanes: Iterable[int], shape: Shape = (1, 1)) -> Vector:
        """Returns a vector of `shape` that consists of the given `lanes`."""
        builder, value, indices = self.builder, self.value, [I32(lane) for lane in lanes]
        if self.lane_count == 1:
            value = builder.insert_element(ir.VectorType(self.element_type, 1)(None), value, I32(0))
        if len(indices) == 1:
            return Vector(builder, builder.extract_element(value, indices[0]))
        order = ir.VectorType(I32, len(indices))(indices)
        return Vector(builder, builder.shuffle_vector(value, value, order), shape)

    def broadcast_to(self, shape: Shape) -> Vector:
        if shape == self.shape:
            return self
        height, width = self.shape
        cells = ((r, c) for r in range(shape[0]) for c in range(shape[1]))
        return self.select_lanes((r % height * width + c % width for r, c in cells), shape)

    def call_intrinsic(self, name: str, *others: Operand) -> Vector:
        """Applies one of LLVM's lane-wise intrinsics."""
        arguments = promote_operands(self, *others)
        first = arguments[0]
        prefix = f"v{first.lane_count}" if first.lane_count > 1 else ""
        name = f"{name}.{prefix}{first.element_type.intrinsic_name}"
        function_type = ir.FunctionType(first.value.type, [first.value.type] * len(arguments))
        function = cgutils.get_or_insert_function(self.builder.module, function_type, name)
        return first.with_value(self.builder.call(function, [a.value for a in arguments]))

    def fold_classes(self, combine: Combine) -> Vector:
        """Reduces each row to one lane, in a fixed order."""
        height, width = self.shape
        if width == 1:
            return self

        def select_columns(columns: range) -> Vector:
            lanes = (r * width + c for r in range(height) for c in columns)
            return self.select_lanes(lanes, (height, len(columns)))

        if width % 2:
            return functools.reduce(
                combine, (select_columns(range(c, c + 1)) for c in range(width))
            )
        if height == 1:  # halves are whole registers, and need no shuffle
            return self.fold_to_width(width // 2, combine).fold_classes(combine)
        # Even and odd lanes pack two registers into one.
        even, odd = (select_columns(range(start, width, 2)) for start in (0, 1))
        return combine(even, odd).fold_classes(combine)

    def transpose(self) -> Vector:
        """Interleaves two registers at a time, which is faster than one shuffle of all lanes."""
        height, width = self.shape
        if width == 1 or height & (height - 1) or width & (width - 1):
            lanes = (r * width + c for c in range(width) for r in range(height))
            return self.select_lanes(lanes, (width, height))
        pieces = [
            self.select_lanes(range(r * width, (r + 1) * width), (1, width)) for r in range(height)
        ]
        pairs = [lane // 2 + lane % 2 * width for lane in range(2 * width)]
        orders = [ir.VectorType(I32, width)(half) for half in (pairs[:width], pairs[width:])]
        for _ in range(height.bit_length() - 1):
            pieces = [
                a.with_value(self.builder.shuffle_vector(a.value, b.value, order))
                for a, b in zip(pieces[: height // 2], pieces[height // 2 :], strict=True)
                for order in orders
            ]
        return concatenate(pieces, (width, height))

    def fold_to_width(self, width: int, combine: Combine) -> Vector:
        """Combines the halves of one row until it has `width` lanes."""
        if self.lane_count <= width or self.lane_count % 2:
            return self
        half = self.lane_count // 2
        low, high = (self.select_lanes(range(i, i + half), (1, half)) for i in (0, half))
        return combine(low, high).fold_to_width(width, combine)

    def fold_rows(self, combine: Combine) -> Vector:
        """Reduces one value per row to a scalar."""
        return Vector(self.builder, self.value, (1, self.lane_count)).fold_classes(combine)


Operand = Vector | float


def promote_operands(*operands: Operand) -> list[Vector]:
    """Broadcasts vectors and numbers to one shape, and casts them to the widest element type."""
    vectors = [v for v in operands if isinstance(v, Vector)]
    strong = [v for v in vectors if not v.is_weak] or vectors
    element_type = max((v.element_type for v in strong), key=[BOOL, I16, I32, I64, F32, F64].index)
    shape = (max(v.shape[0] for v in vectors), max(v.shape[1] for v in vectors))
    builder = vectors[0].builder
    converted = (
        v.to(element_type) if isinstance(v, Vector) else Vector(builder, element_type(v))
        for v in operands
    )
    return [v.broadcast_to(shape) for v in converted]


def make_opaque_constant(value: float, like: Vector) -> Vector:
    """Returns a constant that stays in a register. LLVM reloads a visible one at every step."""
    builder, value_type = like.builder, like.element_type
    constants = vars(builder.function).setdefault("opaque_constants", {})
    if (key := (value, value_type, like.shape)) not in constants:
        integer_type = I64 if value_type == F64 else I32
        with builder.goto_entry_block():  # empty inline assembly hides the value
            bits = builder.bitcast(value_type(value), integer_type)
            identity_type = ir.FunctionType(integer_type, [integer_type])
            opaque = builder.asm(identity_type, "", "=r,0", [bits], False)
            constants[key] = Vector(builder, opaque).bitcast(value_type).broadcast_to(like.shape)
    return constants[key]


def concatenate(pieces: Sequence[Vector], shape: Shape) -> Vector:
    """Returns the lanes of `pieces`, which have equal sizes, as one vector of `shape`."""
    builder = pieces[0].builder
    if len(pieces) == 1:
        return Vector(builder, pieces[0].value, shape)
    if pieces[0].lane_count == 1:
        value = ir.VectorType(pieces[0].element_type, len(pieces))(None)
        for lane, piece in enumerate(pieces):
            value = builder.insert_element(value, piece.value, I32(lane))
        return Vector(builder, value, shape)
    values = [piece.value for piece in pieces]
    while len(values) > 1:
        lane_count = 2 * values[0].type.count
        order = ir.VectorType(I32, lane_count)(list(range(lane_count)))
        values += values[: len(values) % 2]
        pairs = zip(values[::2], values[1::2], strict=True)
        values = [builder.shuffle_vector(a, b, order) for a, b in pairs]
    return Vector(builder, values[0], (1, lane_count)).select_lanes(range(math.prod(shape)), shape)


class VectorType(types.Type):
    def __init__(self, element_type: ir.Type, shape: Shape) -> None:
        self.shape, self.llvm = shape, make_vector_type(element_type, shape[0] * shape[1])
        super().__init__(f"Vector({element_type}, {shape})")

    def wrap_value(self, builder: ir.IRBuilder, value: ir.Value) -> Vector:
        return Vector(builder, value, self.shape)


@register_model(VectorType)
class ValueModel(models.PrimitiveModel):
    def __init__(self, manager: Any, value_type: Any) -> None:
        super().__init__(manager, value_type, value_type.llvm)


def _wrap_value(builder: ir.IRBuilder, value_type: Any, value: ir.Value) -> Any:
    if isinstance(value_type, types.StringLiteral):
        return value_type.literal_value
    if isinstance(value_type, types.Number):
        return Vector(builder, value, is_weak=True)
    return value_type.wrap_value(builder, value)


@functools.cache
def _infer_result_type(
    emit: Callable[..., Any], argument_types: tuple[types.Type, ...]
) -> types.Type:
    """Returns the Numba type of `emit`'s result, by emitting it into a temporary function."""
    scratch = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "scratch")
    builder = ir.IRBuilder(scratch.append_basic_block())
    llvm_types = (
        getattr(t, "llvm", F64 if isinstance(t, types.Float) else I64) for t in argument_types
    )
    result = emit(
        *(
            _wrap_value(builder, t, llvm(None))
            for t, llvm in zip(argument_types, llvm_types, strict=True)
        )
    )
    if isinstance(result, Vector):
        return VectorType(result.element_type, result.shape)
    if isinstance(result, ir.Value):  # for Numba's own `if`, `while` and `range`
        return types.boolean if result.type == BOOL else types.int64
    return types.none if result is None else result.numba_type


def inline[Result](
    emit: Callable[..., Result], *patterns: tuple[Any, ...]
) -> Callable[..., Result]:
    """Makes a call of `emit` in a Numba function emit its instructions in place.

    Numbers reach `emit` as weak vectors, and string constants as they are.
    """

    class Template(AbstractTemplate):
        key, prefer_literal = emit, True

        def generic(self, argument_types: tuple[types.Type, ...], keywords: Any) -> Any:
            if not any(hasattr(t, "wrap_value") for t in argument_types):
                return None
            return signature(_infer_result_type(emit, argument_types), *argument_types)

    def lower_call(context: Any, builder: ir.IRBuilder, call: Any, values: Any) -> ir.Value:
        result = emit(*(_wrap_value(builder, t, v) for t, v in zip(call.args, values, strict=True)))
        return context.get_dummy_value() if result is None else getattr(result, "value", result)

    infer_global(emit, types.Function(Template))
    for pattern in patterns or [(types.VarArg(types.Any),)]:
        lower_builtin(emit, *pattern)(lower_call)
    return emit


# For a function with loops or branches, which Numba must compile itself.
force_inline = numba.njit(inline="always")

for _name in "neg", "invert":
    inline(getattr(operator, _name), (VectorType,))
for _name in (
    *("add", "iadd", "sub", "isub", "mul", "imul", "truediv", "and_", "or_"),
    *("eq", "ne", "lt", "le", "gt", "ge"),
):
    inline(getattr(operator, _name), (VectorType, types.Any), (types.Number, VectorType))


@inline
def where(condition: Vector, if_true: Operand, if_false: Operand) -> Vector:
    a, b = promote_operands(if_true, if_false)
    shape = (max(condition.shape[0], a.shape[0]), max(condition.shape[1], a.shape[1]))
    values = (v.broadcast_to(shape).value for v in (condition, a, b))
    return Vector(a.builder, a.builder.select(*values), shape)


@inline
def maximum(a: Vector, b: Operand) -> Vector:
    """Returns `a` if either operand is NaN, which takes one instruction on x86."""
    return where(a < b, b, a)


@inline
def minimum(a: Vector, b: Operand) -> Vector:
    return where(a > b, b, a)


@inline
def fma(a: Vector, b: Operand, c: Operand) -> Vector:
    return a.call_intrinsic("llvm.fmuladd", b, c)


@inline
def is_finite(x: Vector) -> Vector:
    return x - x == 0


@inline
def is_any_true(condition: Vector) -> ir.Value:
    bits = ir.IntType(condition.lane_count)
    builder = condition.builder
    return builder.icmp_unsigned("!=", builder.bitcast(condition.value, bits), bits(0))


def select_unlikely(
    value: Vector, condition: Vector, make_replacement: Callable[[], Vector]
) -> Vector:
    """`where` for a scalar `condition`, as a branch: the replacement is computed only if needed."""
    builder, entry_block = value.builder, value.builder.block
    with builder.if_then(condition.value, likely=False):
        other, branch_block = make_replacement(), builder.block
    merged = builder.phi(value.value.type)
    merged.add_incoming(value.value, entry_block)
    merged.add_incoming(other.value, branch_block)
    return value.with_value(merged)
