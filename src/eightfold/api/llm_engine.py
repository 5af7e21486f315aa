"""`LLMEngine`, for a program that runs the step loop itself. Names and meanings are vLLM's."""

from collections.abc import Iterable, Mapping
from typing import Self

from eightfold.api.engine_args import EngineArgs, options_of
from eightfold.api.frontend import one_or_many, require_new_request_id
from eightfold.api.inputs import PromptType
from eightfold.api.local_engine import LocalEngine
from eightfold.api.outputs import OutputBuilder, RequestOutput
from eightfold.config.lora_request import LoRARequest
from eightfold.config.sampling_params import SamplingParams


class LLMEngine(LocalEngine):
    """Add requests at any time, and call `step` while `has_unfinished_requests`."""

    def __init__(self, engine_args: EngineArgs) -> None:
        super().__init__(*options_of(engine_args))
        # These two hold the same requests: those whose last output has not been returned.
        self._engine_ids: dict[str, int] = {}
        self._builders: dict[int, OutputBuilder] = {}

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs, usage_context: object = None) -> Self:
        """`usage_context` only labels vLLM's usage reports."""
        return cls(engine_args)

    def add_request(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams,
        arrival_time: float | None = None,
        lora_request: LoRARequest | None = None,
        *,
        trace_headers: Mapping[str, str] | None = None,
        priority: int = 0,
    ) -> str:
        """Returns `request_id`, or raises RequestError. `arrival_time` and `trace_headers` have no effect."""
        with self._locked():
            require_new_request_id(request_id, self._engine_ids)
            engine_id = next(self._request_ids)
            settings = self._frontend.check(params)
            self._builders[engine_id] = self._add(
                engine_id, request_id, prompt, settings, lora_request, priority
            )
            self._engine_ids[request_id] = engine_id
        return request_id

    def step(self) -> list[RequestOutput]:
        """Runs one step, and returns an output for each request that gained tokens in the step before.

        If it raises, every request has been dropped, and the engine can take new ones.
        """
        with self._locked() as engine:
            try:
                deltas = engine.step()
            except BaseException:
                self._engine_ids.clear()
                self._builders.clear()
                raise
            changed: dict[int, OutputBuilder] = {}
            for delta in deltas:
                changed[delta.request_id] = self._builders[delta.request_id]
                changed[delta.request_id].add(delta)
            outputs = [output for builder in changed.values() if (output := builder.next_output())]
            for output in outputs:
                if output.finished:
                    del self._builders[self._engine_ids.pop(output.request_id)]
        return outputs

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """The requests get no more outputs. An id that is unknown, or has finished, is ignored."""
        with self._locked() as engine:
            for request_id in one_or_many(request_ids):
                if request_id in self._engine_ids:
                    engine_id = self._engine_ids.pop(request_id)
                    del self._builders[engine_id]
                    engine.abort(engine_id)

    def get_num_unfinished_requests(self) -> int:
        return len(self._builders)

    def has_unfinished_requests(self) -> bool:
        return bool(self._builders)
