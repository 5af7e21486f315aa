"""Output tokens per second from `eightfold serve`, streaming to many clients, and from `LLM` offline.

python benchmarks/serving.py benchmarks/models/qwen3-8b

Both get the same requests, and run the same number at once. The server also detokenizes; offline does not.
With --poisson, the requests are then sent again at random times, and the server's latencies are measured.
The weights are random, and the tokenizer has a made-up word for each id.
"""

import argparse
import asyncio
import json
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from tokenizers import Tokenizer, decoders, models

from eightfold import LLM, SamplingParams

Work = list[tuple[list[int], int]]  # prompts, each with its output's length


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a folder with its config.json")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--requests", type=int, default=256)
    parser.add_argument(
        "--lengths",
        type=int,
        nargs=2,
        default=(100, 1024),
        help="minimum and maximum length of prompts and outputs",
    )
    parser.add_argument(
        "--poisson",
        type=float,
        nargs="?",
        const=0.75,
        metavar="SHARE",
        help="send requests at this share of the rate that the server sustained (0.75 if no share is given)",
    )
    parser.add_argument("--wait-for", type=Path, help="start timing once this file exists")
    flags = parser.parse_args()
    if flags.poisson is not None and not (flags.poisson > 0 and min(flags.requests, *flags.lengths) >= 2):
        parser.error("--poisson needs a share above 0, and --requests and --lengths of at least 2")
    return flags


def offline(llm: LLM, work: Work) -> float:
    params = [
        SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
        for _, new_tokens in work
    ]
    start = time.perf_counter()
    outputs = llm.generate([prompt for prompt, _ in work], params, use_tqdm=False)
    return sum(len(output.outputs[0].token_ids) for output in outputs) / (time.perf_counter() - start)


