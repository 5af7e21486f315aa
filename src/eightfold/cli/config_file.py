"""Reads the YAML file of `eightfold serve --config`. No error quotes a value, because it may be a key."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eightfold.cli.parser import Flag
from eightfold.config import vllm_flags
from eightfold.errors import EightfoldError, one_line

if TYPE_CHECKING:
    from yaml import MarkedYAMLError

# Any other flag may be left blank, which means its default. For these, the default turns protection off.
_SECURITY_FLAGS = ("--api-key", "--ssl-certfile", "--ssl-keyfile")
_SHORT_FLAGS = ("-tp", "-dp", "-cc", *vllm_flags.OTHER_SPELLINGS)


def read_config_file(
    path: str,
    switches: Collection[str],
    value_flags: Collection[str],
    list_flags: Collection[str],
    is_known: Callable[[str], bool],
) -> Iterator[Flag]:
    """`switches` take no value, `value_flags` are known to take one, and `list_flags` take several."""
    values, texts = _load(path)
    for position, (key, value) in enumerate(values.items(), start=1):
        flag = _flag_named(str(key))
        text = texts.get(key, value)
        if flag == "--config":
            raise EightfoldError(f"{path} names another config file. Give --config once for each file.")
        if flag in _SECURITY_FLAGS:
            _require_text(value, f"In {path}, {key}")
        if value is None or value == []:
            if is_known(Flag(flag).name):
                continue
            raise EightfoldError(  # YAML reads {api-key:abc} as a name with no value
                f"Setting {position} in {path} has an unknown name and no value. It is not shown, because it "
                "may hold a key. A colon needs a space after it."
            )
        if flag in list_flags:
            pairs = zip(text, value, strict=True) if isinstance(value, list) else [(text, value)]
            yield Flag(flag, [_as_argument(*pair) for pair in pairs])
        elif isinstance(value, bool) and "." not in flag and flag not in value_flags:
            yield Flag(flag if value else _opposite(flag))
        elif flag in switches:
            raise EightfoldError(f"In {path}, {key} should be true or false.")
        else:
            yield Flag(flag, [_as_argument(text, value)])


def _load(path: str) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """Returns the file's contents twice: with YAML's types, and with every scalar as it was written.

    YAML would read a key of 0123 as octal, and a name of 3.10 as 3.1.
    """
    import yaml

    try:
        content = Path(path).expanduser().read_bytes()
        texts = yaml.load(content, yaml.BaseLoader)
        values = yaml.safe_load(content)
    except yaml.MarkedYAMLError as error:  # its own message quotes the line
        # A missing colon is noticed only on a later line.
        mark = error.context_mark if error.context == "while scanning a simple key" else error.problem_mark
        line = mark.line + 1 if mark else "?"
        raise EightfoldError(f"Line {line} of {path} is not valid YAML: {_describe_problem(error)}") from None
    except yaml.reader.ReaderError as error:
        line = content[: error.position].count(b"\n") + 1
        raise EightfoldError(
            f"Line {line} of {path} has a byte that is not text. Save it as UTF-8."
        ) from None
    except (ValueError, KeyError):  # from a tag such as !!int, whose error quotes the value
        raise EightfoldError(f"{path} has a value that YAML cannot read. It may need quotes.") from None
    except (OSError, RecursionError, yaml.YAMLError) as error:
        raise EightfoldError(f"Cannot read {path}: {one_line(error)}") from None
    if not isinstance(values, dict | None):
        raise EightfoldError(f"{path} should hold a flag and its value on each line, such as `port: 8000`.")
    return values or {}, texts


def _describe_problem(error: "MarkedYAMLError") -> str:
    """The cause and its remedy, without any text that YAML's own message quotes from the file."""
    problem = error.problem or ""
    if r"'\t'" in problem:
        return "it has a tab. Use spaces."
    if "another document" in problem:
        return "--- starts a second document. Remove that line."
    if error.context and not error.context.startswith("while"):  # then `problem` only ends its sentence
        problem = error.context.partition(";")[0]
    problem = problem.partition(", but ")[0]
    if not problem.startswith(("expected", "could not find expected")):  # these quote only YAML's punctuation
        problem = re.sub(r" ?['\"].*['\"]", "", problem)
    return f"{problem}. A value with punctuation may need quotes."


def _flag_named(key: str) -> str:
    name, dot, dotted_path = key.lstrip("-").partition(".")
    dashes = "-" if f"-{name}" in _SHORT_FLAGS else "--"
    return vllm_flags.standard_spelling(dashes + name) + dot + dotted_path


def _require_text(value: Any, where: str) -> None:
    """YAML reads `#abc` and `&abc` as nothing, and `{abc}` as a mapping."""
    items = value if isinstance(value, list) and value else [value]
    if any(isinstance(item, dict | list | None) for item in items):
        raise EightfoldError(
            f"{where} is empty or is not text. If it starts with punctuation such as #, put it in quotes. "
            "To do without it, remove the line."
        )


def _opposite(switch: str) -> str:
    if switch.startswith("--no-"):
        return switch.replace("--no-", "--", 1)
    return switch.replace("--", "--no-", 1)


def _as_argument(text: Any, value: Any) -> str:
    """A scalar as it was written, and anything else as JSON."""
    return text if isinstance(text, str) else json.dumps(value, default=str)
