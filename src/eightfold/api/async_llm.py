"""`AsyncLLM`, which streams outputs to asyncio. Names and meanings are vLLM's."""

import asyncio
import os
import uuid
import weakref
from array import array
from collections.abc import AsyncGenerator, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, Self

from eightfold.api.engine_args import EngineArgs, options_of
from eightfold.api.engine_client import DeltaStream, EngineClient
from eightfold.api.frontend import Frontend, one_or_many, require_new_request_id
from eightfold.api.inputs import PromptType
from eightfold.api.messages import Submission
from eightfold.api.outputs import OutputBuilder, RequestOutput
from eightfold.config.lora_request import LoRARequest
from eightfold.config.sampling_params import SamplingParams
from eightfold.engine.delta import Delta
from eightfold.errors import EightfoldError, RequestError


class AsyncLLM:
    """The constructor starts the engine in a process of its own, and blocks until the model has loaded.

    It serves one event loop at a time. As a context manager, it shuts down at the end of the block.
    """

    def __init__(self, engine_args: EngineArgs) -> None:
        engine_options, options = options_of(engine_args)
        options.configure_hub()
        if engine_options.node_rank > 0:  # the first machine takes the requests
            from eightfold.engine.distributed.launch import follow

            follow(engine_options)
            raise SystemExit(0)
        self._client = EngineClient(engine_options)
        self._finalizer = weakref.finalize(self, _close_client, self._client, os.getpid())
        try:
            engine_info = self._client.wait_until_ready()
            self._frontend = Frontend(options, engine_info.load_facts(), engine_info.sampling_defaults)
        except BaseException:
            self._finalizer()
            raise
        self._tokenizer_thread = ThreadPoolExecutor(1)  # one, so that requests keep their order
        self._requests: dict[str, _Request] = {}
        self._loop: asyncio.AbstractEventLoop | None = None

    @classmethod
    def from_engine_args(
        cls, engine_args: EngineArgs, start_engine_loop: bool = True, usage_context: object = None
    ) -> Self:
        """The other arguments have no effect: they are for vLLM's background loop and usage reports."""
        return cls(engine_args)

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams,
        request_id: str,
        lora_request: LoRARequest | None = None,
        *,
        trace_headers: Mapping[str, str] | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields outputs until one is `finished`. A slow reader gets several steps' tokens in one output.

        Raises RequestError if the request cannot be served. Closing the generator, or cancelling its task,
        aborts the request. `trace_headers` has no effect.
        """
        self._attach_to_running_loop()
        self._client.require_alive()
        require_new_request_id(request_id, self._requests)
        request = _Request()
        self._requests[request_id] = request  # before any wait, so that `abort` can find it
        try:
            submission, builder = await asyncio.get_running_loop().run_in_executor(
                self._tokenizer_thread, self._prepare, request_id, prompt, sampling_params, lora_request
            )
            stream = request.start(self._client, submission._replace(priority=priority))
            while not builder.finished:
                for delta in await stream.take():
                    builder.add(delta)
                if builder.finished:  # the caller may reuse the id without ever resuming this generator
                    self._release(request_id, request)
                if output := builder.next_output():
                    yield output
        finally:
            self._release(request_id, request)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """The requests' last outputs have the finish reason "abort". An unknown id is ignored."""
        for each in one_or_many(request_id):
            if each in self._requests:
                self._requests.pop(each).abort()

    def get_tokenizer(self) -> Any:
        return self._frontend.facts.require_tokenizer().backend

    def get_default_sampling_params(self) -> SamplingParams:
        return SamplingParams(**self._frontend.sampling_defaults)

    async def check_health(self) -> None:
        """Raises EightfoldError if the engine has died or was shut down."""
        self._attach_to_running_loop()
        self._client.require_alive()

    @property
    def errored(self) -> bool:
        return self._client.cause_of_death is not None

    @property
    def is_running(self) -> bool:
        return self._finalizer.alive and not self.errored

    def shutdown(self) -> None:
        """Fails the running requests, and ends the engine's process."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _attach_to_running_loop(self) -> None:
        """A program may call `asyncio.run` several times, and each call has a new loop."""
        loop = asyncio.get_running_loop()
        if loop is self._loop or not self._finalizer.alive:
            return
        if self._loop and self._loop.is_running():
            raise EightfoldError("This AsyncLLM is in use by another thread's event loop.")
        self._loop = loop
        self._client.attach()

    def _prepare(
        self, request_id: str, given: object, params: SamplingParams, lora: LoRARequest | None
    ) -> tuple[Submission, OutputBuilder]:
        if not isinstance(lora, LoRARequest | None):  # the engine's process might not be able to unpickle it
            raise RequestError(f"lora_request must be a LoRARequest, not {type(lora).__name__}.")
        settings = self._frontend.check(params)
        prompt, cache_salt = self._frontend.prepare(given, settings)
        params = settings.checked.params
        prompts = [array("i", prompt.token_ids)]
        submission = Submission(prompts, params, lora, prompt.grammar, cache_salt, prompt.syntax)
        return submission, OutputBuilder(request_id, prompt, params, lora, self._frontend.facts.tokenizer)

    def _release(self, request_id: str, request: "_Request") -> None:
        request.withdraw()
        if self._requests.get(request_id) is request:  # a later request may have its id by now
            del self._requests[request_id]


AsyncLLMEngine = AsyncLLM  # its older name


class _Request:
    """One call of `generate`. It can be aborted at any time, even while its prompt is being tokenized."""

    def __init__(self) -> None:
        self._submitted = ExitStack()
        self._stream: DeltaStream | None = None
        self._unfinished_choices: set[int] = set()
        self._aborted = False

    def start(self, client: EngineClient, submission: Submission) -> DeltaStream:
        self._unfinished_choices = set(range(submission.choices))
        self._stream = self._submitted.enter_context(client.submit(submission, on_delta=self._on_delta))
        if self._aborted:
            self.abort()
        return self._stream

    def withdraw(self) -> None:
        """Takes the request out of the engine, if it is still there."""
        self._submitted.close()

    def abort(self) -> None:
        """The engine sends nothing after an abort, so each choice's last delta is made here."""
        self._aborted = True
        self.withdraw()
        if self._stream:
            for choice in sorted(self._unfinished_choices):
                last = Delta(request_id=-1, choice=choice, text="", token_ids=[], finish_reason="abort")
                self._stream.put(last)

    def _on_delta(self, delta: Delta) -> None:
        if delta.finish_reason:
            self._unfinished_choices.discard(delta.choice)


def _close_client(client: EngineClient, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked child leaves the engine to its parent
        client.fail_all("This AsyncLLM has been shut down.")
        client.close()


def random_uuid() -> str:
    """A new request id."""
    return uuid.uuid4().hex
