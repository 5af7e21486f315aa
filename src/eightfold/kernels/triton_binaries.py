"""Keeps a Triton kernel to one binary, whatever the size of its tensors."""

from collections import defaultdict
from typing import Any

import triton


def for_any_tensor_size(kernel: Any) -> Any:
    """Goes above `@triton.jit` on every kernel that is launched.

    Triton's AMD backend compiles one binary for a tensor whose storage is under 2 GiB, and another for a
    larger one. A trial's tensors are small, while a KV cache or a layer's experts may not be. With this, the
    kernel always gets the binary for large tensors, so the binary that serves is the one that was tried.

    `do_not_specialize` would also drop a pointer's alignment, and `AMDGCN_USE_BUFFER_OPS=0` would change
    every kernel in the process. This changes only the kernel's own backend object, and only on AMD.
    """
    if not isinstance(kernel, triton.JITFunction):  # the interpreter compiles nothing
        return kernel

    def create_binder() -> Any:
        from triton.backends.compiler import BaseBackend

        device_cache = kernel.create_binder()
        for part in device_cache:
            if isinstance(part, BaseBackend) and part.target.backend == "hip":
                # The base class specializes a tensor on its alignment alone.
                part.get_tensor_specialization = BaseBackend.get_tensor_specialization
        return device_cache

    kernel.device_caches = defaultdict(create_binder)
    return kernel
