"""The tensors in a set of safetensors files."""

from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from eightfold.errors import EightfoldError, one_line

FLOATS = ("BF16", "F16", "F32")


class Header(NamedTuple):
    dtype: str  # as the file spells it: "BF16", "F8_E4M3"
    shape: tuple[int, ...]


class _Location(NamedTuple):
    path: Path
    file: safe_open


class TensorFiles:
    """The constructor reads only the headers. `read` returns a view of the memory-mapped file."""

    def __init__(self, paths: list[Path]) -> None:
        self.headers: dict[str, Header] = {}
        self._locations: dict[str, _Location] = {}
        for path in paths:
            try:
                file = safe_open(path, framework="pt")
            except (SafetensorError, OSError) as error:
                raise EightfoldError(
                    f"{path} is truncated or not a safetensors file ({one_line(error)}). Download it again."
                ) from error
            for name in file.keys():  # noqa: SIM118 (not a dict)
                if name in self._locations:
                    other = self._locations[name].path
                    raise EightfoldError(f"Tensor {name!r} is in both {other} and {path}.")
                view = file.get_slice(name)
                self.headers[name] = Header(view.get_dtype(), tuple(view.get_shape()))
                self._locations[name] = _Location(path, file)
        self.unclaimed = set(self.headers)

    def read(self, name: str) -> Tensor:
        tensor: Tensor = self._locations[name].file.get_tensor(name)
        return tensor

    def claim(self, name: str, dtypes: tuple[str, ...], shape: tuple[int, ...] | None = None) -> Header:
        """Checks a tensor's header, and counts it as used."""
        header = self.headers.get(name)
        if header is None:
            raise EightfoldError(f"Tensor {name!r} is missing from the checkpoint.")
        if header.dtype not in dtypes:
            raise EightfoldError(f"Tensor {name!r} is {header.dtype}; supported are {', '.join(dtypes)}.")
        if shape is not None and header.shape != shape:
            raise EightfoldError(
                f"Tensor {name!r} has shape {[*header.shape]}, but the config implies {[*shape]}."
            )
        self.unclaimed.discard(name)
        return header
