"""Launch commands as people have them for vLLM."""

import os
import shlex
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from eightfold.cli import main
from eightfold.config import vllm_flags
from eightfold.config.compilation_config import ACTIVATION_FUSIONS, ATTENTION_FUSIONS, NORM_FUSIONS
from eightfold.config.engine_options import EngineOptions


@pytest.fixture
def serve(monkeypatch, capsys, tmp_path):
    """Returns the engine's and the server's options and the notices, or else the error."""

    def serve(line):
        started = []
        monkeypatch.setattr("eightfold.server.run.run", lambda *options: started.extend(options))
        monkeypatch.setattr(sys, "argv", ["eightfold", "serve", *shlex.split(line)])
        monkeypatch.setattr("eightfold.console.log.handlers", [])
        with pytest.raises(SystemExit) as exited:
            main()
        said = capsys.readouterr().err
        assert exited.value.code == (0 if started else 2)
        return (*started, said) if started else said

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    return serve


@pytest.mark.parametrize("joint", "-_")
def test_the_turing_users_command(serve, joint):
    flags = """--dtype float16 --enable.chunked.prefill --enable.prefix.caching --gpu.memory.utilization 1
        -tp 1 Qwen/Qwen3-30B-A3B --max.model.len 32768 --max.seq.len.to.capture 32768
        --served.model.name Qwen3-30B-A3B --enable.reasoning --reasoning.parser qwen3"""
    engine, server, said = serve(flags.replace(".", joint))
    assert (engine.model, engine.dtype, engine.max_model_len) == ("Qwen/Qwen3-30B-A3B", "float16", 32768)
    assert (server.served_model_name, server.reasoning_parser) == (["Qwen3-30B-A3B"], "qwen3")
    idle = ["enable-chunked-prefill", "max-seq-len-to-capture", "enable-reasoning"]
    assert said.splitlines() == [f"note: --{flag} has no effect in Eightfold." for flag in idle]


def test_dotted_flags_and_other_spellings(serve):
    engine, _, _ = serve(
        "--model m --trust-remote-code --compilation_config.pass_config.fuse_act_quant=false -O3 -q fp8 "
        "--kv-cache-dtype=fp8 -O.enable_noop=true -O.enable_attn_fusion false --max-model-len -1 -pp 1 "
        """--rope-scaling '{"rope_type": "yarn"}' --limit-mm-per-prompt.image 0 --no-enable-sleep-mode"""
    )
    assert engine.compilation_config.unfused == {*ACTIVATION_FUSIONS, *ATTENTION_FUSIONS}
    assert (engine.model, engine.quantization, engine.kv_cache_dtype) == ("m", "fp8", "fp8")
    assert engine.hf_overrides == {"rope_scaling": {"rope_type": "yarn"}}


@pytest.mark.parametrize(
    "flags",
    [
        """--speculative-config '{"method": "ngram", "num_speculative_tokens": 3}'""",
        "--speculative_config.method ngram -sc.num_speculative_tokens=3",
        "--spec-method ngram --spec-tokens 3",
    ],
)
def test_speculative_config(serve, flags):
    engine, _, _ = serve(f"m {flags}")
    assert engine.speculative_config == {"method": "ngram", "num_speculative_tokens": 3}


def test_the_older_flags_for_ngram(serve):
    engine, _, _ = serve(
        "m --speculative-model ngram --ngram-prompt-lookup-min 2 --ngram-prompt-lookup-max 4"
    )
    assert engine.speculative_config == {"model": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 4}


def test_lists(serve, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "k")
    adapters = """--lora-modules a=x=1 '{"name": "b", "path": "y"}'"""
    engine, server, _ = serve(f"{adapters} --served-model-name c d m")
    assert (engine.model, server.served_model_name, server.api_key) == ("m", ["c", "d"], ["k"])
    assert {name: adapter.lora_path for name, adapter in server.adapters.items()} == {"a": "x=1", "b": "y"}


