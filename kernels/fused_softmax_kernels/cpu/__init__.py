"""Numba kernels. The entry point is `launch.Launch`."""
