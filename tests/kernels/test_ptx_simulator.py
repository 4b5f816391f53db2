"""The PTX simulator computes correct results, and detects injected faults."""

import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close
from triton.language.extra import libdevice

from support import ptx_simulator
from support.ptx_simulator import Fault, Unsupported

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


@pytest.fixture(autouse=True)
def use_exact_arithmetic(simulator, monkeypatch):
    for mode in "fma_contraction", "approximation_error":
        monkeypatch.setattr(simulator, mode, False)


@triton.jit
def compute_softmax(x, y, width, BLOCK: tl.constexpr, COMPUTE_DTYPE: tl.constexpr):
    offsets, in_bounds = tl.program_id(0) * width + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < width
    row = tl.load(x + offsets, in_bounds, other=-float("inf")).to(COMPUTE_DTYPE)
    e = tl.exp(row - tl.max(row))
    tl.store(y + offsets, e / tl.sum(e), in_bounds)


@triton.jit
def apply_body(x, y, BODY: tl.constexpr, N: tl.constexpr):
    BODY(x, y, tl.arange(0, N))


def run_body(body, x, y=None, size=512, **options):
    y = torch.zeros_like(x) if y is None else y
    apply_body[(1,)](x, y, body, size, **options)
    return y


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [781, 1024])
def test_textbook_softmax(simulator, width, dtype):
    x = (torch.randn(7, width) * 4).to(dtype)
    y, compute_dtype = torch.empty_like(x), tl.float64 if dtype == torch.float64 else tl.float32
    compute_softmax[(7,)](x, y, width, 1024, compute_dtype)
    assert_close(y, x.double().softmax(1).to(dtype))
    assert simulator.last.loads.bytes == simulator.last.stores.bytes == x.nbytes
    assert (simulator.last.loads.sectors * 32 == x.nbytes) == (width == 1024)


def test_sort_scan_and_transpose():
    @triton.jit
    def compute_outputs(x, y, i):
        square = tl.cumsum(tl.sort(tl.load(x + i)), 0).reshape(32, 32)
        tl.store(y + i, tl.trans(square).reshape(1024))

    for dtype in torch.int32, torch.int16:
        x = torch.randint(-20, 20, (1024,), dtype=dtype)
        assert_close(
            run_body(compute_outputs, x, size=1024),
            x.sort()[0].cumsum(0).view(32, 32).T.flatten().to(dtype),
        )


def test_philox_matches_the_published_test_vector():
    @triton.jit
    def compute_outputs(x, y, i):
        tl.store(y + i, tl.randint(0, i))

    assert run_body(compute_outputs, torch.zeros(512, dtype=torch.int32))[0] == 0x6627E8D5


