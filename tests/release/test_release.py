"""What release 0.1.0 promised. A later release may add to it, and may never take from it.

`surface.json` lists its public names. `stored.json` holds cache files that it wrote. Neither may be edited
to make a change pass.
"""

import inspect
import json
import re
import subprocess
import sys
import typing
from functools import reduce
from pathlib import Path

import pytest
import torch

import eightfold
import eightfold.ops
from tests.support.server import Server
from tests.support.stored import plan_on, stored_verdict, stored_winners

SURFACE = json.loads(Path(__file__).with_name("surface.json").read_text())
STORED = json.loads(Path(__file__).with_name("stored.json").read_text())

TWO_LAYERS = {"num_hidden_layers": 2}
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
# Between them, these bind all of the release's ops.
SET_UPS = [
    ("h100", "qwen3-8b", {"hf_overrides": TWO_LAYERS}),
    ("h100", "qwen3-8b", {"hf_overrides": TWO_LAYERS, "enable_lora": True}),
    ("h100", "qwen3-30b-a3b", {"hf_overrides": TWO_LAYERS}),
    ("h100", "qwen3-30b-a3b", {"hf_overrides": TWO_LAYERS | {"quantization_config": NF4}}),
    ("h100", "deepseek-r1", {"hf_overrides": {"num_hidden_layers": 5}}),
    ("rtx4090", "qwen3-8b", {"hf_overrides": TWO_LAYERS}),
    ("a100", "qwen3-30b-a3b", {"hf_overrides": TWO_LAYERS, "tensor_parallel_size": 2}),
]


def plans(real_configs):
    return [plan_on(card, real_configs / model, **options) for card, model, options in SET_UPS]


def named(path):
    return reduce(getattr, path.split("."), eightfold)


def assert_takes(function, released):
    """Every call that fitted the `released` parameters must still fit, and mean the same."""
    parameters = list(inspect.signature(function).parameters.values())
    written = [str(parameter.replace(annotation=parameter.empty)) for parameter in parameters]
    assert written[: len(released["positional"])] == released["positional"]
    assert set(released["keyword_only"]) <= set(written)
    for parameter, text in zip(parameters, written, strict=True):
        is_new = text not in released["positional"] + released["keyword_only"]
        assert not is_new or parameter.default is not parameter.empty or text.startswith("*")


def assert_has(value, attributes):
    assert [name for name in attributes.split() if not hasattr(value, name)] == []


def test_exported_names():
    assert set(SURFACE["exports"]["eightfold"]) <= set(eightfold.__all__)
    assert set(SURFACE["exports"]["eightfold.ops"]) <= set(eightfold.ops.__all__)
    assert all(named(name) for name in SURFACE["exports"]["eightfold"])
    assert issubclass(eightfold.EightfoldError, Exception)


@pytest.mark.parametrize("path", SURFACE["signatures"])
def test_signatures(path):
    assert_takes(named(path), SURFACE["signatures"][path])


@pytest.mark.parametrize("name", SURFACE["custom_ops"])
def test_custom_ops(name):
    arguments, results = SURFACE["custom_ops"][name].split(") -> ")
    schema = str(getattr(torch.ops.eightfold, name).default._schema)
    assert schema.startswith(arguments) and schema.endswith(f") -> {results}")


def test_llm_takes_every_keyword_and_returns_every_field(tiny):
    passes = eightfold.PassConfig(fuse_act_quant=False)
    config = eightfold.CompilationConfig(pass_config=passes, cudagraph_mode="NONE")
    keywords = SURFACE["engine_keywords"] | {"device": "cpu", "compilation_config": config}
    with eightfold.LLM(tiny.folder, **keywords) as llm:
        (output,) = llm.generate("a", eightfold.SamplingParams(max_tokens=1, logprobs=1))
        assert "linear" in str(llm.plan)
    (completion,) = output.outputs
    assert_has(output, SURFACE["outputs"]["request"])
    assert_has(completion, SURFACE["outputs"]["completion"])
    assert_has(completion.logprobs[0][completion.token_ids[0]], SURFACE["outputs"]["logprob"])


