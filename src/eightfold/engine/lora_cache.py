"""Keeps LoRA adapters in host memory."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

from eightfold.checkpoint.adapter import Adapter, AdapterFiles, Targets, read_adapter
from eightfold.config.lora_request import LoRARequest
from eightfold.errors import EightfoldError, RequestError
from eightfold.models.decoder import Decoder


class _Known(NamedTuple):
    """What a path held when it was last read."""

    files: AdapterFiles
    stamp: tuple[int, ...] | None
    digest: bytes


@contextmanager
def _naming_adapter(lora: LoRARequest) -> Iterator[None]:
    try:
        yield
    except EightfoldError as error:
        raise RequestError(f"LoRA adapter {lora.lora_name!r}: {error}") from None


class LoraCache:
    """Holds the `capacity` most recently used adapters, and finds any other that a request still uses.

    Adapters with equal content share one object, whatever their names. Files that change are read again.
    An adapter given to `keep` is outside all this: it stays as it was read, until `drop`.
    """

    def __init__(self, model: Decoder, capacity: int) -> None:
        self._slots = model.adapters
        self._pinned = model.device.is_gpu
        self._capacity = capacity
        self._known: dict[tuple[Path, str], _Known] = {}
        self._alive: WeakValueDictionary[bytes, Adapter] = WeakValueDictionary()
        self._recent: OrderedDict[Adapter, None] = OrderedDict()
        self._kept: dict[LoRARequest, Adapter] = {}

    def read(self, lora: LoRARequest) -> Adapter:
        """Reads and checks the files. It changes nothing here, so any thread may call it."""
        with _naming_adapter(lora):
            targets = self._targets()
            return read_adapter(AdapterFiles(lora.lora_path), targets, self._pinned)

    def keep(self, lora: LoRARequest, adapter: Adapter) -> None:
        self._kept[lora] = self._alive.setdefault(adapter.digest, adapter)

    def drop(self, lora: LoRARequest) -> None:
        """Requests that already have the adapter finish with it."""
        self._kept.pop(lora, None)

    def get(self, lora: LoRARequest) -> Adapter:
        if not isinstance(lora, LoRARequest):
            raise RequestError(f"lora_request must be a LoRARequest, not {type(lora).__name__}.")
        if lora in self._kept:
            return self._kept[lora]
        with _naming_adapter(lora):
            adapter = self._find(lora)
        self._recent[adapter] = None
        self._recent.move_to_end(adapter)
        if len(self._recent) > self._capacity:
            self._recent.popitem(last=False)
        return adapter

    def _targets(self) -> Targets:
        if self._slots is None:
            raise EightfoldError("LoRA is off. Start with enable_lora=True (--enable-lora).")
        return self._slots.targets

    def _find(self, lora: LoRARequest) -> Adapter:
        targets = self._targets()
        key = Path.cwd(), lora.lora_path
        known = None if lora.load_inplace else self._known.get(key)
        if known and known.files.stamp() in (known.stamp, None):  # deleted files count as unchanged
            loaded = self._alive.get(known.digest)
            if loaded:
                return loaded
        files = AdapterFiles(lora.lora_path)
        stamp = files.stamp()
        adapter = read_adapter(files, targets, self._pinned)
        self._known = {key: known for key, known in self._known.items() if known.digest in self._alive}
        self._known[key] = _Known(files, stamp, adapter.digest)
        return self._alive.setdefault(adapter.digest, adapter)
