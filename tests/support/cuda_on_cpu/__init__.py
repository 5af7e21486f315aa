"""Runs the 4-bit CUDA GEMM on the CPU, with its headers of instructions swapped for ones in plain C++.

That checks its indexing, decoding and order of waits. It says nothing about the PTX, or about speed.
"""

import ctypes
import subprocess
import tempfile
from pathlib import Path

from torch import Tensor

_HERE = Path(__file__).parent

_LAUNCHER = """
template <class... Parameters>
void call(void (*function)(Parameters...), void** arguments) {{
  std::apply(function, std::tuple<Parameters...>{{*static_cast<Parameters*>(*arguments++)...}});
}}

extern "C" void launch(unsigned blocks, unsigned threads, void** arguments) {{
  run_blocks(blocks, threads, [=] {{ begin_thread(), call({name}, arguments); }});
}}
"""


class CpuKernel:
    """Takes the place of `CudaKernel`."""

    def __init__(self, source, device, shared_memory, *, overlaps=False, **defines):
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            # Later files replace earlier ones of the same name.
            for header_folder in (source.parents[2] / "common", source.parent, _HERE):
                for header in header_folder.glob("*.cuh"):
                    (folder / header.name).write_text(header.read_text())
            parts = (_HERE / "threads.h").read_text(), source.read_text(), _LAUNCHER.format(name=source.stem)
            (folder / "kernel.cpp").write_text("".join(parts))
            defines["SHARED_MEMORY"] = shared_memory
            macros = [f"-D{name}={value}" for name, value in defines.items()]
            options = [
                "-std=c++20",
                "-O1",
                "-fno-strict-aliasing",
                "-fno-gnu-unique",
                "-shared",
                "-fPIC",
                "-w",
            ]
            subprocess.run(
                ["g++", *options, *macros, "kernel.cpp", "-o", "kernel.so"], cwd=folder, check=True
            )
            self._library = ctypes.CDLL(str(folder / "kernel.so"))

    def launch(self, blocks, threads, *arguments, unused_shared_memory=0):
        values = [_as_c_value(argument) for argument in arguments]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        self._library.launch(blocks, threads, pointers)


def _as_c_value(argument):
    if isinstance(argument, float):
        return ctypes.c_float(argument)
    return ctypes.c_longlong(argument.data_ptr() if isinstance(argument, Tensor) else argument or 0)
