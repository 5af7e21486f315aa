"""Finding a model's files, in a folder or on the hub."""

import json
from pathlib import Path
from typing import Any

from eightfold.console import notice
from eightfold.errors import EightfoldError, one_line

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_PICKLE = "pytorch_model.bin"
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "quantize_config.json",
    "quant_config.json",
    _INDEX,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]
_OTHER_TOKENIZER_FILES = [
    "tokenizer.model",
    "tiktoken.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
]
_CONVERT = (
    "import torch, safetensors.torch as st; "
    f"weights = torch.load('{_PICKLE}', map_location='cpu', weights_only=True); "
    "st.save_file({name: each.contiguous().clone() for name, each in weights.items()}, 'model.safetensors')"
)


class ModelFiles:
    """A hub model's small files are downloaded immediately, and its weights only by `weight_files`."""

    def __init__(self, model: str, revision: str | None = None, subfolder: str | None = None) -> None:
        self.name = model
        self._subfolder = Path(subfolder or "")
        self._revision = revision
        self._hub_error: Exception | None = None  # set if the hub failed and cached files were used
        try:
            path = Path(model).expanduser()
            self.on_hub = not path.exists()
        except (OSError, RuntimeError) as error:
            raise EightfoldError(
                f"{model[:60]!r} is no folder or hub name: {one_line(error)[:60]}"
            ) from error
        if path.is_file():
            raise EightfoldError(f"{model!r} is a file. Give the folder that holds config.json.")
        looks_like_path = model.startswith((".", "/", "~")) or model.count("/") > 1 or not model
        if self.on_hub and looks_like_path:
            raise EightfoldError(f"There is no folder {model!r}.")
        self.folder = (self._download(_SMALL_FILES) if self.on_hub else path) / self._subfolder
        if self.on_hub and not (self.folder / "tokenizer.json").exists():
            self._download(_OTHER_TOKENIZER_FILES)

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
        # As in Transformers, a single file wins over an index, which may be left over from a merge.
        file_names = [_SINGLE] if (self.folder / _SINGLE).exists() else self._indexed_files()
        if self.on_hub:
            self._download(file_names or ["model*.safetensors"])
        if file_names:
            missing = [name for name in file_names if not (self.folder / name).is_file()]
            if missing:
                raise EightfoldError(
                    f"{_INDEX} lists {missing[0]!r}, which is not in {self.folder}. Download it again."
                )
            return [self.folder / name for name in file_names]
        # Adapters and other frameworks' copies often lie beside the model's own files.
        found = sorted(self.folder.glob("model*.safetensors")) or sorted(self.folder.glob("*.safetensors"))
        if not found and self._hub_error:
            raise self._unavailable(self._hub_error)
        if not found:
            raise self._no_safetensors()
        return found

    @property
    def has_any_weights(self) -> bool:
        """Whether the folder has weights now, in any format."""
        return any(path.suffix in _WEIGHT_SUFFIXES for path in self.folder.iterdir())

    def _no_safetensors(self) -> EightfoldError:
        """The hub may have a pickle that was never downloaded."""
        if not self.on_hub and not self.has_any_weights:
            return EightfoldError(
                f"{self.name!r} has no .safetensors file, nor any other weights. "
                "Download them, or use --load-format dummy for random weights."
            )
        message = (
            f"{self.name!r} has no .safetensors file. Pickled weights (.bin, .pt) and GGUF are not read; "
            "convert them, or use --load-format dummy for random weights."
        )
        if self.on_hub or (self.folder / _PICKLE).exists():
            message += f' To convert a pickle that you trust, run this in its folder: python -c "{_CONVERT}"'
        return EightfoldError(message)

    def _indexed_files(self) -> list[str]:
        """The safetensors files that the index lists, which Transformers calls checkpoint shards."""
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

        patterns = [(self._subfolder / pattern).as_posix() for pattern in patterns]
        try:
            folder = Path(snapshot_download(self.name, revision=self._commit(), allow_patterns=patterns))
        except Exception as error:  # the hub client raises its HTTP library's errors, with no common base
            cached = self._cached_snapshot(patterns)
            if cached is None:
                raise self._unavailable(error) from error
            if self._hub_error is None and not constants.HF_HUB_OFFLINE:
                notice(f"Using the cached files of {self.name!r}, as the hub failed: {one_line(error)}")
            self._hub_error = error
            folder = cached
        self._revision = folder.name  # pin the commit, so that the weights match the config already read
        return folder

    def _commit(self) -> str | None:
        """The commit that config.json comes from, which is the one that Transformers would load.

        A mirror of the hub may call a newer commit "main" before it has that commit's files.
        """
        from huggingface_hub import errors, hf_hub_download

        config = self._subfolder / "config.json"
        try:
            cached = Path(hf_hub_download(self.name, config.as_posix(), revision=self._revision))
        except errors.EntryNotFoundError:  # as in a repository with only a tokenizer
            return self._revision
        return cached.parents[len(config.parts) - 1].name

    def _cached_snapshot(self, patterns: list[str]) -> Path | None:
        """The cached files. For a commit, the hub client otherwise goes online even if all are cached."""
        from huggingface_hub import constants, snapshot_download

        try:
            folder = snapshot_download(
                self.name, revision=self._revision, allow_patterns=patterns, local_files_only=True
            )
        except (OSError, ValueError) as error:
            # Transformers caches only the files that it reads, so offline an incomplete snapshot is normal.
            # Online, it means that a download was interrupted.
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
