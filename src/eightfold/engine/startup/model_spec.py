"""A model's config, generation config and quantization scheme, with the user's options applied."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from eightfold.checkpoint.dummy import DummyWeights
from eightfold.checkpoint.files import ModelFiles
from eightfold.checkpoint.formats import READERS, Scheme, read_scheme, side_config
from eightfold.checkpoint.formats.bitsandbytes import METHOD as BITSANDBYTES
from eightfold.checkpoint.source import MULTIMODAL_PREFIX, WeightSource
from eightfold.checkpoint.stored import StoredLayout, StoredWeights
from eightfold.checkpoint.tensors import TensorFiles
from eightfold.config.engine_options import EngineOptions
from eightfold.config.sampling_params import SamplingParams
from eightfold.config.speculative_config import SpeculativeConfig
from eightfold.config.vllm_flags import FOUR_BIT_QUANTIZATIONS
from eightfold.console import notice
from eightfold.dispatch import Device
from eightfold.errors import Blockers, EightfoldError, RequestError
from eightfold.layers.cache_kind import STATE
from eightfold.layers.moe import MoEConfig
from eightfold.models.config import ModelConfig
from eightfold.models.decoder import Decoder, Draft
from eightfold.models.drafts.catalog import Target, read_draft, refuse_draft_as_model
from eightfold.models.hf_config import read_config, with_overrides
from eightfold.models.parallel_config import ParallelConfig, require_even_split, splits_evenly
from eightfold.parallel import ALONE, Group

_OVERFLOW_FLOAT16 = {"deepseek_v3": "DeepSeek", "deepseek_v32": "DeepSeek", "gemma3": "Gemma 3"}
_SAMPLING_DEFAULTS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}


@dataclass(frozen=True)
class ModelSpec:
    files: ModelFiles
    config: ModelConfig
    scheme: Scheme
    device: Device
    dtype: torch.dtype
    quantize_at_load: bool
    fp8_cache: bool
    eos_ids: frozenset[int]
    sampling_defaults: dict[str, Any]
    parallel: ParallelConfig
    group: Group  # with no processes behind it, until an engine has started them
    draft: Draft | None = None

    @property
    def draft_lengths(self) -> tuple[int, ...]:
        return self.draft.config.draft_lengths if self.draft else ()

    @property
    def could_be_quantized(self) -> bool:
        return self.scheme.method is None and not self.quantize_at_load

    def describe_speculation(self) -> str | None:
        return self.draft.config.describe() if self.draft else None

    def with_dummy_weights(self, seed: int = 0) -> Decoder:
        source = DummyWeights(self.scheme, self.device, self.dtype, self.quantize_at_load, seed, self.group)
        return self._decoder(source, self._draft_source(None, seed=seed))

    def local_weight_files(self) -> list[Path]:
        return _local_weight_files(self.files)

    def refuse_unreadable_weights(self) -> None:
        """Raises if the model's or the draft's folder has weights that a start refuses, such as pickles."""
        for files in (self.files, self._separate_draft_files):
            if files and not files.on_hub and files.has_any_weights:
                files.weight_files()

    def with_stored_layout(self, tensors: TensorFiles) -> Decoder:
        """Has the sizes and problems of `with_stored_weights`, and must not be loaded."""
        source = StoredLayout(
            tensors, self.scheme, self.device, self.dtype, self.quantize_at_load, self.group
        )
        draft_tensors: TensorFiles | None = tensors
        if files := self._separate_draft_files:
            paths = _local_weight_files(files)
            draft_tensors = TensorFiles(paths) if paths else None
        return self._decoder(source, self._draft_source(draft_tensors, StoredLayout))

    def with_stored_weights(self) -> Decoder:
        draft_tensors = None
        if files := self._separate_draft_files:  # first, so that a pickle is refused before a long download
            draft_tensors = TensorFiles(files.weight_files())
        tensors = TensorFiles(self.files.weight_files())
        source = StoredWeights(
            tensors, self.scheme, self.device, self.dtype, self.quantize_at_load, self.group
        )
        model = self._decoder(source, self._draft_source(draft_tensors or tensors))
        owners = {block.mixer.cache.owner for block in model.blocks if block.mixer.cache.kind != STATE}
        unscaled = sum(model.blocks[owner].mixer.cache_scales is None for owner in owners)
        if self.fp8_cache and unscaled:
            where = f" in {unscaled} of {len(owners)} layers" if unscaled < len(owners) else ""
            notice(
                f"The checkpoint has no K and V scales{where}, so the FP8 KV cache uses 1.0. "
                "That may cost accuracy."
            )
        return model

    def _decoder(self, source: WeightSource, draft_source: WeightSource | None) -> Decoder:
        return Decoder(self.config, source, self.fp8_cache, self.parallel, self.draft, draft_source)

    @property
    def _separate_draft_files(self) -> ModelFiles | None:
        checkpoint = self.draft.checkpoint if self.draft else None
        return checkpoint.files if checkpoint and checkpoint.files is not self.files else None

    def _draft_source(
        self, tensors: TensorFiles | None, stored: type[StoredWeights] = StoredWeights, seed: int = 0
    ) -> WeightSource | None:
        """Without `tensors`, the weights are dummies."""
        if self.draft is None or self.draft.checkpoint is None:
            return None
        files, scheme, config = self.draft.checkpoint
        quantize = self.draft.config.quantization == "fp8" or (files is self.files and self.quantize_at_load)
        # Every rank has all of a draft that the ranks cannot split.
        group = self.group if splits_evenly(config, self.group.size, self.parallel) else ALONE
        if tensors is None:
            return DummyWeights(scheme, self.device, self.dtype, quantize, seed, group)
        return stored(tensors, scheme, self.device, self.dtype, quantize, group)


def _local_weight_files(files: ModelFiles) -> list[Path]:
    """The weight files if all are on this machine, or else none. Nothing is downloaded."""
    try:
        return ModelFiles(str(files.folder)).weight_files()
    except EightfoldError:
        return []


def read_spec(options: EngineOptions, device: Device, rank: int = 0) -> ModelSpec:
    blockers = Blockers()
    spec = check_spec(ModelFiles(options.model, options.revision), options, device, blockers, rank)
    blockers.raise_if_any()
    assert spec is not None
    return spec


def _config_values(files: ModelFiles) -> dict[str, Any]:
    values = files.json("config.json")
    if values is None:
        raise EightfoldError(f"{files.name!r} has no config.json, so it is not a model in the hub's layout.")
    return values


def check_spec(
    files: ModelFiles, options: EngineOptions, device: Device, blockers: Blockers, rank: int = 0
) -> ModelSpec | None:
    """A part that is refused goes to `blockers`, and is left out. None if the architecture is refused."""
    attempt = blockers.attempt
    values = attempt("model", _config_values, files)
    if values is None:
        return None
    multimodal = "text_config" in values
    values = attempt("architecture", with_overrides, values, options.hf_overrides)
    if values is None:
        return None
    config = attempt("architecture", _read_model_config, values, files, options)
    scheme = attempt("format", lambda: read_scheme(values, side_config(files)))
    quantize_at_load = scheme and attempt("flags", _quantizes_at_load, options, scheme)
    scheme = scheme or Scheme()
    if multimodal:
        scheme = replace(scheme, prefix=MULTIMODAL_PREFIX)
    generation = attempt("model", files.json, "generation_config.json") or {}
    eos_ids = attempt(
        "model", lambda: _eos_ids(generation, "generation_config.json") or _eos_ids(values, "config.json")
    )
    defaults = attempt("model", _sampling_defaults, generation) if options.generation_config == "auto" else {}
    if config is None:
        return None
    dtype = _dtype(options.dtype, config, device)
    context = options.max_model_len or config.longest_context
    target = Target(files, options.revision, values, config, scheme, context)
    speculative = options.speculative_config
    return ModelSpec(
        files=files,
        config=config,
        scheme=scheme,
        device=device,
        dtype=dtype,
        quantize_at_load=bool(quantize_at_load),
        fp8_cache=bool(attempt("flags", _has_fp8_cache, options.kv_cache_dtype, dtype)),
        eos_ids=eos_ids or frozenset(),
        sampling_defaults=defaults or {},
        parallel=_parallel_config(options, config),
        group=Group(rank, options.tensor_parallel_size),
        draft=attempt("draft", _read_draft, speculative, target) if speculative else None,
    )


def _read_model_config(values: dict[str, Any], files: ModelFiles, options: EngineOptions) -> ModelConfig:
    refuse_draft_as_model(values, files.name)
    return read_config(values).for_context(options.max_model_len)


def _read_draft(given: dict[str, Any], target: Target) -> Draft:
    config = SpeculativeConfig.read(given)
    if ignored := SpeculativeConfig.keys_without_effect(given):
        notice(f"These keys of speculative_config have no effect in Eightfold: {', '.join(ignored)}.")
    if config.rejection_sample_method == "synthetic":
        notice("Acceptance is synthetic, so the text is not the model's. Use this only for benchmarks.")
    draft = read_draft(config, target)
    if unread := draft.config.keys_of_other_methods:
        notice(
            f"The method {draft.config.method} ignores these keys of speculative_config: {', '.join(unread)}."
        )
    limit = draft.config.max_draft_tokens
    if config.longest_fixed_length > limit:
        notice(
            f"num_speculative_tokens_per_batch_size asks for up to {config.longest_fixed_length} draft "
            f"tokens, but num_speculative_tokens limits them to {limit}."
        )
    return draft


def preview_ranks(spec: ModelSpec, options: EngineOptions, ranks: Sequence[int]) -> list[Decoder]:
    """Each rank's model as the engine would declare it, with no weight downloaded or read.

    If the weight files are on this machine, their headers give the shapes. Otherwise the config does.
    """
    specs = [replace(spec, group=Group(rank, options.tensor_parallel_size)) for rank in ranks]
    # First, so that a split that cannot work is an error, and is not blamed on the files.
    require_even_split(spec.config, options.tensor_parallel_size, spec.parallel)
    if options.load_format != "dummy":
        try:
            spec.refuse_unreadable_weights()
            if paths := spec.local_weight_files():
                tensors = TensorFiles(paths)
                return [rank_spec.with_stored_layout(tensors) for rank_spec in specs]
        except EightfoldError as error:
            notice(f"Going by the config alone, as the engine would refuse these weights: {error}")
    return [rank_spec.with_dummy_weights() for rank_spec in specs]


def _parallel_config(options: EngineOptions, config: ModelConfig) -> ParallelConfig:
    settings = options.compilation_config
    experts = options.enable_expert_parallel
    if experts and not any(isinstance(layer.ffn, MoEConfig) for layer in config.layers):
        notice("This model has no experts, so enable_expert_parallel has no effect.")
    return ParallelConfig(experts, settings.sequence_parallel, settings.async_tp)


def _dtype(name: str, config: ModelConfig, device: Device) -> torch.dtype:
    if name == "auto":
        kept = ("float16",) if device.is_gpu else ("float16", "float32")
        name = str(config.dtype) if config.dtype in kept else "bfloat16"
    if name == "bfloat16" and not device.has_bf16:
        notice(f"{device} has no bfloat16, so the model runs in float16.")
        name = "float16"
    if name == "float16" and config.family in _OVERFLOW_FLOAT16:
        model = _OVERFLOW_FLOAT16[config.family]
        notice(f"{model}'s activations can overflow float16. A request in which they do fails with an error.")
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def _has_fp8_cache(asked: str, dtype: torch.dtype) -> bool:
    own = str(dtype).removeprefix("torch.")
    if asked not in ("auto", "fp8", own):
        raise EightfoldError(f"kv_cache_dtype is {asked}, but the model runs in {own}. Use auto, or fp8.")
    return asked == "fp8"


def _quantizes_at_load(options: EngineOptions, scheme: Scheme) -> bool:
    asked = options.quantization
    if (BITSANDBYTES in (asked, options.load_format)) and scheme.method is None:
        raise EightfoldError(
            f"Quantizing to {BITSANDBYTES} at load is not supported, and this checkpoint is unquantized. "
            "Use one that was saved in 4 bits, or --quantization fp8."
        )
    if options.load_format == BITSANDBYTES and scheme.method != BITSANDBYTES:
        raise EightfoldError(f"load_format is {BITSANDBYTES!r}, but the checkpoint is {scheme.method}.")
    if asked == "fp8" and scheme.is_four_bit:
        raise EightfoldError(
            f"quantization is 'fp8', but the checkpoint is 4-bit {scheme.method}. Leave it out."
        )
    if asked is None or asked == "fp8":
        return asked == "fp8" and scheme.method is None
    if scheme.method in FOUR_BIT_QUANTIZATIONS.get(asked, (asked,)):
        return False
    if asked in READERS or asked in FOUR_BIT_QUANTIZATIONS:
        raise EightfoldError(
            f"quantization is {asked!r}, but the checkpoint is {scheme.method or 'unquantized'}. "
            "Leave the option out: the format is detected."
        )
    raise EightfoldError(f"quantization {asked!r} is not supported. Use fp8, or leave the option out.")


def _eos_ids(values: dict[str, Any], where: str) -> frozenset[int]:
    given = values.get("eos_token_id")
    if given is None:
        return frozenset()
    ids = given if isinstance(given, list) else [given]
    if not all(isinstance(token, int) for token in ids):
        raise EightfoldError(
            f"eos_token_id in {where} should be an integer or a list of them, not {given!r}."
        )
    return frozenset(ids)


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    defaults = {
        name: generation[key] for key, name in _SAMPLING_DEFAULTS.items() if generation.get(key) is not None
    }
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise EightfoldError(
            f"In generation_config.json, {error} --generation-config vllm ignores it."
        ) from error
    return defaults
