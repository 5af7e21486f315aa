"""Tokenizers and parsers for tests that need no model."""

import tempfile
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from eightfold.checkpoint.files import ModelFiles
from eightfold.text import tokenizer
from eightfold.text.model_facts import ModelFacts
from eightfold.text.parsers.events import Arguments, CallEnd, CallStart, Content, Reasoning
from eightfold.text.parsers.parser import OutputParser


@cache
def byte_facts(plain=(), special=(), bos=None, eos="<eos>"):
    """The facts of a model whose tokens are single bytes and these added tokens."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([eos, *special])
    backend.add_tokens(list(plain))
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=bos, eos_token=eos)
    with tempfile.TemporaryDirectory() as folder:
        fast.save_pretrained(folder)
        Path(folder, "config.json").write_text("{}")
        loaded = tokenizer.Tokenizer(ModelFiles(folder), "llama")
    return ModelFacts(len(fast), 100_000, frozenset([fast.eos_token_id]), loaded)


@dataclass
class Parsed:
    reasoning: str = ""
    content: str = ""
    calls: list = field(default_factory=list)  # of [name, arguments]
    broken: int = 0  # how many of the calls are not complete
    ids: list = field(default_factory=list, compare=False)


def parse(syntax, pieces, finish_reason="stop"):
    """Also checks that a call's events come together."""
    parser = OutputParser(syntax)
    events = [event for piece in pieces[:-1] for event in parser.feed(piece)]
    events += parser.feed(pieces[-1], finish_reason)
    parsed = Parsed()
    in_call = False
    for event in events:
        assert in_call == isinstance(event, Arguments | CallEnd), events
        in_call = isinstance(event, CallStart | Arguments)
        match event:
            case Reasoning(text):
                parsed.reasoning += text
            case Content(text):
                parsed.content += text
            case CallStart(call_id, name):
                parsed.calls.append([name, ""])
                parsed.ids.append(call_id)
            case Arguments(text):
                parsed.calls[-1][1] += text
            case CallEnd(complete):
                parsed.broken += not complete
    assert not in_call
    return parsed


def random_split(text, draw):
    cuts = sorted(draw.choices(range(len(text) + 1), k=draw.randint(1, len(text) // 2 + 1)))
    return [text[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]
