"""One run: finds the model, makes the requests, sends each at its time, and reports."""

import asyncio
import json
import math
import random
import sys
import time
import uuid
from collections.abc import Awaitable, Callable
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar

from eightfold.bench.serve import report
from eightfold.bench.serve.client import Client, Outcome
from eightfold.bench.serve.datasets import Sample, make_samples
from eightfold.bench.serve.options import BenchOptions
from eightfold.checkpoint.files import ModelFiles
from eightfold.config.rules import expand_home
from eightfold.console import notice, progress
from eightfold.errors import EightfoldError, one_line
from eightfold.server.connections import allow_open_files
from eightfold.text.tokenizer import Tokenizer

Result = TypeVar("Result")

_RETRY_SECONDS = 0.5
_SPARE_FILES = 64  # open files beside the connections


async def run(options: BenchOptions) -> None:
    client = Client(options.url, options.headers, verify=not options.insecure)
    if options.model:
        served_name = options.model
        model = options.model
    else:
        served_name, model = await _wait_for_server(client.first_model, options.ready_check_timeout_sec)
    date = time.strftime("%Y%m%d-%H%M%S")
    result_file = _result_file(options, model, date)
    tokenizer_name = options.tokenizer or model
    tokenizer = None if options.skip_tokenizer_init else _load_tokenizer(tokenizer_name)
    samples = make_samples(options, tokenizer)
    bodies = _bodies(options, options.served_model_name or served_name, samples)

    await _warm_up(client, options, bodies[0])
    requests = list(zip(arrival_times(options), bodies, strict=True))
    start = time.perf_counter()
    outcomes = await _send(client, options, requests, "Sending")
    duration = time.perf_counter() - start
    _require_a_success(outcomes)

    for outcome, sample in zip(outcomes, samples, strict=True):
        _fill_in_usage(outcome, sample, tokenizer)
    result = report.summarize(options, outcomes, duration)
    print(report.table(options, result))
    if errors := [outcome.error for outcome in outcomes if outcome.error]:
        notice(f"{len(errors)} of {len(outcomes)} requests failed. The first: {errors[0]}")
    if result_file:
        settings = {
            "date": date,
            "backend": options.backend,
            "label": options.label,
            "model_id": model,
            "tokenizer_id": tokenizer_name if tokenizer else None,
            "num_prompts": options.num_prompts,
        }
        details = report.details(outcomes) if options.save_detailed else {}
        _write(result_file, options.append_result, settings | options.saved_metadata | result | details)


async def _warm_up(client: Client, options: BenchOptions, body: bytes) -> None:
    """Sends the untimed requests: the ready check, and then --num-warmups."""

    async def ready_check() -> None:
        _require_a_success([await client.generate(options.route, body, "ready-check")])

    if options.ready_check_timeout_sec:
        await _wait_for_server(ready_check, options.ready_check_timeout_sec)
    if options.num_warmups:
        _require_a_success(await _send(client, options, [(0, body)] * options.num_warmups, "Warming up"))


def _fill_in_usage(outcome: Outcome, sample: Sample, tokenizer: Any) -> None:
    """For a server that reports no usage. Without a tokenizer, each chunk counts as a token."""
    outcome.prompt_tokens = outcome.prompt_tokens or sample.prompt_tokens
    if not outcome.output_tokens and tokenizer:
        outcome.output_tokens = len(tokenizer.encode(outcome.text, add_special_tokens=False))
    outcome.output_tokens = outcome.output_tokens or len(outcome.chunk_times)


def arrival_times(options: BenchOptions) -> list[float]:
    """Seconds from the start. The gaps have a gamma distribution, and are scaled to give exactly the rate."""
    count = options.num_prompts
    rng = random.Random(options.seed)
    steady = math.isinf(options.burstiness)
    gaps = [1 if steady else rng.gammavariate(options.burstiness, 1) for _ in range(count)]
    total = sum(gaps) or 1  # an extreme burstiness rounds every gap to 0
    duration = count / options.request_rate
    return [elapsed / total * duration for elapsed in accumulate(gaps)]


