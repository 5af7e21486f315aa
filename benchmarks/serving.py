"""Output tokens per second from `eightfold serve`, streaming to many clients, and from `LLM` offline.

python benchmarks/serving.py benchmarks/models/qwen3-8b

Both get the same requests, and run the same number at once. The server also detokenizes; offline does not.
The weights are random, and the tokenizer has a made-up word for each id.
"""

import argparse
import asyncio
import json
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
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
    parser.add_argument("--wait-for", type=Path, help="start timing once this file exists")
    return parser.parse_args()


def offline(llm: LLM, work: Work) -> float:
    params = [
        SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
        for _, new_tokens in work
    ]
    start = time.perf_counter()
    outputs = llm.generate([prompt for prompt, _ in work], params, use_tqdm=False)
    return sum(len(output.outputs[0].token_ids) for output in outputs) / (time.perf_counter() - start)


async def client(port: int, work: Iterator[tuple[list[int], int]]) -> tuple[int, int]:
    """Returns the numbers of tokens and events received. It uses raw sockets, as a library is too slow."""
    tokens = events = 0
    for prompt, new_tokens in work:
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
        response = await reader.read()
        writer.close()
        lines = [line for line in response.splitlines() if line.startswith(b"data: {")]
        if not lines or b'"usage"' not in lines[-1]:
            sys.exit(f"A request failed: {response[-300:]!r}")
        tokens += json.loads(lines[-1].removeprefix(b"data: "))["usage"]["completion_tokens"]
        events += len(lines) - 1
    return tokens, events


async def served(port: int, work: Work, clients: int) -> tuple[float, float]:
    """Returns tokens per second, and tokens per event."""
    start = time.perf_counter()
    shared = iter(work)
    counts = await asyncio.gather(*(client(port, shared) for _ in range(clients)))
    tokens = sum(tokens for tokens, _ in counts)
    events = sum(events for _, events in counts)
    return tokens / (time.perf_counter() - start), tokens / events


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
        finally:
            server.terminate()
    print(f"offline: {offline_rate:,.0f} tokens/s")
    print(f"streaming: {rate:,.0f} tokens/s ({rate / offline_rate:.1%}), {per_event:.2f} per event")


if __name__ == "__main__":
    flags = parse_flags()
    with tempfile.TemporaryDirectory() as scratch:
        write_tokenizer(scratch, json.loads(Path(flags.model, "config.json").read_bytes())["vocab_size"])
        measure(flags, scratch)
