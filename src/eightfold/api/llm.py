"""`LLM`, which completes a batch of prompts in one call."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from eightfold.api.engine_args import read_options
from eightfold.api.frontend import CheckedSettings
from eightfold.api.local_engine import LocalEngine
from eightfold.api.outputs import CompletionOutput, OutputBuilder, RequestOutput
from eightfold.config import vllm_flags
from eightfold.config.lora_request import LoRARequest
from eightfold.config.sampling_params import SamplingParams
from eightfold.console import notice, progress
from eightfold.engine.engine import Engine
from eightfold.errors import RequestError
from eightfold.text.chat import Conversation

Params = SamplingParams | Sequence[SamplingParams] | None
Loras = LoRARequest | Sequence[LoRARequest | None] | None


class LLM(LocalEngine):
    """A model, loaded and ready to generate. The keywords are those of `EngineArgs`.

    As a context manager, it gives its memory back at the end of the block. Threads may share it, but a
    forked child cannot use it.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(*read_options({"model": model, **options}))

    def generate(
        self,
        prompts: Any,
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Loras = None,
        priority: int | Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Completes one prompt or a list of them: text, or {"prompt_token_ids": [...]}.

        Returns an output for each, in order. A request that cannot be served fails alone: its output has an
        `error`, and the finish reason "error". If every request fails, the first one's error is raised.
        """
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            prompts = [prompts]
        prompts = list(prompts)
        if prompts and all(isinstance(token, int) for token in prompts):  # one prompt's token ids
            prompts = [prompts]
        return self._run(prompts, sampling_params, lora_request, use_tqdm, priority)

    def chat(
        self,
        messages: Any,
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Loras = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """`generate` for one conversation (a list of messages) or a list of conversations."""
        if chat_template_content_format != "auto":
            vllm_flags.warn_or_reject("--chat-template-content-format", [chat_template_content_format])
        if not isinstance(chat_template_kwargs, Mapping | None):
            raise RequestError(
                f"chat_template_kwargs must be a dict, not {type(chat_template_kwargs).__name__}."
            )
        template_kwargs = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            **(chat_template_kwargs or {}),
        }
        is_batch = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        batch = messages if is_batch else [messages]
        template = chat_template or self._options.chat_template
        conversations = [Conversation(each, template, template_kwargs) for each in batch]
        return self._run(conversations, sampling_params, lora_request, use_tqdm)

    def _run(
        self,
        inputs: list[Any],
        params: Params,
        loras: Loras,
        show_progress: bool,
        priorities: int | Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        if params is None:
            params = self.get_default_sampling_params()
        all_params = _one_for_each(params, inputs, "sampling parameters")
        all_loras = _one_for_each(loras, inputs, "LoRA requests")
        all_priorities = _one_for_each(0 if priorities is None else priorities, inputs, "priorities")

        results: list[OutputBuilder | RequestOutput] = []
        builders: dict[int, OutputBuilder] = {}
        checked: dict[int, CheckedSettings] = {}  # by the `id` of the parameters, which prompts often share
        with self._locked() as engine:
            try:
                for given, own_params, lora, priority in zip(
                    inputs, all_params, all_loras, all_priorities, strict=True
                ):
                    request_id = next(self._request_ids)
                    try:
                        if id(own_params) not in checked:
                            checked[id(own_params)] = self._frontend.check(own_params)
                        builder = self._add(
                            request_id, str(request_id), given, checked[id(own_params)], lora, priority
                        )
                    except RequestError as error:
                        results.append(_failed_output(request_id, given, error))
                        continue
                    builders[request_id] = builder
                    results.append(builder)
                _run_to_completion(engine, builders, show_progress)
            except BaseException:
                for request_id in engine.unfinished_requests():
                    engine.abort(request_id)
                raise

        outputs = [
            result.cumulative_output() if isinstance(result, OutputBuilder) else result for result in results
        ]
        errors = {index: output.error for index, output in enumerate(outputs) if output.error}
        if errors and len(errors) == len(outputs):
            raise errors[0]
        for index, failure in errors.items():
            notice(f"Request {index} of this call failed: {failure}")
        return outputs


def _run_to_completion(engine: Engine, builders: dict[int, OutputBuilder], show_progress: bool) -> None:
    show = show_progress and len(builders) > 1 and sys.stderr.isatty()
    with progress("Generating", len(builders), show=show) as advance:
        for delta in engine.run():
            builder = builders[delta.request_id]
            builder.add(delta)
            if delta.finish_reason and builder.finished:
                advance(1)


def _one_for_each(given: Any, inputs: list[Any], what: str) -> Sequence[Any]:
    """`given` is one value for all the inputs, or a list with a value for each."""
    if not isinstance(given, Sequence) or isinstance(given, str):
        return [given] * len(inputs)
    if len(given) != len(inputs):
        raise RequestError(f"There are {len(inputs)} prompts but {len(given)} {what}.")
    return given


def _failed_output(request_id: int, given: object, error: RequestError) -> RequestOutput:
    text = given if isinstance(given, str) else None
    outputs = [CompletionOutput(0, finish_reason="error")]
    return RequestOutput(str(request_id), text, [], prompt_logprobs=None, outputs=outputs, error=error)
