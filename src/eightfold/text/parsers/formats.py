# ruff: noqa: RUF001
"""Each family's format, under vLLM's names. To add a family, describe it here."""

import hashlib
import re
from dataclasses import replace

from eightfold.text.parsers.layout import (
    CALL_ID,
    Layout,
    LiteralArguments,
    ReasoningFormat,
    TaggedArguments,
    ToolFormat,
)

_HERMES = Layout(start="<tool_call>\n", arguments_key="arguments", end="\n</tool_call>", separator="\n")

_QWEN3_CODER = Layout(
    start="<tool_call>\n<function=",
    name_end=">\n",
    arguments=TaggedArguments(
        "<parameter=", ">\n", "\n</parameter>\n", value_end_is_optional=True, python_constants=True
    ),
    end="</function>\n</tool_call>",
    separator="\n",
)
_QWEN3_CODER_WITHOUT_TAG = replace(_QWEN3_CODER, start="<function=", ambiguous=True)

_GLM45 = Layout(
    start="<tool_call>",
    name_end="\n",
    arguments=TaggedArguments("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
    end="</tool_call>",
    separator="\n",
)
_GLM47 = Layout(
    start="<tool_call>",
    arguments=TaggedArguments("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
    end="</tool_call>",
)

_MINIMAX_M2 = Layout(
    opening="<minimax:tool_call>\n",
    start='<invoke name="',
    name_end='">\n',
    arguments=TaggedArguments('<parameter name="', '">', "</parameter>\n"),
    end="</invoke>\n",
    closing="</minimax:tool_call>",
)

_KIMI_K2 = Layout(
    opening="<|tool_calls_section_begin|>",
    start="<|tool_call_begin|>functions.",
    name_end=f":{CALL_ID}<|tool_call_argument_begin|>",
    end="<|tool_call_end|>",
    closing="<|tool_calls_section_end|>",
)
_KIMI_K2_WITHOUT_PREFIX = replace(_KIMI_K2, start="<|tool_call_begin|>")

_GEMMA4 = Layout(
    start="<|tool_call>call:",
    arguments=LiteralArguments(assign=":", comma=",", bare_keys=True, sorted_keys=True, raw_quote='<|"|>'),
    end="<tool_call|>",
)
_GEMMA4_WITHOUT_TAG = replace(_GEMMA4, start="call:", ambiguous=True)

_MISTRAL = Layout(start="[TOOL_CALLS]", name_end="[ARGS]")
_MISTRAL_WITH_ID = replace(_MISTRAL, name_end=f"[CALL_ID]{CALL_ID}[ARGS]")
_MISTRAL_LIST = Layout(opening="[TOOL_CALLS][", arguments_key="arguments", separator=", ", closing="]")

_DEEPSEEK_V31 = Layout(
    opening="<｜tool▁calls▁begin｜>",
    start="<｜tool▁call▁begin｜>",
    name_end="<｜tool▁sep｜>",
    end="<｜tool▁call▁end｜>",
    closing="<｜tool▁calls▁end｜>",
)
_DEEPSEEK_V3 = replace(
    _DEEPSEEK_V31,
    start="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    name_end="\n```json\n",
    end="\n```<｜tool▁call▁end｜>",
    separator="\n",
)
# R1's template shows the model a second round of calls without its opening marker.
_DEEPSEEK_V3_WITHOUT_OPENING = replace(_DEEPSEEK_V3, opening="")
_DEEPSEEK_V32 = Layout(
    opening="\n\n<｜DSML｜function_calls>\n",
    start='<｜DSML｜invoke name="',
    name_end='">\n',
    arguments=TaggedArguments(
        '<｜DSML｜parameter name="',
        '" string="false">',
        "</｜DSML｜parameter>\n",
        string_key_end='" string="true">',
    ),
    end="</｜DSML｜invoke>\n",
    closing="</｜DSML｜function_calls>",
)

_LLAMA3_JSON = Layout(arguments_key="parameters", separator="; ", ambiguous=True, leading=True)
_LLAMA3_JSON_TAGGED = Layout(opening="<|python_tag|>", arguments_key="parameters", separator="; ")

_PYTHONIC = Layout(
    opening="[",
    arguments=LiteralArguments("(", "=", ", ", ")", bare_keys=True, python=True),
    separator=", ",
    closing="]",
    ambiguous=True,
    leading=True,
)
_PYTHONIC_TAGGED = replace(_PYTHONIC, opening="<|python_tag|>[", ambiguous=False, leading=False)
_PYTHONIC_WRAPPED = replace(_PYTHONIC_TAGGED, opening="<|python_start|>[", closing="]<|python_end|>")

# A grammar enforces this. The parser takes any header that names a recipient; see `harmony.py`.
_HARMONY = Layout(start=" to=functions.", name_end="<|channel|>commentary json<|message|>", separator=None)


def _kimi_call_id(call_id: str, name: str, index: int) -> str:
    return f"functions.{name}:{index}"


def _mistral_call_id(call_id: str, name: str, index: int) -> str:
    if re.fullmatch("[A-Za-z0-9]{9}", call_id):
        return call_id
    return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]


HARMONY_TOOLS = ToolFormat((_HARMONY,))
TOOL_FORMATS = {
    "hermes": ToolFormat((_HERMES,)),
    "qwen3_coder": ToolFormat((_QWEN3_CODER, _QWEN3_CODER_WITHOUT_TAG)),
    "glm45": ToolFormat((_GLM45,)),
    "glm47": ToolFormat((_GLM47,)),
    "minimax_m2": ToolFormat((_MINIMAX_M2,)),
    "kimi_k2": ToolFormat((_KIMI_K2, _KIMI_K2_WITHOUT_PREFIX), _kimi_call_id),
    "gemma4": ToolFormat((_GEMMA4, _GEMMA4_WITHOUT_TAG)),
    "mistral": ToolFormat((_MISTRAL, _MISTRAL_WITH_ID, _MISTRAL_LIST), _mistral_call_id),
    "deepseek_v3": ToolFormat((_DEEPSEEK_V3, _DEEPSEEK_V3_WITHOUT_OPENING)),
    "deepseek_v31": ToolFormat((_DEEPSEEK_V31,)),
    "deepseek_v32": ToolFormat((_DEEPSEEK_V32,)),
    "llama3_json": ToolFormat((_LLAMA3_JSON, _LLAMA3_JSON_TAGGED)),
    "pythonic": ToolFormat((_PYTHONIC, _PYTHONIC_TAGGED, _PYTHONIC_WRAPPED)),
    "openai": HARMONY_TOOLS,
}
TOOL_FORMATS["qwen3_xml"] = TOOL_FORMATS["qwen3_coder"]
TOOL_FORMATS["llama4_json"] = TOOL_FORMATS["llama3_json"]
TOOL_FORMATS["llama4_pythonic"] = TOOL_FORMATS["pythonic"]
# For a model whose template shows no calls. A grammar lets any model fill this format in.
DEFAULT_TOOL_PARSER = "hermes"

_THINK = ReasoningFormat("<think>", "</think>")
HARMONY_REASONING = ReasoningFormat(
    start="<|channel|>analysis<|message|>",
    end="<|end|><|start|>assistant",
    answer_start="<|channel|>final<|message|>",
)
REASONING_FORMATS = {
    "qwen3": _THINK,
    "deepseek_r1": replace(_THINK, start_is_optional=True),
    "deepseek_v3": _THINK,
    "glm45": _THINK,
    "minimax_m2": _THINK,
    "kimi_k2": _THINK,
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "gemma4": ReasoningFormat("<|channel>thought\n", "<channel|>"),
    "openai_gptoss": HARMONY_REASONING,
}
# Several reasoning parsers have the same markers. This names a family's own, by its tool parser.
REASONING_PARSER_OF = {
    "deepseek_v3": "deepseek_r1",
    "deepseek_v31": "deepseek_v3",
    "deepseek_v32": "deepseek_v3",
    "glm45": "glm45",
    "glm47": "glm45",
    "kimi_k2": "kimi_k2",
    "minimax_m2": "minimax_m2",
}
