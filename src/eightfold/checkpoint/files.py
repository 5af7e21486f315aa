"""Finding a model's files, in a folder or on the hub."""

import json
from pathlib import Path
from typing import Any

from eightfold.console import notice
from eightfold.errors import EightfoldError, one_line

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SMALL_FILES = [
    *("config.json", "generation_config.json", "hf_quant_config.json", _INDEX),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"),
]
_OLDER_TOKENIZER_FILES = ["tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json"]


class ModelFiles:
    """A hub model's small files are fetched at once, and its weights only when they are asked for."""

    def __init__(self, model: str, revision: str | None = None) -> None:
        self.name, self._revision = model, revision
        self._hub_error: Exception | None = None  # why the cache had to stand in for the hub
        try:
            path = Path(model).expanduser()
            self._on_hub = not path.exists()
        except (OSError, RuntimeError) as error:
            raise EightfoldError(
                f"{model[:60]!r} is no folder or hub name: {one_line(error)[:60]}"
            ) from error
        if path.is_file():
            raise EightfoldError(f"{model!r} is a file. Give the folder that holds config.json.")
        if self._on_hub and (model.startswith((".", "/", "~")) or model.count("/") > 1 or not model):
            raise EightfoldError(f"There is no folder {model!r}.")
        self.folder = self._download(_SMALL_FILES) if self._on_hub else path
        if self._on_hub and not (self.folder / "tokenizer.json").exists():
            self._download(_OLDER_TOKENIZER_FILES)

    def json(self, name: str) -> dict[str, Any] | None:
        """The object in a JSON file, or None if there is no such file."""
        path = self.folder / name
        if not path.exists():
            return None
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise EightfoldError(f"Cannot read {path} as JSON: {one_line(error)}") from error
        if not isinstance(content, dict):
            raise EightfoldError(f"{path} should hold a JSON object, not a {type(content).__name__}.")
        return content

    def weight_files(self) -> list[Path]:
        # As in Transformers, a single file wins over an index, which may be left from before a merge.
        shards = [_SINGLE] if (self.folder / _SINGLE).exists() else self._listed_shards()
        if self._on_hub:
            self._download(shards or ["model*.safetensors"])
        if shards:
            if missing := [name for name in shards if not (self.folder / name).is_file()]:
                raise EightfoldError(
                    f"{_INDEX} lists {missing[0]!r}, which is not in {self.folder}. Download it again."
                )
            return [self.folder / name for name in shards]
        # Adapters and other frameworks' copies often lie beside the model's own files.
        found = sorted(self.folder.glob("model*.safetensors")) or sorted(self.folder.glob("*.safetensors"))
        if not found and self._hub_error:
            raise self._unavailable(self._hub_error)
        if not found:
            raise EightfoldError(
                f"{self.name!r} has no .safetensors file. Pickled weights (.bin, .pt) and GGUF are not read; "
                "convert them, or use --load-format dummy for random weights."
            )
        return found

    def _listed_shards(self) -> list[str]:
        index = self.json(_INDEX)
        if index is None:
            return []
        weight_map = index.get("weight_map")
        if not isinstance(weight_map, dict):
            raise EightfoldError(f"{self.folder / _INDEX} has no weight_map.")
        for name in weight_map.values():
            if not isinstance(name, str) or Path(name).name != name:
                raise EightfoldError(
                    f"{_INDEX} lists {name!r}, which is not a file name in the model's folder."
                )
        return sorted(set(weight_map.values()))

    def _download(self, patterns: list[str]) -> Path:
        from huggingface_hub import constants, snapshot_download

        try:
            folder = Path(snapshot_download(self.name, revision=self._revision, allow_patterns=patterns))
        except Exception as error:  # the hub client passes on its HTTP library's errors, which share no base
            cached = self._cached_snapshot(patterns)
            if cached is None:
                raise self._unavailable(error) from error
            if self._hub_error is None and not constants.HF_HUB_OFFLINE:
                notice(f"Using the cached files of {self.name!r}, as the hub failed: {one_line(error)}")
            self._hub_error = error
            folder = cached
        self._revision = folder.name  # the commit, so that the weights match the config already read
        return folder

    def _cached_snapshot(self, patterns: list[str]) -> Path | None:
        """Given a commit, the hub's client goes online for its list of files, even if all are cached."""
        from huggingface_hub import constants, snapshot_download

        try:
            folder = snapshot_download(
                self.name, revision=self._revision, allow_patterns=patterns, local_files_only=True
            )
        except (OSError, ValueError) as error:
            # Transformers caches only the files that it reads. Online, a gap is a download that broke off.
            incomplete = getattr(error, "snapshot_path", None)
            if incomplete is None or not constants.HF_HUB_OFFLINE:
                return None
            notice(f"HF_HUB_OFFLINE is set, so the cache is used as it is. {error}")
            return Path(incomplete)
        return Path(folder)

    def _unavailable(self, error: Exception) -> EightfoldError:
        from huggingface_hub import constants, errors

        if isinstance(error, errors.GatedRepoError):
            return EightfoldError(
                f"{self.name!r} is gated. Accept its licence on huggingface.co, then run `hf auth login`."
            )
        if constants.HF_HUB_OFFLINE:
            return EightfoldError(
                f"{self.name!r} is not a folder, and the cache at {constants.HF_HUB_CACHE} lacks its files. "
                "Unset HF_HUB_OFFLINE to download them."
            )
        return EightfoldError(
            f"{self.name!r} is not a folder, and fetching it from the hub failed: {one_line(error)}"
        )
