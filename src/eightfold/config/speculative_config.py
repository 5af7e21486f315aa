"""vLLM's `speculative_config`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import Field, StrictInt

from eightfold.config.rules import (
    PATH,
    TEXT,
    Rule,
    choice,
    integer,
    invalid,
    list_of,
    number,
    option,
    require_fields,
    validate,
)
from eightfold.errors import EightfoldError

METHODS = ("mtp", "eagle3", "dflash", "draft_model", "ngram")
MAX_DRAFT_TOKENS = 31
_MAX_NGRAM = 64
_DEFAULT_NGRAM = 5

# These tune how vLLM runs a draft. None of them can change the output.
_NO_EFFECT = (
    "attention_backend",
    "disable_by_batch_size",
    "disable_padded_drafter_batch",
    "draft_lm_head_quantization",
    "draft_sample_method",
    "draft_tensor_parallel_size",
    "enforce_eager",
    "index_share_for_mtp_iteration",
    "kv_cache_dtype",
    "max_model_len",
    "moe_backend",
    "parallel_drafting",
    "use_local_argmax_reduction",
)
_NGRAM_NAMES = ("ngram", "[ngram]")  # vLLM takes these as a model
_KEYS_OF_CHECKPOINT = ("model", "subfolder", "revision", "quantization")
# What each method reads, beside the keys that all of them read.
_KEYS_OF_METHOD = {
    "mtp": ("model", "quantization"),  # `model` may only repeat the target's name
    "eagle3": _KEYS_OF_CHECKPOINT,
    "dflash": _KEYS_OF_CHECKPOINT,
    "draft_model": _KEYS_OF_CHECKPOINT,
    "ngram": ("prompt_lookup_min", "prompt_lookup_max"),
}

_Count = Annotated[StrictInt, Field(ge=0)]
_BATCH_RANGES = Rule(
    "a list of [first batch size, last batch size, drafts]", list[tuple[_Count, _Count, _Count]]
)


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    method: str | None = option(None, TEXT.or_none())  # None leaves it to the draft's config
    model: str | None = option(None, PATH.or_none())
    subfolder: str | None = option(None, TEXT.or_none())
    revision: str | None = option(None, TEXT.or_none())
    quantization: str | None = option(None, choice("fp8").or_none())
    num_speculative_tokens: int | None = option(None, integer(1, MAX_DRAFT_TOKENS).or_none())
    num_speculative_tokens_per_batch_size: list[tuple[int, int, int]] | None = option(
        None, _BATCH_RANGES.or_none()
    )
    prompt_lookup_min: int | None = option(None, integer(1, _MAX_NGRAM).or_none())
    prompt_lookup_max: int | None = option(None, integer(1, _MAX_NGRAM).or_none())
    # With greedy drafts, "block" accepts the same tokens as "standard".
    rejection_sample_method: str = option("standard", choice("standard", "block", "synthetic"))
    synthetic_acceptance_length: float | None = option(None, number(1, MAX_DRAFT_TOKENS + 1).or_none())
    synthetic_acceptance_rates: list[float] | None = option(
        None, list_of("a list of numbers from 0 to 1", number(0, 1)).or_none()
    )

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Self:
        values = {key: value for key, value in given.items() if value is not None and key not in _NO_EFFECT}
        # The method comes first, as it explains the keys.
        values["method"] = _method(values.get("method"), values.get("model", values.get("subfolder")))
        require_fields("key of speculative_config", values, cls)
        return cls(**values)

    @staticmethod
    def keys_without_effect(given: Mapping[str, Any]) -> list[str]:
        return [key for key in given if key in _NO_EFFECT]

    @property
    def keys_of_other_methods(self) -> list[str]:
        """Those that are set, and that this method does not read."""
        assert self.method is not None
        of_any_method = dict.fromkeys(key for keys in _KEYS_OF_METHOD.values() for key in keys)
        unread = [key for key in of_any_method if key not in _KEYS_OF_METHOD[self.method]]
        return [key for key in unread if getattr(self, key) not in (None, *_NGRAM_NAMES)]

    def __post_init__(self) -> None:
        validate(self)
        shortest, longest = self.ngram_sizes
        if shortest > longest:
            raise invalid("prompt_lookup_min", f"at most prompt_lookup_max, which is {longest}", shortest)
        self._check_batch_ranges()
        self._check_synthetic()

    @property
    def ngram_sizes(self) -> tuple[int, int]:
        """The shortest and the longest match. As in vLLM, one that is left out equals the other."""
        shortest = self.prompt_lookup_min or self.prompt_lookup_max or _DEFAULT_NGRAM
        return shortest, self.prompt_lookup_max or shortest

    @property
    def max_draft_tokens(self) -> int:
        """Call it once the draft's default has been filled in."""
        assert self.num_speculative_tokens is not None
        return self.num_speculative_tokens

    @property
    def longest_fixed_length(self) -> int:
        """The largest entry of `num_speculative_tokens_per_batch_size`, or 0 without that table."""
        return max((length for _, _, length in self.num_speculative_tokens_per_batch_size or ()), default=0)

    def describe(self) -> str:
        """One line for the user. Call it once the draft's defaults have been filled in."""
        longest = max(self.draft_lengths)
        tokens = "1 draft token" if longest == 1 else f"{longest} draft tokens"
        chooser = (
            "fixed by batch size" if self.num_speculative_tokens_per_batch_size else "as the engine chooses"
        )
        return f"Speculative decoding: {self.method}, up to {tokens} a step, {chooser}."

    @property
    def draft_falls_behind(self) -> bool:
        """Whether steps that draft nothing skip the draft's cache, which must then catch up.

        A draft model needs a whole pass to write its cache. The other methods need a few small GEMMs.
        """
        return self.method == "draft_model"

    @property
    def draft_lengths(self) -> tuple[int, ...]:
        """The counts of draft tokens that a step may verify, but 0. They are few, as each costs graphs."""
        if self.num_speculative_tokens_per_batch_size:
            lengths = [length for _, _, length in self.num_speculative_tokens_per_batch_size]
        else:
            lengths = [1, 2, 3, 5, 7, 15, self.max_draft_tokens]
        return tuple(sorted({min(length, self.max_draft_tokens) for length in lengths} - {0}))

    def fixed_length(self, batch: int) -> int | None:
        """None if the engine chooses. A batch outside all ranges takes the one below, or else the first."""
        if not self.num_speculative_tokens_per_batch_size:
            return None
        ranges = sorted(self.num_speculative_tokens_per_batch_size)
        reached = [length for first, _, length in ranges if first <= batch] or [ranges[0][2]]
        return min(reached[-1], self.max_draft_tokens)

    @property
    def forced_rates(self) -> list[float] | None:
        """For benchmarks: the share of steps that accept at least 1 draft, at least 2, and so on."""
        if self.synthetic_acceptance_length is None:
            return self.synthetic_acceptance_rates
        accepted = self.synthetic_acceptance_length - 1
        return [min(max(accepted - index, 0), 1) for index in range(self.max_draft_tokens)]

    def _check_batch_ranges(self) -> None:
        ranges = self.num_speculative_tokens_per_batch_size or []
        if ranges and not self.longest_fixed_length:
            raise EightfoldError(
                "num_speculative_tokens_per_batch_size has no drafts at any batch size. "
                "To turn speculation off, leave out speculative_config."
            )
        last_so_far = 0
        for first, last, _ in sorted(ranges):
            if not last_so_far < first <= last:
                raise invalid(
                    "num_speculative_tokens_per_batch_size",
                    "ranges of batch sizes from 1 up that do not overlap",
                    self.num_speculative_tokens_per_batch_size,
                )
            last_so_far = last

    def _check_synthetic(self) -> None:
        length = self.synthetic_acceptance_length
        rates = self.synthetic_acceptance_rates
        given = sum(value is not None for value in (length, rates))
        if given == 1 and self.rejection_sample_method != "synthetic":
            key = "synthetic_acceptance_rates" if length is None else "synthetic_acceptance_length"
            raise EightfoldError(f'To use {key}, add "rejection_sample_method": "synthetic".')
        if given != (1 if self.rejection_sample_method == "synthetic" else 0):
            raise EightfoldError(
                'rejection_sample_method "synthetic" goes with exactly one of synthetic_acceptance_length '
                "and synthetic_acceptance_rates."
            )
        count = self.num_speculative_tokens
        if length and count and length > count + 1:
            wanted = f"at most {count + 1} with {count} draft tokens"
            raise invalid("synthetic_acceptance_length", wanted, length)
        if rates is not None and count and len(rates) != count:
            raise invalid(
                "synthetic_acceptance_rates", f"one rate for each of the {count} draft tokens", rates
            )
        if rates is not None and rates != sorted(rates, reverse=True):
            raise invalid("synthetic_acceptance_rates", "rates that never rise", rates)


def _method(method: object, model: object) -> str | None:
    """Also takes vLLM's other names for the same methods."""
    if method is None:
        if model is None:
            raise EightfoldError(f"speculative_config needs a model, or a method: {', '.join(METHODS)}.")
        return "ngram" if model in _NGRAM_NAMES else None
    name = str(TEXT.check("speculative_config's method", method))
    if name.endswith("_mtp"):
        return "mtp"
    if name in ("ngram_gpu", "[ngram]"):
        return "ngram"
    if name not in METHODS:
        raise EightfoldError(
            f"The speculative method {name[:80]!r} is not supported. The methods are {', '.join(METHODS)}."
        )
    return name
