"""The loop: launch the next step, then handle the last one's results while the device is busy."""

import hashlib
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import count
from typing import TYPE_CHECKING

import torch

from eightfold.checkpoint.adapter import Adapter
from eightfold.config.engine_options import EngineOptions
from eightfold.config.lora_request import LoRARequest
from eightfold.config.sampling_params import SamplingParams
from eightfold.dispatch.hardware.cards import announce_device, find_device
from eightfold.engine.checked_params import CheckedParams, ModelFacts
from eightfold.engine.distributed.launch import follow, start_control_plane
from eightfold.engine.forks import register_engine
from eightfold.engine.logprobs import TokenScore
from eightfold.engine.lora_cache import LoraCache
from eightfold.engine.request import Completion, Request
from eightfold.engine.runner.runner import LaunchedStep
from eightfold.engine.runner.sampler import Scores
from eightfold.engine.scheduler import Scheduler
from eightfold.engine.sequence import Sequence
from eightfold.engine.startup.model_spec import read_spec
from eightfold.engine.startup.start import start
from eightfold.errors import RequestError
from eightfold.kernels.attention.kv_cache import PAGE_SIZE
from eightfold.text.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher


class Engine:
    """Not thread-safe: one thread adds requests and calls `step`.

    With a node_rank above 0 there are no requests to take. Making one then serves the first machine's engine
    until that closes, and exits the program.
    """

    def __init__(self, options: EngineOptions) -> None:
        if options.node_rank > 0:
            follow(options)
            raise SystemExit(0)
        register_engine(self)
        self.device = find_device(options.first_device, options.arch)
        announce_device(self.device)
        self.spec = spec = read_spec(options, self.device)
        self.tokenizer = None
        if not options.skip_tokenizer_init:
            self.tokenizer = load_tokenizer(spec.files, spec.config.family, options.tokenizer)
        with self.on_device():
            self._control = start_control_plane(spec, options)
            weakref.finalize(self, self._control.close)
            try:
                self.runner, self.plan, self.limits, pages = start(spec, options, self._control)
            except BaseException as error:
                self._control.abort(error)
                raise
        self.scheduler = Scheduler(
            pages=pages,
            page_size=PAGE_SIZE,
            max_sequences=self.limits.sequences,
            token_budget=self.limits.tokens,
            prefix_caching=options.enable_prefix_caching,
            max_adapters=options.max_loras,
        )
        self._adapters = LoraCache(self.runner.model, options.max_cpu_loras or options.max_loras)
        vocabulary = spec.config.vocabulary
        eos_ids = {*spec.eos_ids, self.tokenizer.eos_id if self.tokenizer else None}
        known = frozenset(token for token in eos_ids if token is not None and 0 <= token < vocabulary)
        self.facts = ModelFacts(vocabulary, self.limits.context, known, self.tokenizer)
        self._numbers = count()
        self._live: dict[Sequence, Completion] = {}
        self._launched: LaunchedStep | None = None

    @contextmanager
    def on_device(self) -> Iterator[None]:
        """Makes the engine's GPU current, and keeps a caller's autocast from changing any dtype."""
        current = torch.cuda.device(self.device.index) if self.device.is_gpu else nullcontext()
        with current, torch.inference_mode(), torch.autocast(self.device.torch.type, enabled=False):
            yield

    @property
    def busy(self) -> bool:
        return bool(self._live) or self._launched is not None

    def check_health(self) -> None:
        """Raises EightfoldError if a rank is lost."""
        self._control.check()

    def close(self) -> None:
        """Ends the other ranks' processes."""
        self._control.close()

    def next_name(self) -> str:
        return str(next(self._numbers))

    def load_adapter(self, lora: LoRARequest) -> Adapter:
        """Reads and checks it, unless that has been done. Raises RequestError if it cannot be served."""
        with self.on_device():
            return self._adapters.get(lora)

    def add(
        self,
        token_ids: list[int],
        params: SamplingParams | CheckedParams,
        text: str | None = None,
        lora: LoRARequest | None = None,
        *,
        grammar: "LLMatcher | None" = None,
        cache_salt: str = "",
    ) -> Request:
        request = Request(self.next_name(), text, token_ids, params, self.facts, grammar)
        salt = hashlib.sha256(cache_salt.encode(errors="surrogatepass")).digest()
        adapter = None if lora is None else self.load_adapter(lora)
        if adapter:
            salt, request.output.lora_request = salt + adapter.digest, lora
        for completion in request.completions:
            completion.sequence.salt, completion.sequence.adapter = salt, adapter
            self._live[completion.sequence] = completion
            self.scheduler.add(completion.sequence)
        return request

    def abort(self, request: Request, error: RequestError | None = None) -> None:
        """Ends a request where it stands and frees its pages."""
        request.output.error = error
        for completion in request.completions:
            if completion.sequence in self._live:
                completion.finish("error" if error else "abort")
                self._retire(completion)

    def step(self) -> list[Request]:
        """Returns the requests whose outputs changed."""
        changed: list[Request] = []

        def catch_up() -> None:
            if last := self._launched:
                self._launched = None
                changed.extend(self._collect(last))

        try:
            with self.on_device(), self._control.watchdog():
                chunks = self.scheduler.schedule()
                launched = self.runner.launch(chunks, catch_up) if chunks else None
                catch_up()
                self._launched = launched
                return changed
        except BaseException as error:
            self._control.abort(error)
            # After Ctrl-C in mid-step, pages may be listed with content that was never written.
            for completion in self._live.values():
                completion.finish("abort")
            self._live, self._launched = {}, None
            self.scheduler.clear()
            raise

    def _collect(self, step: LaunchedStep) -> list[Request]:
        step.wait()
        changed: dict[Request, None] = {}
        for sequence, prompt_scores in step.prompt_scores:
            if completion := self._live.get(sequence):
                try:
                    completion.request.add_prompt_scores(_rows(prompt_scores))
                except RequestError as error:
                    self.abort(completion.request, error)
                changed[completion.request] = None

        tokens = [] if step.tokens is None else step.tokens.tolist()
        scores = {
            row: score for rows, found in step.scores for row, score in zip(rows, _rows(found), strict=True)
        }
        for row, (sequence, token) in enumerate(zip(step.sequences, tokens, strict=True)):
            # A sequence that stopped in the step before was in this one already; that token is dropped.
            if (completion := self._live.get(sequence)) is None:
                continue
            changed[completion.request] = None
            try:
                completion.check(token)
            except RequestError as error:
                self.abort(completion.request, error)
                continue
            self.scheduler.sampled(sequence, token)
            completion.add(token, scores.get(row))
            if completion.output.finish_reason:
                self._retire(completion)
        return list(changed)

    def _retire(self, completion: Completion) -> None:
        del self._live[completion.sequence]
        self.scheduler.remove(completion.sequence)
        if completion.output.index == 0:
            completion.request.output.num_cached_tokens = completion.sequence.reused or 0


def _rows(scores: Scores) -> list[TokenScore]:
    return [TokenScore(*row) for row in zip(*(column.tolist() for column in scores), strict=True)]
