"""From a `speculative_config` to the method that serves it. A draft that does not fit is refused here."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from eightfold.checkpoint.files import ModelFiles
from eightfold.checkpoint.formats import Scheme, read_scheme, side_config
from eightfold.checkpoint.source import MULTIMODAL_PREFIX, WeightSource
from eightfold.config.speculative_config import MAX_DRAFT_TOKENS, METHODS, SpeculativeConfig
from eightfold.errors import EightfoldError
from eightfold.kernels.ngram.op import NgramProblem
from eightfold.layers.attention import AttentionConfig
from eightfold.layers.delta_net import DeltaNetConfig
from eightfold.models.config import LayerConfig, ModelConfig
from eightfold.models.decoder import Decoder, Draft, DraftCheckpoint
from eightfold.models.drafts.dflash import DFlashProposer, read_dflash_config
from eightfold.models.drafts.draft_config import SPECULATORS_KEY
from eightfold.models.drafts.draft_model import ModelProposer
from eightfold.models.drafts.eagle3 import Eagle3Proposer, read_eagle3_config
from eightfold.models.drafts.mtp import MTPProposer, count_mtp_layers, read_mtp_config
from eightfold.models.drafts.ngram import NgramProposer
from eightfold.models.drafts.proposer import Proposer
from eightfold.models.fields import Fields
from eightfold.models.hf_config import read_config, with_overrides

_MAX_PADDING = 512  # tokens by which two models of one tokenizer may differ in vocab_size
# Found in the name of a draft's architecture. The first that matches counts.
_METHOD_NAMES = ("dspark", "dflash", "eagle3", "eagle", "medusa")


class Target(NamedTuple):
    """The model that a draft is for."""

    files: ModelFiles
    revision: str | None
    values: dict[str, Any]  # of its config.json
    config: ModelConfig
    scheme: Scheme
    context: int


def read_draft(config: SpeculativeConfig, target: Target) -> Draft:
    if config.method == "ngram":
        return _read_ngram(config)
    is_target = config.subfolder is None and config.model in (None, target.files.name)
    if config.method == "mtp" and not is_target:
        raise EightfoldError("The method mtp uses the model's own checkpoint. Leave out model and subfolder.")
    if config.method == "mtp" or (
        config.method is None and is_target and count_mtp_layers(target.values, target.config)
    ):
        return _read_mtp(config, target)
    if config.model is None and config.subfolder is None:
        raise EightfoldError(f"The method {config.method} needs a model: the draft's folder or hub name.")
    return _read_separate_draft(config, target)


def refuse_draft_as_model(values: dict[str, Any], name: str) -> None:
    """Raises if the user gave a draft as MODEL.

    vLLM allows that for a `speculators` draft, and finds the target's name in the draft's config.
    """
    method = _stated_method(Fields(values, "config.json"))
    if method in ("eagle3", "dflash"):
        raise EightfoldError(
            f"{name!r} is a draft ({method}), which cannot run alone. Name the model that it was made for, "
            "and give the draft as the model in speculative_config."
        )


def _read_ngram(config: SpeculativeConfig) -> Draft:
    shortest, longest = config.ngram_sizes

    def declare(target: Decoder, _: WeightSource) -> Proposer:
        problem = NgramProblem(dtype=target.dtype, shortest=shortest, longest=longest)
        return NgramProposer(problem, target.device.torch)

    return Draft(_completed(config, "ngram", None), declare)


def _read_mtp(config: SpeculativeConfig, target: Target) -> Draft:
    model = read_mtp_config(target.values, target.config)
    # The layer lies outside the language model of a multimodal checkpoint.
    checkpoint = DraftCheckpoint(target.files, replace(target.scheme, prefix=""), model)
    config = _completed(config, "mtp", count_mtp_layers(target.values, target.config))
    return Draft(config, partial(MTPProposer, model), checkpoint)


def _read_separate_draft(config: SpeculativeConfig, target: Target) -> Draft:
    repository = config.model or target.files.name
    revision = config.revision or (None if config.model else target.revision)
    name = f"{repository}/{config.subfolder}" if config.subfolder else repository
    make: Callable[[Decoder, WeightSource], Proposer]
    with _about_draft(name):
        files = ModelFiles(repository, revision, config.subfolder)
        values = files.json("config.json")
        if values is None:
            raise EightfoldError("It has no config.json.")
        fields = Fields(values, "config.json")
        scheme = read_scheme(values, side_config(files))
        method = _method(config.method, fields, name)
    advice = ""
    if method != "draft_model" and _stated_method(fields) is None:
        advice = (
            f" Its config.json does not mention {method}. For an ordinary model, use the method draft_model."
        )
    with _about_draft(name, advice):
        if method == "eagle3":
            eagle3 = read_eagle3_config(fields, target.config, target.context)
            model = eagle3.draft.model
            default_draft_tokens = eagle3.draft.default_draft_tokens
            make = partial(Eagle3Proposer, eagle3)
        elif method == "dflash":
            dflash = read_dflash_config(fields, target.config, target.context)
            model = dflash.draft.model
            default_draft_tokens = dflash.draft.default_draft_tokens
            make = partial(DFlashProposer, dflash)
        else:
            model = _read_draft_model(values, target.context)
            default_draft_tokens = None
            make = partial(ModelProposer, model)
            if "text_config" in values:
                scheme = replace(scheme, prefix=MULTIMODAL_PREFIX)
        _require_same_vocabulary(model, files, target)

    def declare(decoder: Decoder, source: WeightSource) -> Proposer:
        with _about_draft(name, advice):
            return make(decoder, source)

    return Draft(
        _completed(config, method, default_draft_tokens), declare, DraftCheckpoint(files, scheme, model)
    )


def _completed(config: SpeculativeConfig, method: str, default_draft_tokens: int | None) -> SpeculativeConfig:
    count = config.num_speculative_tokens or config.longest_fixed_length or default_draft_tokens
    if not count:
        raise EightfoldError("speculative_config needs num_speculative_tokens, the most tokens to draft.")
    return replace(config, method=method, num_speculative_tokens=min(count, MAX_DRAFT_TOKENS))


@contextmanager
def _about_draft(name: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except EightfoldError as error:
        raise EightfoldError(f"The draft {name!r} cannot be used. {error}{advice}") from error


def _method(asked: str | None, config: Fields, name: str) -> str:
    stated = _stated_method(config)
    if stated is not None and stated not in ("eagle3", "dflash"):
        raise EightfoldError(
            f"Its method {stated[:80]!r} is not supported. The methods are {', '.join(METHODS)}."
        )
    if asked and stated and asked != stated:
        raise EightfoldError(f"Its config.json is that of {stated}, but the method is {asked}.")
    # The authors' EAGLE-3 config may be that of a plain Llama of one layer.
    is_named_eagle3 = "eagle3" in Path(name).name.lower() and config.get("num_hidden_layers") == 1
    return asked or stated or ("eagle3" if is_named_eagle3 else "draft_model")


def _stated_method(config: Fields) -> str | None:
    if config.get(SPECULATORS_KEY) is not None:
        return str(config.get(SPECULATORS_KEY))
    architectures = str(config.get("architectures")).lower()
    named = next((method for method in _METHOD_NAMES if method in architectures), None)
    if named is None and config.get("dflash_config") is not None:
        return "dflash"
    if named in (None, "eagle") and config.get("draft_vocab_size") is not None:
        return "eagle3"
    return named


def _read_draft_model(values: dict[str, Any], context: int) -> ModelConfig:
    model = read_config(with_overrides(values, {})).for_context(context)
    if any(isinstance(layer.mixer, DeltaNetConfig) for layer in model.layers):
        raise EightfoldError(
            f"A {model.family} model has recurrent layers (Gated DeltaNet), which a draft may not have."
        )
    return replace(model, layers=tuple(map(_keeping_all_tokens, model.layers)))


def _keeping_all_tokens(layer: LayerConfig) -> LayerConfig:
    """A catch-up may begin at any earlier position, and needs the window that ends there."""
    if not isinstance(layer.mixer, AttentionConfig):
        return layer
    return layer._replace(mixer=layer.mixer._replace(keeps_all_tokens=True))


def _require_same_vocabulary(model: ModelConfig, files: ModelFiles, target: Target) -> None:
    """The sizes may differ by padding. The tokens are compared if both have a tokenizer.json."""
    if abs(model.vocabulary - target.config.vocabulary) > _MAX_PADDING:
        raise EightfoldError(
            f"Its vocabulary has {model.vocabulary} tokens, and the model's has {target.config.vocabulary}."
        )
    own_tokens = _tokens_by_id(files)
    target_tokens = _tokens_by_id(target.files) if own_tokens else {}
    differing = [index for index, token in own_tokens.items() if target_tokens.get(index, token) != token]
    # Models of one family may give a few reserved tokens other names.
    if len(differing) > len(own_tokens) // 100:
        first = differing[0]
        raise EightfoldError(
            f"Its vocabulary is not the model's: {len(differing)} tokens differ. Token {first} is "
            f"{own_tokens[first]!r} for the draft, and {target_tokens[first]!r} for the model."
        )


def _tokens_by_id(files: ModelFiles) -> dict[int, str]:
    """Without added tokens. It is empty unless the tokenizer maps tokens to ids, as BPE does."""
    model = (files.json("tokenizer.json") or {}).get("model")
    tokens = model.get("vocab") if isinstance(model, dict) else None
    if not isinstance(tokens, dict):
        return {}
    return {index: token for token, index in tokens.items() if isinstance(index, int)}
