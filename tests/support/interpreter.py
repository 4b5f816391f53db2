"""Patches to Triton's interpreter. None changes the kernels that it runs."""

import dataclasses

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter


def patch_interpreter():
    _patch_bfloat16_rounding()
    _patch_language_once_per_launch()
    # These checks are off in our compiled kernels, and here their results would be discarded.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _patch_bfloat16_rounding():
    """Rounds to nearest even, as a GPU does."""
    builder, cast = interpreter.InterpreterBuilder, interpreter.InterpreterBuilder.cast_impl

    def cast_impl(self, source, to):
        if source.dtype.scalar == tl.bfloat16:
            as_float32 = (source.data.astype(np.uint32) << 16).view(np.float32)
            return cast(self, interpreter.TensorHandle(as_float32, tl.float32), to)
        if to.scalar == tl.bfloat16:
            bits = torch.from_numpy(source.data.astype(np.float32)).bfloat16().view(torch.uint16)
            return interpreter.TensorHandle(bits.numpy(), tl.bfloat16)
        return cast(self, source, to)

    builder.cast_impl = cast_impl


def _patch_language_once_per_launch():
    """The interpreter repeats that at every device function call, which is 90% of its time."""
    patch, run, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        modules = function.__globals__.get("tl"), function.__globals__.get("core")
        if modules not in patched:
            patched.add(modules)
            return patch(function)

    def run_grid(self, *arguments, **keywords):
        patched.clear()
        return run(self, *arguments, **keywords)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, run_grid
