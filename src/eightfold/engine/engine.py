"""The engine takes prompts and returns deltas. Each step is launched before the previous one is read."""

import hashlib
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

import torch

from eightfold.checkpoint.adapter import Adapter
from eightfold.config.engine_options import EngineOptions
from eightfold.config.lora_request import LoRARequest
from eightfold.config.rules import integer
from eightfold.config.sampling_params import SamplingParams
from eightfold.console import notice
from eightfold.dispatch.hardware.cards import announce_device, find_device
from eightfold.engine.checked_params import CheckedParams
from eightfold.engine.completion import Completion, make_completions
from eightfold.engine.delta import Delta
from eightfold.engine.distributed.launch import follow, start_control_plane
from eightfold.engine.forks import register_engine
from eightfold.engine.kv_cache.manager import CacheManager
from eightfold.engine.lora_cache import LoraCache
from eightfold.engine.runner.results import LaunchedStep, Output
from eightfold.engine.scheduler import Scheduler
from eightfold.engine.sequence import Sequence
from eightfold.engine.speculative.policy import DraftPolicy
from eightfold.engine.startup.preflight import require_no_blockers
from eightfold.engine.startup.start import start
from eightfold.errors import RequestError
from eightfold.kernels.attention.kv_cache import PAGE_SIZE
from eightfold.text.model_facts import ModelFacts

if TYPE_CHECKING:
    from llguidance import LLMatcher

_PRIORITY = integer(-(2**63), 2**63 - 1)


