"""What the HTTP process and the engine's say to each other, over a socket pair that only they hold."""

import pickle
from array import array
from typing import Any, BinaryIO, NamedTuple

from eightfold.checkpoint.files import ModelFiles
from eightfold.config.lora_request import LoRARequest
from eightfold.config.sampling_params import SamplingParams
from eightfold.engine.logprobs import ScoreTable

HEADER = 8  # bytes, which hold the length of what follows
CLOSING_SECONDS = 5  # that the engine's process may take to leave, after a hang-up


class Ready(NamedTuple):
    context: int
    vocabulary: int
    pages: int
    page_size: int
    sampling_defaults: dict[str, Any]
    tokenizer: tuple[ModelFiles, str] | None  # the arguments that load it
    plan: dict[str, Any]


class Submission(NamedTuple):
    """One HTTP request. Its choices are numbered through the prompts: `params.n` for each."""

    prompts: "list[array[int]]"
    params: SamplingParams
    lora: LoRARequest | None
    grammar: str | None
    cache_salt: str

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.params.n

    @property
    def prompt_tokens(self) -> int:
        """Over all its choices."""
        return sum(map(len, self.prompts)) * self.params.n


class Start(NamedTuple):
    admitted: float  # by the monotonic clock, which the processes of one machine share
    cached_tokens: int
    prompt_logprobs: ScoreTable | None  # from the second token on. The engine sends each prompt's once


class Delta(NamedTuple):
    """What one choice has gained."""

    choice: int
    start: Start | None  # in its first delta
    text: str
    token_ids: "array[int]"
    logprobs: ScoreTable | None
    finish_reason: str | None
    stop_reason: int | str | None


class Load(NamedTuple):
    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0
    preemptions: int = 0


class Report(NamedTuple):
    """What a step changed, by the submission's number. An error ends its submission."""

    updates: list[tuple[int, Delta | Exception]]
    load: Load


def frame(message: Any) -> bytes:
    body = pickle.dumps(message)
    return len(body).to_bytes(HEADER) + body


def read_frame(file: BinaryIO) -> Any:
    """Raises EOFError if the other side is gone, even in the middle of a frame."""
    return pickle.loads(_read_exactly(file, int.from_bytes(_read_exactly(file, HEADER))))


def _read_exactly(file: BinaryIO, size: int) -> bytes:
    if len(data := file.read(size)) < size:
        raise EOFError
    return data
