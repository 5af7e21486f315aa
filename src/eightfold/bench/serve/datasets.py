"""The prompts: random tokens, ShareGPT's conversations, or the user's own."""

import json
import math
import random
from collections.abc import Iterator
from itertools import cycle, islice
from typing import Any, NamedTuple

from eightfold.bench.serve.options import BenchOptions
from eightfold.config.rules import expand_home
from eightfold.errors import EightfoldError, one_line
from eightfold.text.tokenizer import read_text

_IDS_WITHOUT_TOKENIZER = range(256)  # every model has these
_FITTING_ROUNDS = 10
# As in vLLM, ShareGPT's conversations outside these lengths are left out.
_SHAREGPT_MIN_TOKENS = 4
_SHAREGPT_MAX_PROMPT = 1024
_SHAREGPT_MAX_TOTAL = 2048


class Sample(NamedTuple):
    prompt: str | list[int]
    prompt_tokens: int
    max_tokens: int


def make_samples(options: BenchOptions, tokenizer: Any) -> list[Sample]:
    """`tokenizer` is one of Transformers, or None. A dataset that is too short is repeated."""
    rng = random.Random(options.seed)
    make = {"random": _random, "sharegpt": _sharegpt, "custom": _custom}[options.dataset_name]
    samples = list(islice(cycle(make(options, tokenizer, rng)), options.num_prompts))
    if not samples:
        raise EightfoldError(f"{options.dataset_path!r} has no prompt that can be used.")
    return samples


def _random(options: BenchOptions, tokenizer: Any, rng: random.Random) -> Iterator[Sample]:
    def vary(length: int) -> int:
        ratio = options.random_range_ratio
        return rng.randint(max(math.floor(length * (1 - ratio)), 1), math.ceil(length * (1 + ratio)))

    ids = list(_IDS_WITHOUT_TOKENIZER)
    if tokenizer:
        ids = sorted(set(range(tokenizer.vocab_size)) - set(tokenizer.all_special_ids))
    prefix = rng.choices(ids, k=options.random_prefix_len)
    while True:
        tokens = prefix + rng.choices(ids, k=vary(options.input_len or options.random_input_len))
        max_tokens = vary(options.output_len or options.random_output_len)
        if tokenizer:
            text = _text_of_equal_length(tokens, tokenizer, ids, rng)
            yield Sample(text, len(tokenizer.encode(text)), max_tokens)
        else:
            yield Sample(tokens, len(tokens), max_tokens)


def _text_of_equal_length(tokens: list[int], tokenizer: Any, ids: list[int], rng: random.Random) -> str:
    """Decoding and encoding changes the number of tokens, so the text is cut or extended until it fits."""
    length = max(len(tokens) - tokenizer.num_special_tokens_to_add(), 1)  # the server adds those
    for _ in range(_FITTING_ROUNDS):
        text: str = tokenizer.decode(tokens[:length])
        tokens = tokenizer.encode(text, add_special_tokens=False)
        if len(tokens) == length:
            break
        tokens += rng.choices(ids, k=max(length - len(tokens), 0))
    return text


def _sharegpt(options: BenchOptions, tokenizer: Any, rng: random.Random) -> Iterator[Sample]:
    try:
        conversations = [entry.get("conversations", []) for entry in json.loads(_read(options))]
        pairs = [(str(turns[0]["value"]), str(turns[1]["value"])) for turns in conversations if turns[1:]]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise EightfoldError(
            f"{options.dataset_path!r} is not in ShareGPT's format: {one_line(error)}"
        ) from None
    rng.shuffle(pairs)
    fixed_output = options.output_len or options.sharegpt_output_len
    for prompt, answer in pairs:
        prompt_tokens = len(tokenizer.encode(prompt))
        max_tokens = fixed_output or len(tokenizer.encode(answer))
        if (
            _SHAREGPT_MIN_TOKENS <= prompt_tokens <= _SHAREGPT_MAX_PROMPT
            and (fixed_output or max_tokens >= _SHAREGPT_MIN_TOKENS)
            and prompt_tokens + max_tokens <= _SHAREGPT_MAX_TOTAL
        ):
            yield Sample(prompt, prompt_tokens, max_tokens)


def _custom(options: BenchOptions, tokenizer: Any, rng: random.Random) -> Iterator[Sample]:
    lines = enumerate(_read(options).split("\n"), 1)  # `splitlines` would also split inside a JSON string
    prompts = [_prompt_in(line, number) for number, line in lines if line.strip()]
    rng.shuffle(prompts)
    needs_template = not (options.chat or options.skip_chat_template)
    if needs_template and not tokenizer.chat_template:
        raise EightfoldError("The tokenizer has no chat template. Add --skip-chat-template.")
    for prompt in prompts:
        if needs_template:
            messages = [{"role": "user", "content": prompt}]
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        yield Sample(prompt, len(tokenizer.encode(prompt)), options.output_len or options.custom_output_len)


def _prompt_in(line: str, number: int) -> str:
    try:
        prompt = json.loads(line)["prompt"]
    except (ValueError, LookupError, TypeError, RecursionError):
        prompt = None
    if not isinstance(prompt, str):
        raise EightfoldError(f'Line {number} of --dataset-path is not of the form {{"prompt": TEXT}}.')
    return prompt


def _read(options: BenchOptions) -> str:
    try:
        return read_text(expand_home(options.dataset_path or ""))
    except (OSError, UnicodeError) as error:
        raise EightfoldError(f"Cannot read --dataset-path: {one_line(error)}") from error