async def send(
    port: int, prompt: list[int], new_tokens: int
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """Starts a streamed completion. It uses a raw socket, as a library is too slow."""
    fields = {
        "prompt": prompt,
        "max_tokens": new_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
    }
    body = json.dumps(fields | {"stream_options": {"include_usage": True}})
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"POST /v1/completions HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    return reader, writer


def count_output(response: bytes) -> tuple[int, int]:
    """The numbers of tokens and of events in a whole response."""
    lines = [line for line in response.splitlines() if line.startswith(b"data: {")]
    if not lines or b'"usage"' not in lines[-1]:
        sys.exit(f"A request failed: {response[-300:]!r}")
    return json.loads(lines[-1].removeprefix(b"data: "))["usage"]["completion_tokens"], len(lines) - 1


async def client(port: int, work: Iterator[tuple[list[int], int]]) -> tuple[int, int]:
    """Returns the numbers of tokens and events received."""
    tokens = events = 0
    for prompt, new_tokens in work:
        reader, writer = await send(port, prompt, new_tokens)
        new_tokens, new_events = count_output(await reader.read())
        writer.close()
        tokens += new_tokens
        events += new_events
    return tokens, events


async def served(port: int, work: Work, clients: int) -> tuple[float, float]:
    """Returns tokens per second, and tokens per event."""
    start = time.perf_counter()
    shared = iter(work)
    counts = await asyncio.gather(*(client(port, shared) for _ in range(clients)))
    tokens = sum(tokens for tokens, _ in counts)
    events = sum(events for _, events in counts)
    return tokens / (time.perf_counter() - start), tokens / events


async def timed_lines(port: int, prompt: list[int], new_tokens: int, due: float) -> list[tuple[float, bytes]]:
    """Each line of the response, with the seconds since the request was due.

    Timing from then, and not from the send, keeps a late client from hiding a queue.
    """
    await asyncio.sleep(due - time.perf_counter())
    reader, writer = await send(port, prompt, new_tokens)
    lines = [(time.perf_counter() - due, line) async for line in reader]
    writer.close()
    return lines


def token_times(lines: list[tuple[float, bytes]]) -> list[float]:
    """When each token arrived. Every token is one word, and those of one event arrive together."""
    times = []
    for seconds, line in lines:
        if line.startswith(b"data: {"):
            for choice in json.loads(line.removeprefix(b"data: ")).get("choices", ()):
                times += [seconds] * len(choice["text"].split())
    tokens, _ = count_output(b"".join(line for _, line in lines))
    if len(times) != tokens:
        sys.exit(f"A response has {len(times)} words for {tokens} tokens.")
    return times


async def poisson(port: int, work: Work, requests_per_second: float) -> tuple[list[float], list[float]]:
    """Returns every time to a first token, and every time between tokens."""
    draw = random.Random(1)
    due = time.perf_counter()
    requests = []
    for prompt, new_tokens in work:
        due += draw.expovariate(requests_per_second)
        requests.append(timed_lines(port, prompt, new_tokens, due))
    responses = [token_times(lines) for lines in await asyncio.gather(*requests)]
    gaps = [later - earlier for times in responses for earlier, later in pairwise(times)]
    return [times[0] for times in responses], gaps


def summarize(seconds: list[float]) -> str:
    percentiles = statistics.quantiles(seconds, n=100, method="inclusive")
    return f"median {1000 * percentiles[49]:,.1f} ms, p99 {1000 * percentiles[98]:,.1f} ms"


def write_tokenizer(folder: str, vocabulary: int) -> None:
    words = Tokenizer(models.BPE({f"Ġw{token}": token for token in range(vocabulary)}, []))
    words.decoder = decoders.ByteLevel()
    words.save(f"{folder}/tokenizer.json")


def measure(flags: argparse.Namespace, tokenizer: str) -> None:
    draw = random.Random(0)
    work = [
        (draw.choices(range(256), k=draw.randint(*flags.lengths)), draw.randint(*flags.lengths))
        for _ in range(flags.requests)
    ]
    context = 2 * flags.lengths[1]
    options = {"load_format": "dummy", "max_num_seqs": flags.clients, "max_model_len": context}
    options["num_gpu_blocks_override"] = flags.clients * (context // 16 + 1)
    llm = LLM(flags.model, skip_tokenizer_init=True, enable_prefix_caching=False, **options)

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options |= {"port": port, "tokenizer": tokenizer}
    command = [sys.executable, "-m", "eightfold", "serve", flags.model, "--no-enable-prefix-caching"]
    command += [f"--{name}={value}" for name, value in options.items()]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr:
                print(line, end="", file=sys.stderr)
                if line.startswith("Serving"):
                    break
            warm_up = [(prompt, 4) for prompt, _ in work[: flags.clients]]
            offline(llm, warm_up)
            asyncio.run(served(port, warm_up, flags.clients))
            print("Ready", flush=True)
            while flags.wait_for and not flags.wait_for.exists():
                time.sleep(0.05)
            offline_rate = offline(llm, work)
            rate, per_event = asyncio.run(served(port, work, flags.clients))
            print(f"offline: {offline_rate:,.0f} tokens/s")
            print(f"streaming: {rate:,.0f} tokens/s ({rate / offline_rate:.1%}), {per_event:.2f} per event")
            if flags.poisson:
                arrival_rate = flags.poisson * rate / statistics.mean(new_tokens for _, new_tokens in work)
                first_tokens, gaps = asyncio.run(poisson(port, work, arrival_rate))
                print(f"Poisson arrivals: {arrival_rate:,.2f} requests/s, {flags.poisson:.0%} of that rate")
                print(f"first token: {summarize(first_tokens)}")
                print(f"between tokens: {summarize(gaps)}")
        finally:
            server.terminate()


if __name__ == "__main__":
    flags = parse_flags()
    with tempfile.TemporaryDirectory() as scratch:
        write_tokenizer(scratch, json.loads(Path(flags.model, "config.json").read_bytes())["vocab_size"])
        measure(flags, scratch)
