"""How large a step and a sequence may be."""

from typing import NamedTuple

from eightfold.config.engine_options import DEFAULT_MAX_NUM_SEQS, EngineOptions
from eightfold.console import notice
from eightfold.dispatch import Device
from eightfold.errors import EightfoldError
from eightfold.models.config import ModelConfig

MAX_HALVINGS = 5  # of the default step, which leaves it 256 tokens and 8 sequences

_GPU_TOKENS = 8192
_CPU_TOKENS = 2048
_MAX_VERIFY_TOKENS = 512  # a larger step is bound by arithmetic, so a rejected draft costs as much as a token


class Limits(NamedTuple):
    context: int  # tokens in one sequence
    sequences: int  # in one step
    tokens: int  # in one step
    draft_lengths: tuple[int, ...] = ()  # how many draft tokens a step may verify for each sequence, if any
    prompt_logit_rows: int = 128  # scored at once for prompt logprobs, however few the sequences

    @property
    def spare_slot(self) -> int:
        """Running sequences have the slots below this one. Rows of padding sample in it."""
        return self.sequences

    @property
    def slots(self) -> int:
        return self.spare_slot + 1

    @property
    def max_draft_tokens(self) -> int:
        return max(self.draft_lengths, default=0)

    @property
    def verify_tokens(self) -> int:
        """The maximum number of rows in a step that verifies drafts."""
        if not self.draft_lengths:
            return 0
        return min(self.sequences * (1 + self.max_draft_tokens), self.tokens, _MAX_VERIFY_TOKENS)

    @property
    def logit_rows(self) -> int:
        """The maximum number of rows that the LM head takes at once."""
        return min(max(self.sequences, self.verify_tokens, self.prompt_logit_rows), self.tokens)


def resolve_limits(
    options: EngineOptions, config: ModelConfig, device: Device, draft_lengths: tuple[int, ...] = ()
) -> Limits:
    context = options.max_model_len or config.longest_context
    missing = config.missing_feature
    if missing and not options.max_model_len:
        notice(f"{missing} is not supported, so the context is {context} tokens, not {config.rope.longest}.")
    if context > config.longest_context:
        cause = f"{missing} is not supported" if missing else "Its RoPE covers no more positions"
        raise EightfoldError(
            f"max_model_len is {context}, but this model's limit is {config.longest_context}. {cause}."
        )
    tokens = options.max_num_batched_tokens or (_GPU_TOKENS if device.is_gpu else _CPU_TOKENS)
    sequences = min(options.max_num_seqs or DEFAULT_MAX_NUM_SEQS, tokens)
    return Limits(context, sequences, min(tokens, sequences * context), draft_lengths)


def halve_defaults(limits: Limits, options: EngineOptions, times: int) -> Limits:
    """A GPU's limits with smaller steps, which need less memory. What the user has set stays."""
    if times == 0:
        return limits
    default_sequences = DEFAULT_MAX_NUM_SEQS >> times
    sequences = min(options.max_num_seqs or default_sequences, limits.sequences)
    tokens = options.max_num_batched_tokens or max(_GPU_TOKENS >> times, sequences)
    return limits._replace(
        sequences=sequences,
        tokens=min(tokens, limits.tokens, sequences * limits.context),
        prompt_logit_rows=min(default_sequences, limits.prompt_logit_rows),
    )


def announce_smaller_steps(usual: Limits, limits: Limits) -> None:
    flags = []
    if limits.tokens < usual.tokens:
        flags.append(f"--max-num-batched-tokens is {limits.tokens}")
    if limits.sequences < usual.sequences:
        flags.append(f"--max-num-seqs is {limits.sequences}")
    if flags:
        notice(f"To leave room for the KV cache, {' and '.join(flags)}. Give a value to override that.")
