"""Functions that the CPU kernels share. All are inlined into the kernels."""