def test_atomics():
    @triton.jit
    def compute_outputs(x, y, i):
        tl.atomic_add(y + i % 2, tl.load(x + i))
        tl.atomic_max(y + 2 + i * 0, tl.load(x + i))

    x = torch.randn(512)
    assert_close(
        run_body(compute_outputs, x)[:3], torch.stack([x[::2].sum(), x[1::2].sum(), x.max()])
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_libdevice(dtype):
    @triton.jit
    def compute_outputs(x, y, i):
        value = tl.load(x + i)
        tl.store(y + i, libdevice.exp(value))
        tl.store(y + 512 + i, libdevice.log1p(value))
        tl.store(y + 1024 + i, libdevice.erf(value))

    x = torch.randn(512, dtype=dtype) * 10
    x[:5] = torch.tensor([torch.inf, -torch.inf, torch.nan, 0, -1])
    actual, expected = (
        run_body(compute_outputs, x, x.new_empty(3, 512)),
        torch.stack([x.exp(), x.log1p(), x.erf()]),
    )
    assert_close(actual, expected, rtol=4 * torch.finfo(dtype).eps, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_rounding_to_16_bits(dtype):
    x = torch.randint(-(2**31), 2**31, (4096,)).int()
    x[:2048] &= -4096  # ties
    actual = run_body(copy_elements, x.view(torch.float32), torch.empty(4096, dtype=dtype), 4096)
    assert_close(actual, x.view(torch.float32).to(dtype), rtol=0, atol=0, equal_nan=True)


@triton.jit
def run_inline_asm(x, y, TEXT: tl.constexpr):
    i = tl.arange(0, 128)
    operands = [tl.load(x + i * 0), tl.load(x + 1 + i * 0)]
    tl.store(y + i, tl.inline_asm_elementwise(TEXT, "=r,r,r", operands, tl.int32, False, 1))


def run_instructions(text, a=0, b=0):
    y = torch.zeros(128, dtype=torch.int32)
    run_inline_asm[(1,)](torch.tensor([a, b]).int(), y, text)
    return y[0].item() % 2**32


ONE, NAN, SIGN, ONES = 0x3F800000, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF
COMPARE = "{{ .reg .pred p; setp.{}.f32 p, $1, $2; selp.b32 $0, 1, 0, p; }}"
SQUARE_MINUS = "{ .reg .b32 t<1>; mul.f32 t0, $1, $1; sub.f32 $0, t0, $2; }"


@pytest.mark.parametrize(
    ("text", "a", "b", "expected"),
    [
        ("max.f32 $0, $1, $2;", NAN, ONE, ONE),
        ("max.NaN.f32 $0, $1, $2;", ONE, NAN, NAN),
        ("min.f32 $0, $1, $2;", 0, SIGN, SIGN),
        ("max.bf16x2 $0, $1, $2;", 0x3F807FFF, 0x4000BF80, 0x4000BF80),
        (COMPARE.format("ne"), NAN, ONE, 0),
        (COMPARE.format("ltu"), NAN, ONE, 1),
        ("ex2.approx.ftz.f32 $0, $1;", 0xC2FE0000, 0, 0),  # 2^-127
        ("add.rz.f32 $0, $1, $2;", ONE, 0xB0000000, ONE - 1),
        ("cvt.rzi.s32.f32 $0, $1;", 0x7F800000, 0, 0x7FFFFFFF),
        ("cvt.rni.s32.f32 $0, $1;", 0x40200000, 0, 2),  # 2.5
        ("shl.b32 $0, $1, $2;", 1, 32, 0),
        ("shr.s32 $0, $1, $2;", SIGN, 40, ONES),
        ("bfe.s32 $0, $1, 4, 4;", 0x180, 0, ONES - 7),
        ("prmt.b32 $0, $1, $2, 0x8740;", 0x11223380, 0x55667788, 0xFF558880),
        ("mul.hi.s32 $0, $1, $2;", SIGN, 2, ONES),
    ],
)
def test_instruction_edge_case(text, a, b, expected):
    assert run_instructions(text, a, b) == expected


def test_contraction(simulator):
    assert run_instructions(SQUARE_MINUS, ONE + 1, ONE + 2) == 0
    simulator.fma_contraction = True
    assert run_instructions(SQUARE_MINUS, ONE + 1, ONE + 2) == 0x28800000  # 2^-46


def test_unknown_instruction():
    with pytest.raises(Unsupported, match="sad"):
        run_instructions("sad.u32 $0, $1, $2, 1;")


@triton.jit
def copy_elements(x, y, i):
    tl.store(y + i, tl.load(x + i))


@triton.jit
def store_out_of_bounds(x, y, i):
    tl.store(y + i + 1, tl.load(x + i))


@triton.jit
def load_with_false_hint(x, y, i):
    tl.store(y + i, tl.load(x + tl.multiple_of(tl.load(x).to(tl.int32), 16) + i))


@triton.jit
def load_with_offset_overflow(x, y, i):
    half = tl.load(x).to(tl.int32) << 30
    tl.store(y + i, tl.load(x + ((half + half + i).to(tl.int64) - 2**31)))


@triton.jit
def reverse_in_place(x, y, i):
    value = tl.load(x + i)
    if y is not None:
        tl.debug_barrier()
    tl.store(x + 127 - i, value)


@triton.jit
def fail_assertion(x, y, i):
    tl.device_assert(tl.load(x + i) + i < 400, "too big")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (store_out_of_bounds, "out of bounds"),
        (load_with_false_hint, "misaligned access of 16 bytes"),
        (load_with_offset_overflow, "out of bounds"),
        (fail_assertion, "device-side assert: too big"),
    ],
)
def test_injected_fault_is_detected(body, message):
    with pytest.raises(Fault, match=message):
        run_body(body, torch.ones(1024), torch.ones(512), debug=body is fail_assertion)


def test_missing_barrier():
    x = torch.arange(128.0)
    apply_body[(1,)](x, x, reverse_in_place, 128)
    assert_close(x, torch.arange(128.0).flip(0))
    with pytest.raises(Fault, match="race in global memory"):
        apply_body[(1,)](x, None, reverse_in_place, 128)


def test_race_between_programs():
    x = torch.arange(512.0)
    with pytest.raises(Fault, match="another program"):
        apply_body[(2,)](x, x, copy_elements, 512)


def test_undefined_register():
    with pytest.raises(Fault, match="undefined value"):
        run_instructions("{ .reg .b32 t; add.s32 $0, t, $1; }")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("bar.sync", "// ", "race in shared memory|undefined value"),
        ("st.shared", "mov.b32 _, 0; // ", "undefined value"),
        ("global_smem;", "4096;", "out of bounds"),
    ],
)
def test_corrupted_ptx_is_detected(monkeypatch, old, new, message):
    decode = ptx_simulator.Program
    monkeypatch.setattr(ptx_simulator, "Program", lambda ptx, *m: decode(ptx.replace(old, new), *m))
    x = torch.randn(1, 1024)
    with pytest.raises(Fault, match=message):
        triton.jit(compute_softmax.fn)[(1,)](x, x.clone(), 1024, 1024, tl.float32)
