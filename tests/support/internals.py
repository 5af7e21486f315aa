"""What tests may ask about the inside of an `LLM`. When the engine changes, only this file has to follow."""

from eightfold.engine import engine
from eightfold.engine.distributed.launch import _start_leader


def run_collectives_on_one_rank(monkeypatch):
    """The next `LLM` starts as a rank among others would, so that one GPU is enough to test NCCL."""
    monkeypatch.setattr(engine, "start_control_plane", _start_leader)


def engine_of(llm):
    """For a test that drives the engine a step at a time."""
    return llm._engine


def runner_of(llm):
    return engine_of(llm).runner


def model_of(llm):
    return runner_of(llm).model


def scheduler_of(llm):
    return engine_of(llm).scheduler


def group_of(llm):
    """The ranks, with their collectives."""
    return model_of(llm).group


def kv_caches(llm):
    """One for each layer."""
    return runner_of(llm).caches


def graph_count(llm):
    return len(runner_of(llm).graphs)


def preemptions(llm):
    return scheduler_of(llm).preemptions


def pages_in_use(llm):
    return sum(pool.count - pool.free for pool in scheduler_of(llm).cache.pools)


def context_length(llm):
    return engine_of(llm).limits.context


def windows(llm):
    """Each layer's sliding window, or None."""
    return [layer.mixer.window for layer in model_of(llm).config.layers]