async def _send(
    client: Client, options: BenchOptions, requests: list[tuple[float, bytes]], description: str
) -> list[Outcome]:
    """Sends each body at its time. As in vLLM, a wait for --max-concurrency is not part of a latency."""
    concurrency = options.max_concurrency or len(requests)
    allow_open_files(concurrency + _SPARE_FILES)
    in_flight = asyncio.Semaphore(concurrency)
    id_prefix = options.request_id_prefix or f"bench-{uuid.uuid4().hex[:8]}-"
    show = sys.stderr.isatty() and not options.disable_tqdm
    with progress(description, len(requests), show=show) as advance:

        async def send_one(index: int, body: bytes) -> Outcome:
            async with in_flight:
                outcome = await client.generate(options.route, body, f"{id_prefix}{index}")
            advance(1)
            return outcome

        start = time.perf_counter()
        tasks = []
        for index, (due, body) in enumerate(requests):
            await asyncio.sleep(start + due - time.perf_counter())
            tasks.append(asyncio.create_task(send_one(index, body)))
        return await asyncio.gather(*tasks)


def _bodies(options: BenchOptions, name: str, samples: list[Sample]) -> list[bytes]:
    rng = random.Random(options.seed)
    common = options.common_fields()
    bodies = []
    for prompt, _, max_tokens in samples:
        fields: dict[str, Any] = {"model": rng.choice(options.lora_modules or [name])}
        if options.chat:
            fields |= {"messages": [{"role": "user", "content": prompt}], "max_completion_tokens": max_tokens}
        else:
            fields |= {"prompt": prompt, "max_tokens": max_tokens}
        bodies.append(json.dumps(fields | common).encode())
    return bodies


async def _wait_for_server(attempt: Callable[[], Awaitable[Result]], seconds: int) -> Result:
    """Repeats `attempt` until it succeeds, and cuts it off after `seconds`. With 0, it runs once."""
    if not seconds:
        return await attempt()
    cause = "It has not finished a reply."
    try:
        async with asyncio.timeout(seconds):
            while True:
                try:
                    return await attempt()
                except EightfoldError as error:
                    cause = str(error)
                await asyncio.sleep(_RETRY_SECONDS)
    except TimeoutError:
        raise EightfoldError(
            f"The server is not ready after {seconds} s (--ready-check-timeout-sec). {cause}"
        ) from None


def _require_a_success(outcomes: list[Outcome]) -> None:
    if all(outcome.error for outcome in outcomes):
        raise EightfoldError(f"No request succeeded. The first error: {outcomes[0].error}")


def _load_tokenizer(name: str) -> Any:
    try:
        files = ModelFiles(name)
        family = (files.json("config.json") or {}).get("model_type", "llama")
        return Tokenizer(files, family).backend
    except EightfoldError as error:
        raise EightfoldError(f"{error} Name the model's tokenizer with --tokenizer.") from error


def _result_file(options: BenchOptions, model: str, date: str) -> Path | None:
    """Makes its folder now, so that a wrong one does not cost a whole run."""
    if not (options.save_result or options.append_result):
        return None
    concurrency = f"-concurrency{options.max_concurrency}" if options.max_concurrency else ""
    label = options.label or options.backend
    default_name = f"{label}-{options.request_rate}qps{concurrency}-{Path(model).name}-{date}.json"
    path = expand_home(Path(options.result_dir, options.result_filename or default_name))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise EightfoldError(f"Cannot make the result's folder: {one_line(error)}") from error
    return path


def _write(path: Path, append: bool, result: dict[str, Any]) -> None:
    try:
        with path.open("a" if append else "w") as file:
            print(json.dumps(result), file=file)
    except OSError as error:
        raise EightfoldError(f"Cannot write the result: {one_line(error)}") from error
