"""CUDA C++ kernels, compiled at run time by NVRTC: no nvcc and no build step."""

import ctypes
import hashlib
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, TypeAlias

import torch
from cuda.bindings import driver, nvrtc
from torch import Tensor

from eightfold.dispatch import Device
from eightfold.dispatch.hardware.streams import current_stream
from eightfold.dispatch.store import Store
from eightfold.dispatch.trial.ahead_of_time import Binary, compiled

Defines = tuple[tuple[str, int | str], ...]
Sizes = tuple[int, ...]
TensorMap: TypeAlias = driver.CUtensorMap | None  # None while only compiling
KernelArgument: TypeAlias = Tensor | int | float | TensorMap

_C_TYPES = {int: ctypes.c_longlong, float: ctypes.c_float}
_PORTABLE_CLUSTER = 8  # the cluster size, in thread blocks, that every GPU with clusters supports
_LARGEST_CLUSTER = 16  # on an H100, if the kernel opts in
_CURRENT_NVRTC = (13, 0)


class CudaKernel:
    """The `extern "C"` function that is named after its source file, compiled with `defines` as macros.

    With `overlaps` it uses programmatic dependent launch: it starts while the previous kernel is still
    running, and must wait for that kernel itself.
    """

    def __init__(
        self,
        source: Path,
        device: Device,
        shared_memory: int,
        *,
        overlaps: bool = False,
        **defines: int | str,
    ) -> None:
        arch = device.host_arch or device.arch.replace("sm_90", "sm_90a")
        self._recipe = (source, arch, tuple(defines.items()))
        self._index = device.index
        self._shared_memory = shared_memory
        self._overlaps = overlaps

    @cached_property
    def _function(self) -> driver.CUfunction:
        return _load(*self._recipe, self._shared_memory, self._index)

    def launch(
        self,
        blocks: int,
        threads: int,
        *arguments: KernelArgument,
        cluster: int = 1,
        unused_shared_memory: int = 0,
    ) -> None:
        """Passes tensors and None as pointers, integers as `long long`, and floats and tensor maps by value.

        The launch requests `unused_shared_memory` fewer bytes than the kernel was created with.
        """
        binaries = compiled.get()
        if binaries is not None:
            binaries.append(Binary(self._shared_memory, _compile(*self._recipe)[1]))
            return
        _ensure_context()
        values = tuple(map(_as_c_value, arguments))
        types = tuple(map(_C_TYPES.get, map(type, values)))
        stream = current_stream(torch.cuda.current_device())
        shared_memory = self._shared_memory - unused_shared_memory
        config = _launch_config(blocks, threads, cluster, shared_memory, self._overlaps, stream)
        function = self._function
        if cluster > _PORTABLE_CLUSTER:
            _allow_large_clusters(int(function), self._index)
        checked(driver.cuLaunchKernelEx(config, function, (values, types), 0))

    def load(self) -> None:
        """Puts the binary on the GPU now. Otherwise its first launch does, and may have to compile it."""
        if compiled.get() is None:
            _ensure_context()
            kernel = int(self._function)
            checked(driver.cuKernelGetFunction(driver.CUkernel(kernel)))

    def largest_cluster(self, threads: int) -> int:
        """The maximum number of this kernel's thread blocks that the driver can place in one cluster.

        A cluster must fit in one GPC (a group of SMs), and GPCs are smaller on an H20 or a MIG slice.
        """
        if compiled.get() is not None:
            return _LARGEST_CLUSTER
        _ensure_context()
        kernel = int(self._function)
        _allow_large_clusters(kernel, self._index)
        function = checked(driver.cuKernelGetFunction(driver.CUkernel(kernel)))
        config = _launch_config(_LARGEST_CLUSTER, threads, 1, self._shared_memory, overlaps=False, stream=0)
        return int(checked(driver.cuOccupancyMaxPotentialClusterSize(function, config)))


def tensor_map(tensor: Tensor, box: Sizes, fetch_bytes: int = 256) -> TensorMap:
    """A TMA descriptor that copies one `box` (of up to five axes) at a time, swizzled over its last axis.

    L2 fetches `fetch_bytes` from memory at a time: 64, 128 or 256.
    """
    if compiled.get() is not None:
        return None
    return _tensor_map(tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.itemsize, box, fetch_bytes)


def _as_c_value(argument: KernelArgument) -> object:
    if argument is None:
        return 0
    # Numbers come first, because `isinstance` is slow to say that something is not a tensor.
    if type(argument) in _C_TYPES or not isinstance(argument, Tensor):
        return argument
    return argument.data_ptr()


def _ensure_context() -> None:
    """Makes a CUDA context current in this thread. The runtime API does that itself; the driver API not."""
    if not int(checked(driver.cuCtxGetCurrent())):
        torch.cuda.current_stream().query()