class Engine:
    """Not thread-safe: one thread adds requests and calls `step`.

    A machine whose node_rank is above 0 takes no requests. There, the constructor runs that machine's ranks
    until the first machine's engine closes, and then exits the program.

    Replicas differ in `random_stream`, or they would all draw the same samples for requests without a seed.
    `on_trials_done` is called once the verdicts are in the cache, before the weights load.
    """

    def __init__(
        self,
        options: EngineOptions,
        random_stream: int = 0,
        on_trials_done: Callable[[], object] | None = None,
    ) -> None:
        if options.data_parallel_size > 1:
            options = _first_replica_only(options)
        if options.node_rank > 0:
            follow(options)
            raise SystemExit(0)
        register_engine(self)
        self.device = find_device(options.first_device, options.arch)
        spec, tokenizer = require_no_blockers(options, self.device)
        self.spec = spec
        announce_device(self.device)
        with self.on_device():
            self._control = start_control_plane(spec, options)
            weakref.finalize(self, self._control.close)
            try:
                self.runner, self.plan, self.limits = start(
                    spec, options, self._control, random_stream, on_trials_done
                )
            except BaseException as error:
                self._control.abort(error)
                raise
        cache = CacheManager(
            self.runner.pages,
            page_size=PAGE_SIZE,
            token_budget=self.limits.tokens,
            prefix_caching=options.enable_prefix_caching,
        )
        draft_policy = None
        if spec.draft:
            shapes = self.runner.shapes
            draft_policy = DraftPolicy(
                spec.draft.config, shapes.largest_verified_batches, shapes.pad_batch, self.limits.context
            )
        self.scheduler = Scheduler(
            cache,
            max_sequences=self.limits.sequences,
            token_budget=self.limits.tokens,
            max_adapters=options.max_loras,
            draft_policy=draft_policy,
        )
        self._scheduling_policy = options.scheduling_policy
        self.adapters = LoraCache(self.runner.model, options.max_cpu_loras or options.max_loras)
        vocabulary = spec.config.vocabulary
        named_eos_ids = spec.eos_ids | (tokenizer.eos_ids if tokenizer else set())
        eos_ids = frozenset(token for token in named_eos_ids if 0 <= token < vocabulary)
        self.facts = ModelFacts(vocabulary, self.limits.context, eos_ids, tokenizer)
        # These two hold the same completions: those that have not finished.
        self._by_sequence: dict[Sequence, Completion] = {}
        self._by_request: dict[int, list[Completion]] = {}
        self._launched: LaunchedStep | None = None

    @contextmanager
    def on_device(self) -> Iterator[None]:
        """Makes the engine's GPU current, and keeps a caller's autocast from changing any dtype."""
        current = torch.cuda.device(self.device.index) if self.device.is_gpu else nullcontext()
        with current, torch.inference_mode(), torch.autocast(self.device.torch.type, enabled=False):
            yield

    @property
    def busy(self) -> bool:
        return bool(self._by_sequence) or self._launched is not None

    def unfinished_requests(self) -> list[int]:
        return list(self._by_request)

    def check_health(self) -> None:
        """Raises EightfoldError if a tensor-parallel rank is lost."""
        self._control.check()

    def close(self) -> None:
        """Ends the other ranks' processes."""
        self._control.close()

    def load_adapter(self, lora: LoRARequest) -> Adapter:
        """Reads and checks the adapter, unless it is cached. Raises RequestError if it cannot be served."""
        with self.on_device():
            return self.adapters.get(lora)

    def add(
        self,
        request_id: int,
        prompt: list[int],
        params: SamplingParams | CheckedParams,
        *,
        lora: LoRARequest | None = None,
        grammar: "LLMatcher | None" = None,
        cache_salt: str = "",
        first_choice: int = 0,
        priority: int = 0,
    ) -> None:
        """Queues a prompt's `n` completions. Raises RequestError if they cannot be served.

        Several prompts may be added under one id, and then fail or are aborted together. `first_choice` is
        the index that this prompt's first completion has in the deltas.
        """
        priority = _PRIORITY.check("priority", priority, RequestError)
        if priority and self._scheduling_policy != "priority":
            message = (
                'A priority other than 0 needs --scheduling-policy priority (scheduling_policy="priority").'
            )
            raise RequestError(message, "priority")
        if not isinstance(params, CheckedParams):
            params = CheckedParams(params, self.facts)
        completions = make_completions(
            request_id, first_choice, prompt, params, grammar, self.facts, self.spec.dtype
        )
        salt = hashlib.sha256(cache_salt.encode(errors="surrogatepass")).digest()
        adapter = None
        if lora is not None:
            adapter = self.load_adapter(lora)
            salt += adapter.digest
        for completion in completions:
            sequence = completion.sequence
            sequence.salt = salt
            sequence.adapter = adapter
            sequence.priority = priority
            self._by_sequence[sequence] = completion
            self._by_request.setdefault(request_id, []).append(completion)
            self.scheduler.add(sequence)

    def abort(self, request_id: int) -> None:
        """Stops a request and frees its pages. It gets no more deltas. An unknown id is ignored."""
        for completion in list(self._by_request.get(request_id, ())):
            self._remove(completion)

    def run(self) -> Iterator[Delta]:
        """Steps until every request has finished."""
        while self.busy:
            yield from self.step()

    def step(self) -> list[Delta]:
        """Launches the next step, and returns the deltas of the previous one.

        In this order, the host's work on one step overlaps the device's work on the next. If it raises,
        every request has been dropped, and the engine can take new ones.
        """
        try:
            with self.on_device(), self._control.watchdog():
                chunks = self.scheduler.schedule()
                if not chunks:
                    return self._read_launched_step()
                self.runner.forward(chunks)
                if any(chunk.sequence.constraint and chunk.samples for chunk in chunks):
                    # A constraint's mask depends on the previous token. The forward pass is queued
                    # already, and keeps the device busy while the host reads that token.
                    deltas = self._read_launched_step()
                    launched = self.runner.sample(chunks)
                else:
                    launched = self.runner.sample(chunks)
                    deltas = self._read_launched_step()
                self._launched = launched
                return deltas
        except BaseException as error:
            self._control.abort(error)
            self._by_sequence.clear()
            self._by_request.clear()
            self._launched = None
            # After Ctrl-C in mid-step, the prefix cache may list pages that were never written.
            self.scheduler.clear()
            raise

    def _read_launched_step(self) -> list[Delta]:
        step = self._launched
        if step is None:
            return []
        self._launched = None
        results = step.read()
        deltas = []
        for sequence, rows in results.prompt_logprobs:
            completion = self._by_sequence.get(sequence)
            if completion is None:
                continue
            try:
                completion.prompt_logprobs.add(rows)
            except RequestError as error:
                deltas += self._fail(completion.request_id, error)

        for output in results.outputs:
            completion = self._by_sequence.get(output.sequence)
            if completion is None:  # it ended after this step was launched, so its tokens are dropped
                continue
            if step.num_draft_tokens:
                self.scheduler.verified(
                    output.sequence, step.num_draft_tokens, output.proposed, len(output.tokens) - 1
                )
            deltas += self._add_tokens(completion, output)
        return deltas

    def _add_tokens(self, completion: Completion, output: Output) -> list[Delta]:
        """A delta for each token, up to the one that ends the completion."""
        deltas: list[Delta] = []
        for token, logprobs in zip(output.tokens, output.logprobs, strict=True):
            try:
                completion.check(token)
            except RequestError as error:
                return deltas + self._fail(completion.request_id, error)
            self.scheduler.sampled(output.sequence, token)
            deltas.append(completion.add(token, logprobs))
            if deltas[-1].finish_reason:
                self._remove(completion)
                break
        return deltas

    def _fail(self, request_id: int, error: RequestError) -> list[Delta]:
        deltas = [completion.fail(error) for completion in self._by_request[request_id]]
        self.abort(request_id)
        return deltas

    def _remove(self, completion: Completion) -> None:
        del self._by_sequence[completion.sequence]
        self.scheduler.remove(completion.sequence)
        unfinished = self._by_request[completion.request_id]
        unfinished.remove(completion)
        if not unfinished:
            del self._by_request[completion.request_id]


def _first_replica_only(options: EngineOptions) -> EngineOptions:
    notice(
        f"data_parallel_size={options.data_parallel_size} has no effect here: one engine runs, on the first "
        "replica's devices. `eightfold serve` and AsyncLLM run replicas. To put this engine on more GPUs, "
        "use tensor_parallel_size."
    )
    return options.for_one_replica(options.device.split(",")[: options.tensor_parallel_size])
