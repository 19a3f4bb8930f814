"""GPU work of known size, through the CUDA driver alone. As a program: `cuda_work.py copy|spin TIMES`."""

import ctypes
import sys
from ctypes import byref, c_size_t, c_uint64, c_void_p

from pmuscope.gpu.nvidia.cupti import cuda

COPY_BYTES = 1 << 30  # far more than any cache
SPIN_NS = 20_000_000
PTX = f"""
.version 6.4
.target sm_70
.address_size 64
.visible .entry spin() {{
    .reg .u64 %deadline, %now;
    .reg .pred %early;
    mov.u64 %deadline, %globaltimer;
    add.u64 %deadline, %deadline, {SPIN_NS};
again:
    mov.u64 %now, %globaltimer;
    setp.lt.u64 %early, %now, %deadline;
    @%early bra again;
    ret;
}}
"""


class Work:
    def __init__(self):
        device, context, module = ctypes.c_int(), c_void_p(), c_void_p()
        self._kernel, self._buffers = c_void_p(), (c_uint64(), c_uint64())
        cuda("cuDeviceGet", byref(device), 0)
        cuda("cuDevicePrimaryCtxRetain", byref(context), device)
        cuda("cuCtxSetCurrent", context)
        cuda("cuModuleLoadData", byref(module), PTX.encode())
        cuda("cuModuleGetFunction", byref(self._kernel), module, b"spin")
        for buffer in self._buffers:
            cuda("cuMemAlloc_v2", byref(buffer), c_size_t(COPY_BYTES))

    def copy(self):
        cuda("cuMemcpyDtoD_v2", *self._buffers, c_size_t(COPY_BYTES))
        cuda("cuCtxSynchronize")

    def spin(self):
        """One thread on one SM, for SPIN_NS."""
        cuda("cuLaunchKernel", self._kernel, 1, 1, 1, 1, 1, 1, 0, None, None, None)
        cuda("cuCtxSynchronize")


if __name__ == "__main__":
    action = getattr(Work(), sys.argv[1])
    for _ in range(int(sys.argv[2])):
        action()
