"""The SIMD features of the CPU that Numba compiles for."""

import platform

from numba.core.registry import cpu_target

_features = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
_is_arm = platform.machine().lower() in ("aarch64", "arm64")
REGISTER_BYTES = 64 if "+avx512f" in _features else 32 if "+avx2" in _features else 16
HAS_BFLOAT16_CONVERSION = "+avx512bf16" in _features  # without it, LLVM calls a library per lane
HAS_FLOAT16_CONVERSION = "+f16c" in _features or _is_arm