@lru_cache(maxsize=4096)
def _tensor_map(
    address: int, shape: Sizes, strides: Sizes, size: int, box: Sizes, fetch_bytes: int
) -> TensorMap:
    _ensure_context()
    swizzle = "NONE" if box[-1] * size == 16 else f"{box[-1] * size}B"
    return checked(
        driver.cuTensorMapEncodeTiled(
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * size}"),
            len(box),
            address,
            [driver.cuuint64_t(length) for length in reversed(shape)],
            [driver.cuuint64_t(stride * size) for stride in reversed(strides[:-1])],
            [driver.cuuint32_t(length) for length in reversed(box)],
            [driver.cuuint32_t(1) for _ in box],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            getattr(driver.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{fetch_bytes}B"),
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )


@lru_cache(maxsize=1024)
def _launch_config(
    blocks: int, threads: int, cluster: int, shared_memory: int, overlaps: bool, stream: int
) -> driver.CUlaunchConfig:
    config = driver.CUlaunchConfig()
    config.gridDimX = blocks
    config.gridDimY = 1
    config.gridDimZ = 1
    config.blockDimX = threads
    config.blockDimY = 1
    config.blockDimZ = 1
    config.sharedMemBytes = shared_memory
    config.hStream = driver.CUstream(stream)
    attributes = []
    if overlaps:
        attribute = driver.CUlaunchAttribute()
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        attributes.append(attribute)
    if cluster > 1:
        attribute = driver.CUlaunchAttribute()
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = attribute.value.clusterDim
        size.x = cluster
        size.y = 1
        size.z = 1
        attributes.append(attribute)
    if attributes:
        config.attrs = attributes
        config.numAttrs = len(attributes)
    return config


@cache
def _compile(source: Path, arch: str, defines: Defines) -> tuple[bytes, str]:
    """The cubin and its PTX. They are cached on disk, so the engine runs the same binary as the trial."""
    text = "".join(f"#define {name} {value}\n" for name, value in defines) + f"#line 1\n{source.read_text()}"
    folders = Path(__file__).parent, source.parent
    headers = {path.name: path.read_bytes() for folder in folders for path in sorted(folder.glob("*.cuh"))}
    key = hashlib.sha256(repr((text, headers, arch, _nvrtc_version())).encode()).hexdigest()
    store = Store("binaries")
    stored = store.read(key)
    if stored is None:
        stored = _run_compiler(source.name, text, headers, arch)
        store.write(key, stored)
    return bytes.fromhex(stored["cubin"]), stored["ptx"]


def _nvrtc_version() -> tuple[int, int]:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError:
        # `from None`, because the notice that the user sees quotes the innermost error.
        raise RuntimeError(
            "NVRTC was not found. Install PyTorch for CUDA, which brings it, or the package nvidia-cuda-nvrtc"
        ) from None
    return major, minor


def _compile_error(log: str) -> RuntimeError:
    """The notice that the user sees quotes only the first line, so the remedy goes there."""
    major, minor = _nvrtc_version()
    if (major, minor) >= _CURRENT_NVRTC:
        return RuntimeError(log)
    return RuntimeError(f"NVRTC {major}.{minor} may be too old; install PyTorch for CUDA 13. {log}")


def _run_compiler(name: str, text: str, headers: dict[str, bytes], arch: str) -> dict[str, str]:
    contents = list(headers.values())
    names = [header.encode() for header in headers]
    program = checked(nvrtc.nvrtcCreateProgram(text.encode(), name.encode(), len(headers), contents, names))
    options = [f"--gpu-architecture={arch}".encode(), b"-std=c++17"]

    def fetch(what: str) -> bytes:
        buffer = b" " * checked(getattr(nvrtc, f"nvrtcGet{what}Size")(program))
        checked(getattr(nvrtc, f"nvrtcGet{what}")(program, buffer))
        return bytes(buffer)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status:
            raise _compile_error(fetch("ProgramLog").decode())
        return {"cubin": fetch("CUBIN").hex(), "ptx": fetch("PTX").decode()}
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@cache
def _load(source: Path, arch: str, defines: Defines, shared_memory: int, gpu: int) -> driver.CUfunction:
    # A library, unlike a module, needs no context to be current in the thread that loads it.
    library = checked(driver.cuLibraryLoadData(_compile(source, arch, defines)[0], [], [], 0, [], [], 0))
    kernel = checked(driver.cuLibraryGetKernel(library, source.stem.encode()))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(driver.cuKernelSetAttribute(limit, shared_memory, kernel, checked(driver.cuDeviceGet(gpu))))
    return driver.CUfunction(int(kernel))


@cache
def _allow_large_clusters(kernel: int, gpu: int) -> None:
    allowed = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
    checked(driver.cuKernelSetAttribute(allowed, 1, kernel, checked(driver.cuDeviceGet(gpu))))


def checked(result: tuple[Any, ...]) -> Any:
    """The value that a call of the driver or of NVRTC returned beside its status."""
    if result[0]:
        raise RuntimeError(f"CUDA error {result[0].name}")
    return result[1] if len(result) > 1 else None
