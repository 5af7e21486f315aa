"""What `LLM.generate` returns. Names and meanings are vLLM's."""

from dataclasses import dataclass, field

from eightfold.config.lora_request import LoRARequest
from eightfold.config.sampling_params import SamplingParams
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
    finish_reason: str | None = None  # "stop", "length" or "error"
    stop_reason: int | str | None = None  # the stop token or string; None for the model's own end token


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    # Its first entry is None, since nothing predicts the first token.
    prompt_logprobs: list[TokenLogprobs | None] | None = None
    num_cached_tokens: int = 0
    error: Exception | None = None
    lora_request: LoRARequest | None = None

    @property
    def finished(self) -> bool:
        return all(output.finish_reason for output in self.outputs)


class OutputBuilder:
    """Adds up one prompt's deltas in `output`."""

    def __init__(
        self,
        request_id: int,
        prompt: Prompt,
        params: SamplingParams,
        lora: LoRARequest | None,
        tokenizer: Tokenizer | None,
    ) -> None:
        completions = [CompletionOutput(index) for index in range(params.n)]
        if params.logprobs is not None:
            for completion in completions:
                completion.logprobs = []
                completion.cumulative_logprob = 0.0
        self.output = RequestOutput(
            str(request_id), prompt.text, prompt.token_ids, completions, lora_request=lora
        )
        self._tokenizer = tokenizer if params.detokenize else None
        # Logprobs stay packed until `finish`, because unpacking them would delay the steps.
        self._logprobs: dict[int, LogprobTable] = {}  # by choice
        self._prompt_logprobs: LogprobTable | None = None

    def add(self, delta: Delta) -> None:
        completion = self.output.outputs[delta.choice]
        completion.text += delta.text
        completion.token_ids += delta.token_ids
        if delta.logprobs:
            if delta.choice in self._logprobs:
                self._logprobs[delta.choice].extend(delta.logprobs)
            else:
                self._logprobs[delta.choice] = delta.logprobs
        if delta.prefill:
            if delta.choice == 0:
                self.output.num_cached_tokens = delta.prefill.cached_tokens
            if delta.prefill.prompt_logprobs is not None:
                self._prompt_logprobs = delta.prefill.prompt_logprobs
        if delta.finish_reason:
            completion.finish_reason = delta.finish_reason
            completion.stop_reason = delta.stop_reason
            self.output.error = delta.error

    def finish(self) -> None:
        """Unpacks the logprobs."""
        if self._prompt_logprobs is not None:
            self.output.prompt_logprobs = [None, *self._unpack(self._prompt_logprobs)]
        for choice, table in self._logprobs.items():
            completion = self.output.outputs[choice]
            completion.logprobs = self._unpack(table)
            completion.cumulative_logprob = sum(table.own_logprobs)

    def _unpack(self, table: LogprobTable) -> list[TokenLogprobs]:
        positions = list(table)
        if self._tokenizer:
            for position in positions:
                for token, logprob in position.items():
                    logprob.decoded_token = self._tokenizer.piece(token)
        return positions
