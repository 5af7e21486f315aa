"""The Python API."""

import gc
import operator
import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any, Self

import torch
from llguidance import LLMatcher

from eightfold.api.messages import SchedulerStats
from eightfold.api.metrics import Metric, read_metrics
from eightfold.api.outputs import CompletionOutput, OutputBuilder, RequestOutput
from eightfold.config.engine_options import EngineOptions
from eightfold.config.lora_request import LoRARequest
from eightfold.config.sampling_params import SamplingParams
from eightfold.console import notice, progress
from eightfold.dispatch import Plan
from eightfold.engine.checked_params import CheckedParams
from eightfold.engine.engine import Engine
from eightfold.engine.forks import require_owner
from eightfold.errors import EightfoldError, RequestError
from eightfold.text.chat import Conversation
from eightfold.text.grammar.compiler import GrammarCompiler
from eightfold.text.grammar.content import structured_output_rule
from eightfold.text.grammar.output import OutputFormat
from eightfold.text.model_facts import ModelFacts
from eightfold.text.prepare import Prompt, prepare

Params = SamplingParams | Sequence[SamplingParams] | None
Loras = LoRARequest | Sequence[LoRARequest | None] | None


class LLM:
    """A model, loaded and ready to generate. The keywords are the fields of `EngineOptions`.

    As a context manager, it gives its memory back at the end of the block. Threads may share it, but a
    forked child cannot use it.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._engine: Engine | None = Engine(EngineOptions.from_keywords(model=model, **options))
        self._model = os.fspath(model)
        self._grammar_compiler: GrammarCompiler | None = None
        self._lock = threading.Lock()
        self._owner_pid = os.getpid()
        self._request_ids = count()

    @property
    def plan(self) -> Plan:
        """Print it for a table of the kernel in use for each problem, and why others were set aside."""
        return self._open().plan

    def get_tokenizer(self) -> Any:
        return self._open().facts.require_tokenizer().backend

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without sampling parameters uses: the model's generation_config.json."""
        return SamplingParams(**self._open().spec.sampling_defaults)

    def get_metrics(self) -> list[Metric]:
        """The scheduler's gauges and counters, and those of speculative decoding."""
        return read_metrics(self._model, SchedulerStats.of(self._open().scheduler))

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
        return self._run(prompts, _prepare_prompt, sampling_params, lora_request, use_tqdm)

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
        template_kwargs = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            **(chat_template_kwargs or {}),
        }
        is_batch = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        batch = messages if is_batch else [messages]
        conversations = [Conversation(each, chat_template, template_kwargs) for each in batch]
        return self._run(conversations, prepare, sampling_params, lora_request, use_tqdm)

    def close(self) -> None:
        if os.getpid() != self._owner_pid:  # a forked child leaves the engine to its parent
            return
        with self._lock:
            if self._engine:
                self._engine.close()
            self._engine = None
            self._grammar_compiler = None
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
        to_prompt: Callable[..., Prompt],
        params: Params,
        loras: Loras,
        show_progress: bool,
    ) -> list[RequestOutput]:
        require_owner(self._owner_pid)  # before the lock, which a fork may have copied while it was held
        if params is None:
            params = self.get_default_sampling_params()
        all_params = _one_for_each(params, inputs, "sampling parameters")
        all_loras = _one_for_each(loras, inputs, "LoRA requests")

        outputs = []
        builders: dict[int, OutputBuilder] = {}
        formats: dict[int, OutputFormat | None] = {}  # prompts often share their parameters
        with self._lock:
            engine = self._open()
            try:
                for given, own_params, lora in zip(inputs, all_params, all_loras, strict=True):
                    request_id = next(self._request_ids)
                    try:
                        checked = CheckedParams(own_params, engine.facts)
                        if id(own_params) not in formats:
                            formats[id(own_params)] = _output_format(checked.params)
                        prompt = to_prompt(engine.facts, given, output_format=formats[id(own_params)])
                        grammar = self._compile(prompt.grammar) if prompt.grammar else None
                        engine.add(request_id, prompt.token_ids, checked, lora=lora, grammar=grammar)
                    except RequestError as error:
                        outputs.append(_failed_output(request_id, given, error))
                        continue
                    builder = OutputBuilder(request_id, prompt, checked.params, lora, engine.facts.tokenizer)
                    builders[request_id] = builder
                    outputs.append(builder.output)
                _run_to_completion(engine, builders, show_progress)
            except BaseException:
                for request_id in engine.unfinished_requests():
                    engine.abort(request_id)
                raise

        for builder in builders.values():
            builder.finish()
        errors = {index: output.error for index, output in enumerate(outputs) if output.error}
        if errors and len(errors) == len(outputs):
            raise errors[0]
        for index, failure in errors.items():
            notice(f"Request {index} of this call failed: {failure}")
        return outputs

    def _compile(self, grammar: str) -> LLMatcher:
        if self._grammar_compiler is None:
            self._grammar_compiler = GrammarCompiler(self._open().facts)
        return self._grammar_compiler.compile(grammar).result()


def _output_format(params: SamplingParams) -> OutputFormat | None:
    if params.structured_outputs is None:
        return None
    return OutputFormat(structured_output_rule(params.structured_outputs))


def _run_to_completion(engine: Engine, builders: dict[int, OutputBuilder], show_progress: bool) -> None:
    show = show_progress and len(builders) > 1 and sys.stderr.isatty()
    with progress("Generating", len(builders), show=show) as advance:
        for delta in engine.run():
            builder = builders[delta.request_id]
            builder.add(delta)
            if delta.finish_reason and builder.output.finished:
                advance(1)


def _prepare_prompt(facts: ModelFacts, prompt: object, output_format: OutputFormat | None) -> Prompt:
    """Takes text, a list of token ids, {"prompt": text} or {"prompt_token_ids": ids}."""
    prepare_source = partial(prepare, facts, output_format=output_format)
    if isinstance(prompt, Mapping):
        unknown = prompt.keys() - {"prompt", "prompt_token_ids"}
        if unknown:
            raise RequestError(f"A prompt's keys are prompt and prompt_token_ids, not {unknown.pop()!r}.")
        if "prompt_token_ids" in prompt:
            prepared = prepare_source(_as_integers(prompt["prompt_token_ids"]))
            return prepared._replace(text=prompt.get("prompt"))
        prompt = prompt.get("prompt")
    if isinstance(prompt, str):
        return prepare_source(prompt)
    if isinstance(prompt, list | tuple):
        return prepare_source(_as_integers(prompt))
    raise RequestError(f"A prompt must be text or {{'prompt_token_ids': [...]}}, not {repr(prompt)[:80]}.")


def _as_integers(token_ids: Any) -> list[int]:
    try:
        return list(map(operator.index, token_ids))
    except TypeError as error:
        raise RequestError(
            f"prompt_token_ids must be a list of integers, not {repr(token_ids)[:80]}."
        ) from error


def _one_for_each(given: Any, inputs: list[Any], what: str) -> Sequence[Any]:
    """`given` is one value for all the inputs, or a list with a value for each."""
    if not isinstance(given, Sequence) or isinstance(given, str):
        return [given] * len(inputs)
    if len(given) != len(inputs):
        raise RequestError(f"There are {len(inputs)} prompts but {len(given)} {what}.")
    return given


def _failed_output(request_id: int, given: object, error: RequestError) -> RequestOutput:
    text = given if isinstance(given, str) else None
    return RequestOutput(str(request_id), text, [], [CompletionOutput(0, finish_reason="error")], error=error)
