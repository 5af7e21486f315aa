"""What `LLM.generate` returns. Names and meanings are vLLM's."""

from dataclasses import dataclass, field

from eightfold.config.lora_request import LoRARequest
from eightfold.errors import RequestError


@dataclass
class Logprob:
    logprob: float  # of the model itself: before penalties, bias and temperature
    rank: int  # 1 for the likeliest token
    decoded_token: str | None


Logprobs = dict[int, Logprob]  # at one position, by token id; the token that stands there comes first


@dataclass
class CompletionOutput:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: list[Logprobs] | None = None
    finish_reason: str | None = None  # "stop", "length", "abort" or "error"
    stop_reason: int | str | None = None  # the stop token or string; None for the model's own end token


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[Logprobs | None] | None = None  # None for the first token, which nothing predicts
    num_cached_tokens: int = 0
    error: RequestError | None = None
    lora_request: LoRARequest | None = None

    @property
    def finished(self) -> bool:
        return all(output.finish_reason for output in self.outputs)
