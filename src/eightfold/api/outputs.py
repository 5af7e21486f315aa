"""What `LLM`, `LLMEngine` and `AsyncLLM` return. Names and meanings are vLLM's."""

from dataclasses import dataclass, field

from eightfold.config.lora_request import LoRARequest
from eightfold.config.sampling_params import RequestOutputKind, SamplingParams
from eightfold.engine.delta import Delta
from eightfold.engine.logprobs import LogprobTable, TokenLogprobs
from eightfold.text.prepare import Prompt
from eightfold.text.tokenizer import Tokenizer


@dataclass
class CompletionOutput:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: list[TokenLogprobs] | None = None
    finish_reason: str | None = None  # "stop", "length", "abort" or "error"
    stop_reason: int | str | None = None  # the stop token or string; None for the model's own end token

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    # Its first entry is None, since nothing predicts the first token.
    prompt_logprobs: list[TokenLogprobs | None] | None
    outputs: list[CompletionOutput]
    finished: bool = True
    metrics: None = None  # vLLM's timings of the request, which its callers expect may be missing
    lora_request: LoRARequest | None = None
    num_cached_tokens: int = 0
    error: Exception | None = None


class OutputBuilder:
    """Adds up one prompt's deltas. An output that it has returned never changes afterwards."""

    def __init__(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams,
        lora: LoRARequest | None,
        tokenizer: Tokenizer | None,
    ) -> None:
        self._request_id = request_id
        self._prompt = prompt
        self._params = params
        self._lora = lora
        self._tokenizer = tokenizer if params.detokenize else None
        self._choices = [_Choice(index) for index in range(params.n)]
        self._unfinished = params.n
        self._changed: set[int] = set()  # choices with a delta that no output has shown yet
        self._cached_tokens = 0
        self._error: Exception | None = None
        self._packed_prompt_logprobs: LogprobTable | None = None
        self._prompt_logprobs: list[TokenLogprobs | None] | None = None

    @property
    def finished(self) -> bool:
        return not self._unfinished

    def add(self, delta: Delta) -> None:
        self._choices[delta.choice].add(delta)
        self._changed.add(delta.choice)
        if delta.prefill:
            if delta.choice == 0:
                self._cached_tokens = delta.prefill.cached_tokens
            if delta.prefill.prompt_logprobs is not None and self._prompt_logprobs is None:
                self._packed_prompt_logprobs = delta.prefill.prompt_logprobs
        if delta.finish_reason:
            self._unfinished -= 1
            self._error = delta.error

    def cumulative_output(self) -> RequestOutput:
        """All that has been added so far."""
        self._unpack_prompt_logprobs()
        outputs = [self._completion(choice) for choice in self._choices]
        return self._output(outputs, self._prompt_logprobs)

    def next_output(self) -> RequestOutput | None:
        """What the request's `output_kind` asks for, after some deltas have been added."""
        kind = self._params.output_kind
        if kind is RequestOutputKind.DELTA:
            return self._delta_output()
        if kind is RequestOutputKind.FINAL_ONLY and not self.finished:
            return None
        return self.cumulative_output()

    def _delta_output(self) -> RequestOutput:
        """Lists only the choices that have changed. The prompt's logprobs are given once."""
        has_new_prompt_logprobs = self._unpack_prompt_logprobs()
        outputs = []
        for index in sorted(self._changed):
            outputs.append(self._completion(self._choices[index]))
            self._choices[index].forget_tokens()
        self._changed.clear()
        return self._output(outputs, self._prompt_logprobs if has_new_prompt_logprobs else None)

    def _output(
        self, outputs: list[CompletionOutput], prompt_logprobs: list[TokenLogprobs | None] | None
    ) -> RequestOutput:
        return RequestOutput(
            self._request_id,
            self._prompt.text,
            self._prompt.token_ids,
            prompt_logprobs,
            outputs,
            self.finished,
            lora_request=self._lora,
            num_cached_tokens=self._cached_tokens,
            error=self._error,
        )

    def _completion(self, choice: "_Choice") -> CompletionOutput:
        if choice.packed_logprobs:
            choice.logprobs += self._unpack(choice.packed_logprobs)
            choice.cumulative_logprob += sum(choice.packed_logprobs.own_logprobs)
            choice.packed_logprobs = None
        has_logprobs = self._params.logprobs is not None
        return CompletionOutput(
            choice.index,
            choice.text,
            list(choice.token_ids),
            choice.cumulative_logprob if has_logprobs else None,
            list(choice.logprobs) if has_logprobs else None,
            choice.finish_reason,
            choice.stop_reason,
        )

    def _unpack_prompt_logprobs(self) -> bool:
        """Returns whether there were any to unpack."""
        if self._packed_prompt_logprobs is None:
            return False
        self._prompt_logprobs = [None, *self._unpack(self._packed_prompt_logprobs)]
        self._packed_prompt_logprobs = None
        return True

    def _unpack(self, table: LogprobTable) -> list[TokenLogprobs]:
        positions = list(table)
        if self._tokenizer:
            for position in positions:
                for token, logprob in position.items():
                    logprob.decoded_token = self._tokenizer.piece(token)
        return positions


@dataclass
class _Choice:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    # Logprobs stay packed until an output needs them, because unpacking them would delay the steps.
    packed_logprobs: LogprobTable | None = None
    cumulative_logprob: float = 0.0
    finish_reason: str | None = None
    stop_reason: int | str | None = None

    def add(self, delta: Delta) -> None:
        self.text += delta.text
        self.token_ids += delta.token_ids
        if delta.logprobs and self.packed_logprobs:
            self.packed_logprobs.extend(delta.logprobs)
        elif delta.logprobs:
            self.packed_logprobs = delta.logprobs
        self.finish_reason = delta.finish_reason
        self.stop_reason = delta.stop_reason

    def forget_tokens(self) -> None:
        self.text = ""
        self.token_ids = []
        self.logprobs = []
