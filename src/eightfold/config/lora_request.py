"""The LoRA adapter that a request uses. Names and meanings are vLLM's."""

from dataclasses import MISSING, dataclass

from eightfold.config.rules import BOOLEAN, PATH, TEXT, integer, option, validate
from eightfold.errors import RequestError


@dataclass(frozen=True)
class LoRARequest:
    """A PEFT adapter, in a folder or on the hub. Its files identify it; the name and id are only labels."""

    lora_name: str = option(MISSING, TEXT)
    lora_int_id: int = option(MISSING, integer(1))
    lora_path: str = option(MISSING, PATH.where("a folder or a hub name", bool))
    base_model_name: str | None = option(None, PATH.or_none())
    load_inplace: bool = option(False, BOOLEAN.or_none())  # reload it, even if its files look unchanged

    def __post_init__(self) -> None:
        validate(self, RequestError)

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str:
        return self.lora_path
