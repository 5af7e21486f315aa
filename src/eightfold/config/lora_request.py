"""Which adapter a request wants. Names and meanings are vLLM's."""

import os
from dataclasses import dataclass

from eightfold.config.checks import Checks
from eightfold.errors import RequestError

_check = Checks(RequestError)


@dataclass(frozen=True)
class LoRARequest:
    """A PEFT adapter, in a folder or on the hub. Its files identify it; name and id are labels."""

    lora_name: str
    lora_int_id: int
    lora_path: str
    base_model_name: str | None = None
    load_inplace: bool = False  # read it again, even if its files look unchanged

    def __post_init__(self) -> None:
        if not isinstance(self.lora_name, str):
            raise _check.refuse("lora_name", "a string", self.lora_name)
        _check.integer("lora_int_id", self.lora_int_id, 1)
        if not isinstance(self.lora_path, str | os.PathLike) or not self.lora_path:
            raise _check.refuse("lora_path", "a folder or a hub name", self.lora_path)
        object.__setattr__(self, "lora_path", os.fspath(self.lora_path))
