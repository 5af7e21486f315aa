"""The Python API."""

import gc
import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import torch

from eightfold.api.outputs import CompletionOutput, RequestOutput
from eightfold.api.prompts import Prompt, read_conversation, read_prompt, tokenizer_of
from eightfold.config.engine_options import EngineOptions
from eightfold.config.lora_request import LoRARequest
from eightfold.config.sampling_params import SamplingParams
from eightfold.console import notice, progress
from eightfold.dispatch import Plan
from eightfold.engine.engine import Engine
from eightfold.engine.forks import require_owner
from eightfold.errors import EightfoldError, RequestError

Params = SamplingParams | Sequence[SamplingParams] | None
Loras = LoRARequest | Sequence[LoRARequest | None] | None


class LLM:
    """A model, loaded and ready to generate. The keywords are the fields of `EngineOptions`.

    As a context manager, it gives its memory back at the end of the block. Threads may share it, but a
    forked child cannot use it.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._engine: Engine | None = Engine(EngineOptions.from_keywords(model=model, **options))
        self._lock = threading.Lock()
        self._owner_pid = os.getpid()

    @property
    def plan(self) -> Plan:
        """Print it for a table of the kernel in use for each problem, and why each other was set aside."""
        return self._open().plan

    def get_tokenizer(self) -> Any:
        return tokenizer_of(self._open()).backend

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without sampling parameters uses: the model's generation_config.json."""
        return SamplingParams(**self._open().spec.sampling_defaults)

    def generate(
        self,
        prompts: Any,
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Loras = None,
    ) -> list[RequestOutput]:
        """Completes one prompt or a list of them: text, or {"prompt_token_ids": [...]}.

        Returns an output for each, in order. A request that cannot be served fails alone: its output has an
        `error`, and the finish reason "error". If every request fails, the first one's error is raised.
        """
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            prompts = [prompts]
        prompts = list(prompts)
        if prompts and all(isinstance(token, int) for token in prompts):
            prompts = [prompts]
        return self._run(prompts, read_prompt, sampling_params, lora_request, use_tqdm)

    def chat(
        self,
        messages: Any,
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Loras = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """`generate` for one conversation (a list of messages) or a list of conversations."""
        if not isinstance(chat_template_kwargs, Mapping | None):
            raise RequestError(
                f"chat_template_kwargs must be a dict, not {type(chat_template_kwargs).__name__}."
            )
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        arguments = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            **(chat_template_kwargs or {}),
        }

        def read(engine: Engine, conversation: Any) -> Prompt:
            return read_conversation(engine, conversation, chat_template, arguments)

        return self._run(
            list(messages) if several else [messages], read, sampling_params, lora_request, use_tqdm
        )

    def close(self) -> None:
        if os.getpid() != self._owner_pid:  # a forked child leaves the engine to its parent
            return
        with self._lock:
            if self._engine:
                self._engine.close()
            self._engine = None
        gc.collect()
        torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        require_owner(self._owner_pid)
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(self) -> Engine:
        require_owner(self._owner_pid)
        if self._engine is None:
            raise EightfoldError("This LLM is closed. Make a new one.")
        return self._engine

    def _run(
        self,
        inputs: list[Any],
        read: Callable[[Engine, Any], Prompt],
        params: Params,
        loras: Loras,
        show_progress: bool,
    ) -> list[RequestOutput]:
        require_owner(self._owner_pid)  # before the lock, which a fork may have copied while it was held
        if params is None:
            params = self.get_default_sampling_params()
        each = _for_each(params, inputs, "sampling parameters"), _for_each(loras, inputs, "LoRA requests")

        with self._lock:
            engine, requests, outputs = self._open(), [], []
            try:
                for given, own_params, lora in zip(inputs, *each, strict=True):
                    try:
                        prompt = read(engine, given)
                        requests.append(engine.add(prompt.token_ids, own_params, prompt.text, lora))
                        outputs.append(requests[-1].output)
                    except RequestError as error:
                        outputs.append(_refused(engine.next_name(), given, error))
                show = show_progress and len(requests) > 1 and sys.stderr.isatty()
                with progress("Generating", len(requests), show=show) as advance:
                    while engine.busy:
                        advance(sum(request.output.finished for request in engine.step()))
            except BaseException:
                for request in requests:
                    engine.abort(request)
                raise

        for request in requests:
            request.unpack_logprobs()
        errors = {index: output.error for index, output in enumerate(outputs) if output.error}
        if errors and len(errors) == len(outputs):
            raise errors[0]
        for index, failure in errors.items():
            notice(f"Request {index} of this call failed: {failure}")
        return outputs


def _for_each(given: Any, inputs: list[Any], what: str) -> Sequence[Any]:
    """One for all the inputs, or one for each."""
    if not isinstance(given, Sequence) or isinstance(given, str):
        return [given] * len(inputs)
    if len(given) != len(inputs):
        raise RequestError(f"There are {len(inputs)} prompts but {len(given)} {what}.")
    return given


def _refused(name: str, given: Any, error: RequestError) -> RequestOutput:
    text = given if isinstance(given, str) else None
    return RequestOutput(name, text, [], [CompletionOutput(0, finish_reason="error")], error=error)
