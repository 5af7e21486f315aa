"""A request while it runs: its sequences, and the output that grows from their tokens."""

import math
from typing import TYPE_CHECKING

from eightfold.api.outputs import CompletionOutput, Logprob, Logprobs, RequestOutput
from eightfold.config.sampling_params import SamplingParams
from eightfold.engine.checked_params import CheckedParams, ModelFacts
from eightfold.engine.constraint import Constraint
from eightfold.engine.logprobs import ScoreTable, TokenScore
from eightfold.engine.sequence import Sequence
from eightfold.errors import ModelError, RequestError
from eightfold.text.detokenizer import Detokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher


class Request:
    """Making one checks it against the model, and raises RequestError if it cannot be served."""

    def __init__(
        self,
        name: str,
        text: str | None,
        token_ids: list[int],
        params: SamplingParams | CheckedParams,
        model: ModelFacts,
        grammar: "LLMatcher | None" = None,
    ) -> None:
        checked = params if isinstance(params, CheckedParams) else CheckedParams(params, model)
        _check_prompt(token_ids, model)
        self.params = params = checked.params
        self.tokenizer = model.tokenizer if params.detokenize else None
        self.output = RequestOutput(name, text, token_ids, [])
        self.completions = [Completion(self, index, model) for index in range(params.n)]
        self.output.outputs = [completion.output for completion in self.completions]
        if grammar is not None or params.allowed_token_ids or params.bad_words:
            for completion in self.completions:
                completion.sequence.constraint = Constraint(checked.allowed, checked.bad_words, grammar)
        self.prompt_scores: ScoreTable | None = None  # from the second token on
        if params.prompt_logprobs is not None:
            self.prompt_scores = ScoreTable(params.prompt_logprobs)
            self.completions[0].sequence.unscored = range(1, len(token_ids))

    def add_prompt_scores(self, scores: list[TokenScore]) -> None:
        table = self.prompt_scores
        assert table is not None
        for score in scores:
            if math.isnan(score.logprob):
                raise _not_finite()
            table.append(self.output.prompt_token_ids[len(table) + 1], score)

    def unpack_logprobs(self) -> None:
        """Puts the scores into the output, in the form that the Python API gives."""
        if self.prompt_scores is not None:
            self.output.prompt_logprobs = [None, *self._unpacked(self.prompt_scores)]
        for completion in self.completions:
            if completion.scores is not None:
                completion.output.logprobs = self._unpacked(completion.scores)

    def _unpacked(self, table: ScoreTable) -> list[Logprobs]:
        spell = self.tokenizer.piece if self.tokenizer else lambda _: None
        return [{token: Logprob(*score, spell(token)) for token, score in found.items()} for found in table]


class Completion:
    """One of a request's `n` answers."""

    def __init__(self, request: Request, index: int, model: ModelFacts) -> None:
        params, prompt = request.params, request.output.prompt_token_ids
        self.request, self._eos_ids = request, model.eos_ids
        self.sequence = Sequence(
            list(prompt),
            max_length=min(len(prompt) + (params.max_tokens or model.context), model.context),
            params=params,
            seed=None if params.seed is None else params.seed + index,
            stop_ids=model.eos_ids.union(params.stop_token_ids or ()),
        )
        self.output = CompletionOutput(index)
        self.scores: ScoreTable | None = None
        if params.logprobs is not None:
            self.scores, self.output.cumulative_logprob = ScoreTable(params.logprobs), 0.0
        self._text = Detokenizer(request.tokenizer, prompt, params) if request.tokenizer else None

    def check(self, token: int) -> None:
        """Raises RequestError if the sampler had no right token to give."""
        if token < 0:
            raise _not_finite()
        if constraint := self.sequence.constraint:
            too_early = len(self.output.token_ids) < self.request.params.min_tokens
            constraint.accept(token, never=self.sequence.stop_ids if too_early else frozenset())

    def add(self, token: int, score: TokenScore | None) -> None:
        """Takes the token that the sequence has just gained, and finishes the output if it ends there."""
        params, output = self.request.params, self.output
        output.token_ids.append(token)
        if self.scores is not None and score is not None:
            self.scores.append(token, score)
            output.cumulative_logprob = (output.cumulative_logprob or 0.0) + score.logprob

        at_eos = token in self._eos_ids and not params.ignore_eos
        at_stop_id = at_eos or token in (params.stop_token_ids or ())
        stop_string = None
        if self._text and (not at_stop_id or params.include_stop_str_in_output):
            stop_string = self._text.add(token, may_stop=len(output.token_ids) > params.min_tokens)
        if at_stop_id or stop_string:
            self.finish("stop", stop_string or (None if at_eos else token))
        elif self.sequence.constraint and self.sequence.constraint.complete:
            self.finish("stop")
        elif len(self.sequence.token_ids) >= self.sequence.max_length:
            self.finish("length")
        elif self._text:
            output.text = self._text.settled_text

    def finish(self, reason: str, stop_reason: int | str | None = None) -> None:
        self.output.finish_reason, self.output.stop_reason = reason, stop_reason
        if self._text:
            self._text.flush()
            self.output.text = self._text.text


def _not_finite() -> ModelError:
    return ModelError(
        "The model's logits are not finite. In float16 an activation may have overflowed: "
        "try --dtype bfloat16 or float32. Otherwise the checkpoint is probably damaged."
    )


def _check_prompt(prompt: list[int], model: ModelFacts) -> None:
    if not prompt:
        raise RequestError("The prompt is empty.")
    if len(prompt) >= model.context:
        raise RequestError(
            f"The prompt has {len(prompt)} tokens, which leaves no room for output in a context of "
            f"{model.context}. Shorten it, or raise max_model_len."
        )
    model.require_known("the prompt", prompt)
