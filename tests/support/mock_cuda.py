"""Runs Triton's real launcher on a driver that runs no kernel. The tensors are on the CPU.

It needs a C compiler, as Triton does. Outputs stay uninitialized.
"""

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path

import torch  # noqa: F401 (first, so that it does not load the mock as its driver)

_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_uint), ctypes.POINTER(ctypes.c_void_p))


class MockDriver:
    """Makes itself this process's libcuda, and Triton's driver."""

    def __init__(self):
        self._directory = tempfile.TemporaryDirectory()
        os.environ["TRITON_LIBCUDA_PATH"] = self._directory.name
        source, library = Path(__file__).with_suffix(".c"), f"{self._directory.name}/libcuda.so.1"
        flags = "-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"
        subprocess.check_call(["cc", *flags, source, "-o", library])
        self._library = ctypes.CDLL(library, ctypes.RTLD_GLOBAL)

        import triton
        from triton.backends.nvidia.driver import CudaDriver

        triton.knobs.runtime.interpret = False
        from fused_softmax_kernels.gpu import launch

        self.stream = 0
        driver = CudaDriver()
        driver.get_current_device = lambda: 0
        driver.get_current_stream = lambda device: self.stream
        driver.get_device_capability = lambda device: (9, 0)
        triton.runtime.driver.set_active(driver)
        launch.DEVICE_TYPES.add("cpu")

    @property
    def launches(self):
        return ctypes.c_long.in_dll(self._library, "mock_launches").value

    def set_launch_callback(self, function):
        """Calls `function(config, parameters)` with the driver's arguments at each launch."""
        self._callback = _CALLBACK(function)
        hook = ctypes.c_void_p.in_dll(self._library, "mock_on_launch")
        hook.value = ctypes.cast(self._callback, ctypes.c_void_p).value