CONFIG = """# Served on Fridays
model: m
port: 9000
api_key: 0123
served-model-name: [3.10, b]
enforce-eager: yes
enable-prefix-caching: false
max-model-len: 8k
revision:
hf-overrides: {num_hidden_layers: 2}
chat-template: chat.jinja
"""


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_config_file(serve, encoding, newline):
    Path("c.yaml").write_text(CONFIG, encoding, newline=newline)
    Path("chat.jinja").write_text("{{ a }}\né", encoding.replace("16", "8"), newline=newline)
    engine, server, _ = serve("--config c.yaml")
    assert (engine.model, engine.max_model_len, engine.hf_overrides) == ("m", 8000, {"num_hidden_layers": 2})
    assert engine.enforce_eager and not engine.enable_prefix_caching
    assert (server.port, server.api_key, server.served_model_name) == (9000, ["0123"], ["3.10", "b"])
    assert server.chat_template == "{{ a }}\né"

    engine, server, _ = serve("other --api-key new --no-enforce-eager --config c.yaml")
    assert (engine.model, engine.enforce_eager, server.api_key) == ("other", False, ["new"])


@pytest.mark.parametrize(
    ("flags", "config", "cause"),
    [
        ("--enable-sleep-mode", "", "--enable-sleep-mode is not supported"),
        ("--enable_sleep_mode", "", "lacks sleep mode"),
        ("-pp 2", "", "--pipeline-parallel-size is supported only as 1"),
        ("--max-modle-len 3", "", "--max-model-len"),
        ("--tool-call-parser granite", "", "one of auto, hermes"),
        ("--enable-auto-tool-choice", "", "needs --tool-call-parser"),
        ("--api-key ''", "", "key is empty"),
        ("--host ''", "", "--host is empty"),
        ("--ssl-certfile ''", "", "--ssl-certfile is empty"),
        ("--config c.yaml", "ssl-certfile:\nssl-keyfile:", "ssl-certfile is empty"),
        ("--config c.yaml", "api-key: |\n  s3cret\n  other", "several lines"),
        ("--config c.yaml", "config: keys.yaml", "names another config file"),
        ("--api-key=a s3cret", "", "More than one value"),
        ("--chat-template absent.jinja", "", "absent.jinja"),
        ("--lora-modules a", "", "NAME=PATH"),
        ("--lora-modules a=x a=y", "", "two adapters"),
        ("--config absent.yaml", "", "Cannot read absent.yaml"),
        ("--config c.yaml", "port: 1\napi-key: s3cret: x", "Line 2 of c.yaml"),
        ("--config c.yaml", "api-key:\ts3cret", "Line 1 of c.yaml is not valid YAML: it has a tab"),
        ("--config c.yaml", "port: 1\n--- s3cret", "Line 2 of c.yaml is not valid YAML: --- starts"),
        ("--config c.yaml", "port: 1\n# \x00", "Line 2 of c.yaml has a byte that is not text"),
        ("--enforce-eager true", "", "takes no true or false"),
        ("--tensor 2", "", "Did you mean '--tensor-parallel-size'?"),
        ("--config c.yaml", "port=1", "a flag and its value"),
        ("--config c.yaml", "enforce-eager: 3", "true or false"),
        ("--config c.yaml", "enable-eplb: true", "--enable-eplb is not supported"),
    ],
)
def test_refusals_name_their_cause(serve, flags, config, cause):
    Path("c.yaml").write_text(config)
    said = serve(f"m {flags}")
    assert cause in said and "s3cret" not in said


@pytest.mark.parametrize(
    "value",
    [
        "#s3cret",
        "",
        "~",
        "null",
        "''",
        "[]",
        "[a, ~]",
        "{s3cret}",
        "&s3cret",
        "*s3cret",
        "!s3cret",
        "!!int s3cret",
        "${KEY}",
    ],
)
def test_a_key_that_a_config_file_garbles_is_refused_and_not_shown(serve, value):
    Path("c.yaml").write_text(f"api-key: {value}\nport: 0\n")
    said = serve("m --config c.yaml")
    assert said.startswith("error: ") and "s3cret" not in said


