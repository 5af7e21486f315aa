"""What `LLM` and `LLMEngine` share: an engine in this process, and the adding of a request to it."""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, Self

import torch
from llguidance import LLMatcher

from eightfold.api.frontend import CheckedSettings, Frontend
from eightfold.api.frontend_options import FrontendOptions
from eightfold.api.messages import SchedulerStats
from eightfold.api.metrics import Metric, read_metrics
from eightfold.api.outputs import OutputBuilder
from eightfold.config.engine_options import EngineOptions
from eightfold.config.lora_request import LoRARequest
from eightfold.config.sampling_params import SamplingParams
from eightfold.dispatch import Plan
from eightfold.engine.checked_params import CheckedParams
from eightfold.engine.engine import Engine
from eightfold.engine.forks import require_owner
from eightfold.errors import EightfoldError
from eightfold.text.grammar.compiler import GrammarCompiler


class LocalEngine:
    def __init__(self, engine_options: EngineOptions, options: FrontendOptions) -> None:
        options.configure_hub()
        engine = Engine(engine_options)
        self._engine: Engine | None = engine
        self._options = options
        self._frontend = Frontend(options, engine.facts, engine.spec.sampling_defaults)
        self._model_name = (options.served_model_name or [engine_options.model])[0]
        self._grammar_compiler: GrammarCompiler | None = None
        self._lock = threading.Lock()
        self._owner_pid = os.getpid()
        self._request_ids = count()

    @property
    def plan(self) -> Plan:
        """Print it for a table of the kernel in use for each problem, and why others were set aside."""
        return self._require_engine().plan

    def get_tokenizer(self) -> Any:
        return self._require_engine().facts.require_tokenizer().backend

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without sampling parameters uses: the model's generation_config.json."""
        self._require_engine()
        return SamplingParams(**self._frontend.sampling_defaults)

    def get_metrics(self) -> list[Metric]:
        """The scheduler's gauges and counters, and those of speculative decoding."""
        return read_metrics(self._model_name, SchedulerStats.of(self._require_engine().scheduler))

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

    def _require_engine(self) -> Engine:
        require_owner(self._owner_pid)
        if self._engine is None:
            raise EightfoldError(f"This {type(self).__name__} is closed. Make a new one.")
        return self._engine

    @contextmanager
    def _locked(self) -> Iterator[Engine]:
        require_owner(self._owner_pid)  # before the lock, which a fork may have copied while it was held
        with self._lock:
            yield self._require_engine()

    def _add(
        self,
        engine_id: int,
        request_id: str,
        given: object,
        settings: CheckedSettings,
        lora: LoRARequest | None,
        priority: int,
    ) -> OutputBuilder:
        """Call it with the lock held. Deltas carry `engine_id`, and outputs carry `request_id`."""
        engine = self._require_engine()
        prompt, cache_salt = self._frontend.prepare(given, settings)
        checked = settings.checked
        if prompt.syntax != checked.syntax:  # it depends on whether the prompt opens a thought
            checked = CheckedParams(checked.params, engine.facts, prompt.syntax)
        grammar = self._compile(prompt.grammar) if prompt.grammar else None
        engine.add(
            engine_id,
            prompt.token_ids,
            checked,
            lora=lora,
            grammar=grammar,
            cache_salt=cache_salt,
            priority=priority,
        )
        return OutputBuilder(request_id, prompt, checked.params, lora, engine.facts.tokenizer)

    def _compile(self, grammar: str) -> LLMatcher:
        if self._grammar_compiler is None:
            self._grammar_compiler = GrammarCompiler(self._require_engine().facts)
        return self._grammar_compiler.compile(grammar).result()
