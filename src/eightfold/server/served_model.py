"""The model as the HTTP process knows it: its names, adapters, sampling defaults and tokenizer."""

import time

from eightfold.api.messages import EngineInfo
from eightfold.config.lora_request import LoRARequest
from eightfold.server.errors import APIError
from eightfold.server.json_reply import Json
from eightfold.server.model_formats import choose_formats
from eightfold.server.options import ServerOptions


class ServedModel:
    def __init__(self, path: str, options: ServerOptions, engine_info: EngineInfo) -> None:
        """`path` is the folder or hub name that the server was started with."""
        self.options = options
        self.names = options.names_of(path)
        self.adapters = options.adapters  # replaced and never changed, because other threads read it
        self.sampling_defaults = engine_info.sampling_defaults | options.override_generation_config
        self.plan = engine_info.plan
        self.facts = engine_info.load_facts()
        _ = self.facts.grammar_tokenizer  # loaded now, so that no request waits a second for it
        self.formats = choose_formats(options, self.facts)
        self._path = path
        self._created = int(time.time())

    def check_name(self, name: str | None) -> None:
        """A request may name the model, name an adapter, or give no name."""
        self.adapter(name)

    def adapter(self, name: str | None) -> LoRARequest | None:
        """Checks the name again, as the base model must not answer for an adapter that was just unloaded."""
        adapters = self.adapters
        known = [*self.names, *adapters]
        if name and name not in known:
            message = f"The model {name[:200]!r} does not exist. This server has {', '.join(known)}."
            raise APIError(404, message, "model")
        return adapters.get(name or "")

    def cards(self) -> dict[str, Json]:
        """The entries of `/v1/models`, by name."""
        common = {
            "object": "model",
            "created": self._created,
            "owned_by": "eightfold",
            "max_model_len": self.facts.context,
        }
        cards = {name: {"id": name, **common, "root": self._path, "parent": None} for name in self.names}
        for name, adapter in self.adapters.items():
            cards[name] = {"id": name, **common, "root": str(adapter.lora_path), "parent": self.names[0]}
        return cards