def test_a_flag_that_may_be_repeated_takes_a_list_in_a_config_file(serve):
    Path("c.yaml").write_text("kernel:\n  - linear=reference\n  - quantize=triton")
    assert serve("m --config c.yaml")[0].kernel == {"linear": "reference", "quantize": "triton"}


def test_a_value_that_yaml_reads_as_false_stays_text(serve):
    Path("c.yaml").write_text("revision: off")
    assert serve("m --config c.yaml")[0].revision == "off"


def test_a_key_with_punctuation_works_in_quotes(serve):
    Path("c.yaml").write_text("api-key: '#s3cret'")
    assert serve("m --config c.yaml")[1].api_key == ["#s3cret"]


def test_an_empty_key_in_the_environment_is_refused(serve, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "")
    assert "leave VLLM_API_KEY out" in serve("m")
    assert serve("m --api-key k")[1].api_key == ["k"]


@pytest.mark.parametrize(
    "line",
    [
        "--api-key first s3cret",
        "--api-key first s3cret/Zm9v --port 1",
        "--api-key=first s3cret",
        "--api-key first sk-s3cret/Zm9v",
        "--config c.yaml",
    ],
)
def test_a_key_never_becomes_the_model(serve, line):
    Path("c.yaml").write_text("api-key: [first, s3cret]")
    said = serve(line)
    assert "MODEL" in said and "s3cret" not in said


@pytest.mark.parametrize(
    "keys", ["first --Xk29s3cret", "first -Xk29s3cret", "first --s3cret=x --s3cret2", "first --no-s3cret.a"]
)
def test_a_key_that_looks_like_a_flag_is_not_shown(serve, keys):
    said = serve(f"m --api-key {keys}")
    assert "--api-key=KEY" in said and "s3cret" not in said and "-X" not in said


@pytest.mark.parametrize("flag", ["--served-model-name a", "--api-key first", "--root-path"])
@pytest.mark.parametrize(
    "mistake",
    [
        "\\ --api-key s3cret",
        "' '",
        "\N{EM DASH}api-key s3cret",
        "\N{EN DASH}api-key=s3cret",
        "-\N{EN DASH}api-key s3cret",
        "'--api-key s3cret'",
        "--api-key\N{NO-BREAK SPACE}s3cret",
    ],
)
def test_a_mistyped_flag_is_not_taken_for_a_value(serve, flag, mistake):
    said = serve(f"m {flag} {mistake}")
    assert f"Argument {len(flag.split()) + 2} after `serve` looks like a mistyped flag" in said
    assert "s3cret" not in said


def test_a_value_may_have_spaces_and_dashes(serve):
    server = serve("m --served-model-name 'a --b' c\N{EM DASH}d '--served-model-name=--e f'")[1]
    assert server.served_model_name == ["a --b", "c\N{EM DASH}d", "--e f"]


@pytest.mark.parametrize("entry", ["api-key:s3cret", "api-key=s3cret", "api-key s3cret", "s3cret"])
def test_an_unknown_setting_without_a_value_is_refused_and_not_shown(serve, entry):
    Path("c.yaml").write_text(f"{{port: 1, {entry}}}")
    said = serve("m --config c.yaml")
    assert "Setting 2 in c.yaml has an unknown name" in said and "s3cret" not in said


def test_a_known_setting_may_be_blank(serve):
    Path("c.yaml").write_text("model:\nport:\ntp:\nspeculative_config:\nhf-overrides.a:\nignore-patterns: []")
    assert serve("m --config c.yaml")[1].port == 8000


