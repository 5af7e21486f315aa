"""The syntax that all commands share."""

import json

import pytest
import typer

from eightfold import EightfoldError
from eightfold.cli import app


def parse(command, *arguments):
    """The values that the command's function would be called with."""
    return typer.main.get_command(app).commands[command].make_context(command, list(arguments)).params


@pytest.mark.parametrize(
    ("flags", "meaning"),
    [
        ("--compilation_config.pass_config.fuse_act_quant=false", {"pass_config": {"fuse_act_quant": False}}),
        ("-O.enable_noop=true -O.enable_attn_fusion True", {"enable_noop": True, "enable_attn_fusion": True}),
        ("-cc 3 -cc.cudagraph-mode=NONE", {"mode": 3, "cudagraph_mode": "NONE"}),
        ('-O {"custom_ops":["a"]} -cc.custom_ops+=b,c', {"custom_ops": ["a", "b", "c"]}),
        (
            '-cc.pass_config.a=1 --compilation-config={"pass_config":{"b":2}}',
            {"pass_config": {"a": 1, "b": 2}},
        ),
    ],
)
def test_dotted_flags(flags, meaning):
    values = parse("chat", "model", *flags.split(), "--seed", "3")
    assert (values["compilation_config"], values["model"], values["seed"]) == (
        json.dumps(meaning),
        "model",
        3,
    )


@pytest.mark.parametrize(
    ("command", "arguments", "name", "text"),
    [
        ("chat", ["-q", "-O.x=1"], "quick", "-O.x=1"),
        ("chat", ["-q", "--help"], "quick", "--help"),
        ("chat", ["-qhello there"], "quick", "hello there"),
        ("generate", ["--", "-O3"], "prompt", "-O3"),
        ("generate", ["-Oh no"], "prompt", "-Oh no"),
    ],
)
def test_text_that_looks_like_a_dotted_flag_stays_text(command, arguments, name, text):
    values = parse(command, "model", *arguments)
    assert (values[name], values["compilation_config"], values["optimization_level"]) == (text, None, None)


def test_repeated_flags():
    flags = "--stop a --stop=b --top_k 1 --top-k 2 --enforce-eager --no-enforce-eager"
    values = parse("chat", "model", *flags.split())
    assert (list(values["stop"]), values["top_k"], values["enforce_eager"]) == (["a", "b"], 2, False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-q"], "'-q' requires an argument"),
        (["--enforce-eager=false"], "does not take a value"),
        (["--seed.a=1"], "No such option: --seed.a"),
        (["other"], "extra argument: 'other'"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(EightfoldError, match=message):
        parse("chat", "model", *arguments)