def run_command(*arguments):
    command = [sys.executable, "-m", "eightfold", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("command", SURFACE["commands"])
def test_flags(command):
    listed = set(re.findall(r"(?<![\w-])--?[A-Za-z][\w-]*", run_command(command, "--help").stdout))
    released = SURFACE["engine_flags"].split() + SURFACE["commands"][command].split()
    assert [flag for flag in released if flag not in listed] == []


def test_serve_takes_vllms_flags(tmp_path):
    (tmp_path / "flags.yaml").write_text("port: 0")
    flags = ["--config", str(tmp_path / "flags.yaml"), *" ".join(SURFACE["vllm_flags"]).split()]
    assert run_command("serve", "./absent", *flags).stderr.endswith("error: There is no folder './absent'.\n")


@pytest.fixture(scope="module")
def server(tiny):
    flags = "--device cpu --enable-auto-tool-choice --tool-call-parser hermes --trust-request-chat-template"
    with Server(tiny.folder, *flags.split(), "--served-model-name", "tiny") as server:
        yield server


def paths_in(value, prefix=""):
    """`choices.text` for {"choices": [{"text": ...}]}."""
    if isinstance(value, list):
        return {path for item in value for path in paths_in(item, prefix)}
    if not isinstance(value, dict):
        return set()
    below = [paths_in(item, f"{prefix}{key}.") for key, item in value.items()]
    return {prefix + key for key in value}.union(*below)


def ask(server, route, body):
    method, path = route.split()
    response = server.http.request(method, path, json=body)
    if response.headers.get("content-type", "").startswith("text/event-stream"):
        events = [event.removeprefix("data: ") for event in response.text.split("\n\n") if event]
        assert events[-1] == "[DONE]"
        return response.status_code, [json.loads(event) for event in events[:-1]]
    return response.status_code, response.json() if response.content else None


@pytest.mark.xdist_group("released server")
@pytest.mark.parametrize("call", SURFACE["calls"], ids=lambda call: call["route"])
def test_routes_give_their_fields(server, call):
    status, reply = ask(server, call["route"], call.get("body"))
    assert status == call["status"], reply
    assert [path for path in call["reply"].split() if path not in paths_in(reply)] == []


@pytest.mark.xdist_group("released server")
@pytest.mark.parametrize("route", SURFACE["request_fields"])
def test_routes_read_their_fields(server, route):
    """An unknown field is ignored, so a nonsensical value is refused only if its field is still read."""
    about = SURFACE["request_fields"][route]
    assert ask(server, route, about["least"])[0] == 200
    statuses = {
        name: ask(server, route, about["least"] | {name: [[0.5]]})[0] for name in about["all"].split()
    }
    assert {name: status for name, status in statuses.items() if status != 400} == {}


@pytest.mark.xdist_group("released server")
def test_metrics(server):
    listed = re.findall(r"^# TYPE (\S+)", server.http.get("/metrics").text, re.MULTILINE)
    assert [name for name in SURFACE["metrics"].split() if name not in listed] == []


def records_in(hint):
    """The named tuples in a type hint, such as `Tensor | Quantized`."""
    if hasattr(hint, "_fields"):
        return [hint]
    return [record for part in typing.get_args(hint) for record in records_in(part)]


@pytest.mark.parametrize("op", SURFACE["ops"])
def test_ops_take_their_arguments(op):
    released, reference = SURFACE["ops"][op], eightfold.reference(op)
    assert_takes(reference, released["signature"])
    parameters = inspect.signature(reference).parameters
    for name, fields in released["records"].items():
        (record,) = records_in(parameters[name].annotation)
        assert " ".join(record._fields).startswith(fields)


def test_objections_see_each_ops_problem(real_configs, own_kernels):
    assert len(SURFACE["ops"]) == 34
    asked = {}

    def watch(op):
        def objections(problem, device):
            asked[op] = problem, device
            return ["only watching"]

        eightfold.register_kernel(op=op, name="mine", run=eightfold.reference(op), objections=objections)

    # The first is bound only beside a built-in fusion, which a kernel for one of its parts may displace.
    for ops in (["norm_lora_shrink"], SURFACE["ops"]):
        for op in ops:
            watch(op)
        plans(real_configs)
    for op, released in SURFACE["ops"].items():
        problem, device = asked[op]
        assert_has(problem, f"dtype tokens {released['problem']}")
        assert_has(problem.tokens, "low high")
        assert_has(device, "vendor arch name sm_count shared_memory")


@pytest.fixture
def released_cache(empty_cache):
    for name, entry in STORED["files"].items():
        (empty_cache / name).parent.mkdir(parents=True, exist_ok=True)
        (empty_cache / name).write_text(json.dumps(entry))


def stored_in(folder):
    return {Path(name).stem: entry for name, entry in STORED["files"].items() if name.startswith(folder)}


def test_verdicts_of_format_1_open(released_cache):
    assert len(stored_in("verdicts/")) == 2
    for key, entry in stored_in("verdicts/").items():
        verdict = stored_verdict(key)
        assert {name: getattr(verdict, name) for name in entry["verdict"]} == entry["verdict"]


def test_winners_of_format_1_are_found(released_cache, real_configs):
    found = {winner for plan in plans(real_configs) for winner in stored_winners(plan)}
    assert found == {entry["outcome"]["winner"] for entry in stored_in("tuned/").values()}


def test_a_winner_of_format_1_serves(released_cache, real_configs):
    card, model, options = SET_UPS[0]
    assert STORED["serves"] in [row.tuned for row in plan_on(card, real_configs / model, **options).rows()]
