"""vLLM's routes that load and unload LoRA adapters while serving."""

import asyncio
from itertools import count

from pydantic import Field

from eightfold.api.engine_client import EngineClient
from eightfold.config.lora_request import LoRARequest
from eightfold.console import log
from eightfold.server import limits
from eightfold.server.errors import APIError
from eightfold.server.protocol import Body
from eightfold.server.served_model import ServedModel


class UnloadAdapterBody(Body):
    lora_name: str = Field(min_length=1, max_length=limits.MAX_ADAPTER_NAME_CHARACTERS)


class LoadAdapterBody(UnloadAdapterBody):
    lora_path: str = Field(min_length=1, max_length=limits.MAX_ADAPTER_PATH_CHARACTERS)
    load_inplace: bool = False


class AdapterUpdates:
    """One update runs at a time. Each returns vLLM's reply, which clients may match."""

    def __init__(self, model: ServedModel, llm: EngineClient) -> None:
        self._model = model
        self._llm = llm
        self._lock = asyncio.Lock()
        self._ids = count(len(model.adapters) + 1)

    async def load(self, body: LoadAdapterBody) -> str:
        name = body.lora_name
        for field, text in (("lora_name", name), ("lora_path", body.lora_path)):
            if not text.isprintable():
                raise APIError(400, f"{field} has a character that cannot be printed.", field)
        if name in self._model.names:
            raise APIError(400, f"{name!r} is the model's own name.", "lora_name")
        async with self._lock:
            replaced = self._model.adapters.get(name)
            if replaced and not body.load_inplace:
                message = f"The adapter {name!r} has already been loaded. To replace it, set load_inplace."
                raise APIError(400, message, "lora_name")
            if not replaced and len(self._model.adapters) >= limits.MAX_ADAPTERS:
                raise APIError(400, f"The limit of {limits.MAX_ADAPTERS} adapters is reached. Unload one.")
            adapter = LoRARequest(name, next(self._ids), body.lora_path)
            await self._llm.load_adapter(adapter)
            self._model.adapters = self._model.adapters | {name: adapter}  # a new dict: threads read the old
            if replaced:
                self._llm.unload_adapter(replaced)
        log.info("Loaded the adapter %r from %r.", name, body.lora_path)
        return f"Success: LoRA adapter '{name}' added successfully."

    async def unload(self, body: UnloadAdapterBody) -> str:
        name = body.lora_name
        async with self._lock:
            adapters = dict(self._model.adapters)
            if name not in adapters:
                raise APIError(404, f"The adapter {name!r} cannot be found.", "lora_name")
            self._llm.unload_adapter(adapters.pop(name))
            self._model.adapters = adapters
        log.info("Unloaded the adapter %r.", name)
        return f"Success: LoRA adapter '{name}' removed successfully."
