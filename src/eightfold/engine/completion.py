"""One completion on the host: it turns sampled tokens into deltas, and decides when to stop."""

import math
from typing import TYPE_CHECKING

import torch

from eightfold.engine.checked_params import CheckedParams
from eightfold.engine.constraint import Constraint, Grammar
from eightfold.engine.delta import Delta, Prefill
from eightfold.engine.logprobs import LogprobTable
from eightfold.engine.sequence import Sequence
from eightfold.errors import ModelError, RequestError
from eightfold.text.detokenizer import Detokenizer
from eightfold.text.model_facts import ModelFacts
from eightfold.text.parsers.syntax import OutputSyntax

if TYPE_CHECKING:
    from llguidance import LLMatcher


class PromptLogprobs:
    """Collects a prompt's logprobs over the steps of its prefill. The prompt's completions share it."""

    def __init__(self, top: int | None, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._table = None if top is None else LogprobTable(top + 1)

    def add(self, rows: LogprobTable) -> None:
        if any(map(math.isnan, rows.own_logprobs)):
            raise _not_finite(self._dtype)
        if self._table is not None:
            self._table.extend(rows)

    def take(self) -> LogprobTable | None:
        """Returns the table only once, because it can be large."""
        table = self._table
        self._table = None
        return table


class Completion:
    """One of a prompt's `n` outputs."""

    def __init__(
        self,
        request_id: int,
        choice: int,
        sequence: Sequence,
        prompt_logprobs: PromptLogprobs,
        facts: ModelFacts,
        syntax: OutputSyntax,
        dtype: torch.dtype,
    ) -> None:
        self.request_id = request_id
        self.sequence = sequence
        self.prompt_logprobs = prompt_logprobs
        self._choice = choice
        self._dtype = dtype
        self._eos_ids = facts.eos_ids
        self._output_length = 0
        self._sent_characters = 0
        self._sent_prefill = False
        self._detokenizer = None
        if facts.tokenizer and sequence.params.detokenize:
            self._detokenizer = Detokenizer(facts.tokenizer, sequence.token_ids, sequence.params, syntax)

    def check(self, token: int) -> None:
        """Raises RequestError if the sampler had no valid token to give."""
        if token < 0:
            raise _not_finite(self._dtype)
        sequence = self.sequence
        if sequence.constraint:
            too_early_to_stop = self._output_length < sequence.params.min_tokens
            sequence.constraint.accept(token, banned=sequence.stop_ids if too_early_to_stop else frozenset())

    def add(self, token: int, logprobs: LogprobTable | None) -> Delta:
        """Call it when the sequence has gained `token`."""
        self._output_length += 1
        sequence = self.sequence
        params = sequence.params
        is_eos = token in self._eos_ids and not params.ignore_eos
        in_valid_calls = self._detokenizer is not None and self._detokenizer.in_valid_calls
        is_stop_token = is_eos or (token in (params.stop_token_ids or ()) and not in_valid_calls)
        stop_string = None
        if self._detokenizer and (params.include_stop_str_in_output or not is_stop_token):
            stop_string = self._detokenizer.add(token, may_stop=self._output_length > params.min_tokens)

        if stop_string:
            return self._delta([token], logprobs, "stop", stop_string)
        if is_stop_token:
            return self._delta([token], logprobs, "stop", None if is_eos else token)
        if sequence.constraint and sequence.constraint.complete:
            return self._delta([token], logprobs, "stop")
        if len(sequence.token_ids) >= sequence.max_length:
            return self._delta([token], logprobs, "length")
        return self._delta([token], logprobs)

    def fail(self, error: RequestError) -> Delta:
        return self._delta([], None, "error")._replace(error=error)

    def _delta(
        self,
        token_ids: list[int],
        logprobs: LogprobTable | None,
        finish_reason: str | None = None,
        stop_reason: int | str | None = None,
    ) -> Delta:
        text = ""
        if self._detokenizer:
            if finish_reason:
                self._detokenizer.flush(finish_reason)
            all_text = self._detokenizer.text if finish_reason else self._detokenizer.settled_text
            text = all_text[self._sent_characters :]
            self._sent_characters += len(text)
        prefill = None
        if not self._sent_prefill:
            self._sent_prefill = True
            sequence = self.sequence
            prefill = Prefill(
                sequence.admitted or 0.0, sequence.cached_tokens or 0, self.prompt_logprobs.take()
            )
        return Delta(
            self.request_id, self._choice, text, token_ids, logprobs, prefill, finish_reason, stop_reason
        )


def make_completions(
    request_id: int,
    first_choice: int,
    prompt: list[int],
    checked: CheckedParams,
    grammar: "LLMatcher | None",
    facts: ModelFacts,
    dtype: torch.dtype,
) -> list[Completion]:
    """Returns a prompt's `n` completions. Raises RequestError if the model cannot take the prompt."""
    _check_prompt(prompt, facts)
    params = checked.params
    prompt_logprobs = PromptLogprobs(params.prompt_logprobs, dtype)
    own_grammar = None if grammar is None else Grammar(grammar, facts.grammar_vocabulary)
    completions = []
    for index in range(params.n):
        sequence = Sequence(
            list(prompt),
            max_length=min(len(prompt) + (params.max_tokens or facts.context), facts.context),
            params=params,
            seed=None if params.seed is None else params.seed + index,
            stop_ids=facts.eos_ids.union(params.stop_token_ids or ()),
        )
        if grammar is not None or params.allowed_token_ids or params.bad_words:
            sequence.constraint = Constraint(checked.allowed, checked.bad_words, own_grammar)
        if index == 0 and params.prompt_logprobs is not None:
            sequence.prompt_logprobs_left = range(1, len(prompt))
        choice = first_choice + index
        completions.append(
            Completion(request_id, choice, sequence, prompt_logprobs, facts, checked.syntax, dtype)
        )
    return completions


def _not_finite(dtype: torch.dtype) -> ModelError:
    if dtype != torch.float16:  # the others have float32's range
        return ModelError("The model's logits are not finite. The checkpoint is probably damaged.")
    return ModelError(
        "The model's logits are not finite. In float16 an activation may have overflowed: "
        "try --dtype float32, or bfloat16 if the device has it. Otherwise the checkpoint is probably damaged."
    )


def _check_prompt(prompt: list[int], facts: ModelFacts) -> None:
    if not prompt:
        raise RequestError("The prompt is empty.")
    if len(prompt) >= facts.context:
        raise RequestError(
            f"The prompt has {len(prompt)} tokens, which leaves no room for output in a context of "
            f"{facts.context}. Shorten it, or raise max_model_len."
        )
    facts.check_token_ids(prompt, "prompt")