@pytest.mark.parametrize("keys", ["first folder", "first Qwen/Qwen3-8B", "folder"])
def test_a_model_never_becomes_a_key(serve, keys):
    Path("folder").mkdir()
    Path("c.yaml").write_text("model: m")
    assert "ambiguous" in serve(f"--api-key {keys} --config c.yaml")
    engine, server, _ = serve("--api-key first second --config c.yaml")
    assert (engine.model, server.api_key) == ("m", ["first", "second"])


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("api-key:s3cret\n", "could not find expected ':'"),
        ("api-key: [s3cret}", "expected ',' or ']'"),
        ("api-key: @s3cret", "found character that cannot start any token"),
        ("api-key: *s3cret", "found undefined alias"),
        ("api-key: &$s3cret", "expected alphabetic or numeric character"),
        ("api-key: !s3'cret x", "could not determine a constructor for the tag"),
        ("api-key: [&s3cret a, &s3cret b]", "found duplicate anchor"),
    ],
)
def test_a_yaml_error_is_whole_and_quotes_nothing_from_the_file(serve, line, problem):
    Path("c.yaml").write_text(f"port: 1\n{line}")
    assert f"Line 2 of c.yaml is not valid YAML: {problem}. A value" in serve("m --config c.yaml")


def test_a_key_may_start_with_a_dash_after_an_equals_sign(serve):
    assert serve("m --api-key first --api-key=--second")[1].api_key == ["first", "--second"]


def test_the_end_of_the_flags_is_not_a_key(serve):
    engine, server, _ = serve("--api-key first -- Qwen/Qwen3-8B")
    assert (engine.model, server.api_key) == ("Qwen/Qwen3-8B", ["first"])


@pytest.mark.parametrize("model", ["Qwen/Qwen3-8B", "folder"])
def test_a_model_may_follow_the_keys(serve, model):
    Path("folder").mkdir()
    engine, server, _ = serve(f"--api-key a b {model}")
    assert (engine.model, server.api_key) == (model, ["a", "b"])


def test_the_manual_lists_every_flag_of_vllms_that_is_not_ours():
    manual = (Path(__file__).parents[2] / "docs/from-vllm.md").read_text()
    groups = [vllm_flags.NO_EFFECT_SWITCHES, vllm_flags.NO_EFFECT_SETTINGS, vllm_flags.NO_EFFECT_LISTS]
    groups += [vllm_flags.ONLY_AT, vllm_flags.OTHER_SPELLINGS, *vllm_flags.LACKING.values()]
    assert [flag for group in groups for flag in group if f"`{flag}`" not in manual] == []


@pytest.mark.parametrize("flag", ["--served-model-name", "--root-path", "-tp", "-cc", "--hf-overrides.a"])
def test_a_flag_without_its_value_does_not_swallow_the_next(serve, flag):
    said = serve(f"m {flag} --api-key SECRET")
    assert ("requires an argument" in said or "needs a value" in said) and "SECRET" not in said


def test_a_default_that_no_request_would_get_is_refused(serve):
    assert "n cannot have a default" in serve("""m --override-generation-config '{"n": 2}'""")


@pytest.mark.parametrize("level", ["-O0", "-O 0", "--optimization-level=0"])
def test_level_0_turns_off_what_no_key_turns_on(serve, level):
    switches = serve(f"m {level} -cc.pass_config.fuse_act_quant=true")[0].compilation_config
    assert switches[:3] == ({*NORM_FUSIONS, *ATTENTION_FUSIONS}, False, ())
    assert serve("m -O3")[0].compilation_config[:3] == (set(), True, ("optimization_level",))


def test_llama_4s_published_command(serve):
    given = """'{"attn_temperature_tuning": true, "temperature": 0.5}'"""
    engine, server, _ = serve(f"m --override-generation-config={given}")
    assert engine.hf_overrides == {"attn_temperature_tuning": True}
    assert server.override_generation_config == {"temperature": 0.5}


@pytest.mark.parametrize("name", [field.name for field in fields(EngineOptions) if field.type == int | None])
def test_every_optional_number_can_be_typed(serve, name):
    assert getattr(serve(f"m --{name} 2")[0], name) == 2


def test_a_chat_template_may_come_through_a_pipe(serve):
    """As with `--chat-template <(curl ...)`, which can be read only once."""
    reader, writer = os.pipe()
    os.write(writer, b"{{ messages }}")
    os.close(writer)
    with os.fdopen(reader):
        _, server, _ = serve(f"m --chat-template /dev/fd/{reader}")
    assert server.chat_template == "{{ messages }}"
