"""`eightfold serve --check`, and a start that reports all its blockers together."""

import json
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import eightfold
from eightfold import LLM, EightfoldError, __version__
from eightfold.checkpoint.tensors import TensorFiles
from eightfold.cli import main
from eightfold.dispatch.plan import Plan
from eightfold.errors import did_you_mean
from tests.support.engines import unwrapped


@pytest.fixture
def run(monkeypatch, capsys):
    """Returns the status and both streams. No kernel may be bound, no tensor read and no engine started."""

    def run(line):
        monkeypatch.setattr(sys, "argv", ["eightfold", *shlex.split(line)])
        monkeypatch.setattr("eightfold.console.log.handlers", [])
        with pytest.raises(SystemExit) as exited:
            main()
        return exited.value.code, *capsys.readouterr()

    monkeypatch.setattr("eightfold.server.run.never_block_on_output", lambda: None)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    monkeypatch.setattr(Plan, "settle", mock.Mock(side_effect=AssertionError("a plan was settled")))
    monkeypatch.setattr(TensorFiles, "read", mock.Mock(side_effect=AssertionError("a tensor was read")))
    monkeypatch.setattr("eightfold.server.run._serve", mock.Mock(side_effect=AssertionError("it started")))
    for download in ("snapshot_download", "hf_hub_download"):
        monkeypatch.setattr(f"huggingface_hub.{download}", lambda *_, **__: pytest.fail("the hub was asked"))
    return run


@pytest.fixture
def model(tiny, tmp_path):
    """A copy that a test may damage."""
    return shutil.copytree(tiny.folder, tmp_path / "model")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def blockers_in(text):
    """The topic and the message of each numbered blocker."""
    return re.findall(r"^  \d+\. \[(\w+)\] (.*)", text, re.MULTILINE)


def test_a_sound_line_passes(run, tiny):
    status, out, err = run(f"serve {tiny.folder} --device cpu --port 0 --async-scheduling --check")
    assert status == 0 and out.startswith("Nothing stops this start on CPU.\nFits: ")
    assert err.count("--async-scheduling has no effect") == 1


@pytest.mark.slow
def test_three_blockers_are_all_named_and_their_remedies_work(run, real_configs):
    line = f"serve {real_configs / 'deepseek-r1'} --enable-auto-tool-choice --check --gpu h200"
    status, out, err = run(f"{line} -pp 2 --tool-call-parser inkling")
    assert (status, out) == (2, "") and "error: 3 problems stop this start:" in err
    found = dict(blockers_in(err))
    assert "--pipeline-parallel-size" in found["flags"] and "--tensor-parallel-size" in found["flags"]
    assert found["parsers"].startswith("--tool-call-parser must be one of auto, ")
    assert "It fits with -tp 8," in found["fit"]

    status, out, _ = run(f"{line} -tp 8 --tool-call-parser auto")
    assert status == 0 and out.startswith("Nothing stops this start on 8 x h200 (sm_90).")


@pytest.mark.slow
def test_a_hybrid_model_is_answered_from_its_config(run, tmp_path):
    """Qwen3.5-35B-A3B's sizes."""
    sizes = {"hidden_size": 2048, "num_hidden_layers": 40, "vocab_size": 248_320, "head_dim": 256}
    sizes |= {"num_attention_heads": 16, "num_key_value_heads": 2, "max_position_embeddings": 262_144}
    sizes |= {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
    sizes |= {"shared_expert_intermediate_size": 512, "full_attention_interval": 4}
    sizes |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4}
    sizes |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    config = {"architectures": ["Qwen3_5MoeForConditionalGeneration"], "text_config": sizes}
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": fp8}))
    status, out, err = run(f"serve {tmp_path} --check --gpu h100")
    assert status == 0 and "a context of 262,144" in unwrapped(out) and "has no weights" in err
    status, _, err = run(f"serve {tmp_path} --check --gpu rtx4090")
    assert status == 2 and "It fits with -tp 2," in err


def test_replicas_on_one_gpu_must_fit_together(run, real_configs):
    line = f"serve {real_configs / 'qwen3-30b-a3b'} --check --gpu h100"
    status, out, _ = run(f"{line} -dp 3 --device cuda:0,cuda:1,cuda:1")
    assert status == 0 and "on 2 x h100" in out and "29.0 GiB of weights in 35.5 GiB" in out
    assert run(f"{line} -dp 4 --device cuda:0,cuda:1,cuda:1,cuda:1")[0] == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--gpu h200 -dp 4 -ep", "-tp 8 -dp 1,"),
        ("--gpu h200 -dp 8", "-tp 8 for each replica (64 GPUs, unless you lower -dp),"),
        ("--gpu h100 -dp 8", "-tp 16, over several machines (--nnodes) and without -dp,"),
    ],
)
def test_the_size_that_fits_allows_for_replicas(run, real_configs, flags, advice):
    line = f"serve {real_configs / 'deepseek-r1'} --check"
    assert f"It fits with {advice}" in run(f"{line} {flags}")[2]


def test_an_uneven_split_names_the_smallest_size_that_fits(run, real_configs):
    line = f"serve {real_configs / 'qwen3-8b'} --max-model-len 32k --check --gpu rtx2080ti"
    line += " --max-num-batched-tokens 8192 --max-num-seqs 256"
    err = run(f"{line} -tp 3")[2]
    assert "Sizes that work: 1, 2, 4" in err and "It fits with -tp 4," in err
    assert [run(f"{line} -tp {ranks}")[0] for ranks in (2, 4)] == [2, 0]


@pytest.mark.parametrize(
    ("flags", "advised"),
    [
        ("", ["--gpu-memory-utilization"]),
        ("--max-model-len 100k", ["--max-model-len", "--gpu-memory-utilization"]),
        ("--gpu-memory-utilization 0.97 --max-num-seqs 256", ["--max-num-seqs"]),
    ],
)
def test_the_flags_that_are_advised_fit(run, real_configs, flags, advised):
    line = f"serve {real_configs / 'gpt-oss-20b'} --check --gpu t4 {flags}"
    status, _, err = run(line)
    added, context = re.search(r"It fits if you add `(.*)`, at a context of ([\d,]+\d)", err).groups()
    assert status == 2 and added.split()[::2] == advised
    status, out, _ = run(f"{line} {added}")
    assert status == 0 and f"a context of {context}." in unwrapped(out)


@pytest.mark.parametrize("check", ["--check", ""])
def test_every_kind_of_blocker_is_found_at_once(run, model, check):
    edit_config(model, architectures=["MambaForCausalLM"], quantization_config={"quant_method": "hqq"})
    (model / "tokenizer.json").write_text("{")
    flags = "--max-modle-len 9 --seed x --max-num-seqs 0 --reasoning-parser ling3 --enable-sleep-mode"
    status, _, err = run(f"serve {model} --device cpu --port 0 {flags} {check}")
    found = blockers_in(err)
    assert status == 2
    assert [topic for topic, _ in found] == [*["flags"] * 4, "parsers", "architecture", "format", "tokenizer"]
    causes = [
        "--enable-sleep-mode",
        "'--max-model-len'?",
        "--seed",
        "--max-num-seqs",
        "ling3",
        "Mamba",
        "hqq",
    ]
    assert all(cause in message for cause, (_, message) in zip(causes, found, strict=False))


@pytest.mark.parametrize("check", ["--check", ""])
def test_the_servers_blockers_come_with_the_models(run, model, tmp_path, check):
    (model / "model.safetensors").write_bytes(b"cut")
    (tmp_path / "adapter_config.json").write_text('{"r": 64}')
    flags = f"--lora-modules a={tmp_path} --chat-template '{{% if %}}' --ssl-certfile absent.pem"
    flags += " --tool-call-parser openai --reasoning-parser qwen3 --max-model-len 1M"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, err = run(f"serve {model} --device cpu --port {taken.getsockname()[1]} {flags} {check}")
    causes = ["--enable-lora", "--ssl-certfile", "go together", "chat template", "Cannot listen"]
    causes += ["max_model_len is", "model.safetensors", "--max-lora-rank 64"]
    assert status == 2
    assert all(cause in message for cause, (_, message) in zip(causes, blockers_in(err), strict=True))


def test_llm_reports_its_blockers_together(model):
    (model / "tokenizer.json").write_text("{")
    with pytest.raises(EightfoldError, match="4 problems stop this start") as raised:
        LLM(model, device="cpu", quantization="ascend", kv_cache_memory_bytes=2**50, kernel="linear=absent")
    assert [topic for topic, _ in blockers_in(str(raised.value))] == ["flags", "flags", "tokenizer", "fit"]


def test_missing_weights_block_a_start_here_and_pickles_block_one_anywhere(run, model):
    (model / "model.safetensors").unlink()
    assert "has no .safetensors file" in run(f"serve {model} --check --device cpu --port 0")[2]
    assert run(f"serve {model} --check --device cpu --port 0 --load-format dummy")[0] == 0
    assert run(f"serve {model} --check --gpu h100")[0] == 0
    (model / "pytorch_model.bin").touch()
    assert "Pickled weights" in run(f"serve {model} --check --gpu h100")[2]


def test_an_unknown_gpu_does_not_hide_the_models_blockers(run, model):
    found = blockers_in(run(f"serve {model} --check --gpu h1000 -q ascend")[2])
    assert [topic for topic, _ in found] == ["device", "flags"] and "Did you mean 'h100'?" in found[0][1]


@pytest.mark.parametrize(
    "line", ["--api-kye first s3cret", "--api-key first --s3cret --s3cret2 --port s3cret", "--typo=1 /s3cret"]
)
def test_a_stray_key_is_neither_shown_nor_looked_up(run, line):
    status, _, err = run(f"serve {line} --check")
    assert status == 2 and "s3cret" not in err


# What published launch lines hold. Each entry is a flag with a usual value.
WORKS = """
    --tensor-parallel-size 2 | --tensor-parallel 2 | --trust-remote-code | --max-model-len 128 | --seed 1
    --gpu-memory-utilization 0.95 | --enable-expert-parallel | --served-model-name a | --port 8001
    --host 0.0.0.0 | --max-num-batched-tokens 8192 | --max-num-seqs 64 | --enforce-eager | --dtype bfloat16
    --kv-cache-dtype fp8 | --kv-cache-dtype fp8_e4m3 | --kv-cache-dtype bfloat16 | --quantization fp8
    --enable-prefix-caching | --no-enable-prefix-caching | --generation-config vllm | --generation-config auto
    --speculative-config '{"method": "ngram", "num_speculative_tokens": 3}' | --hf-overrides {}
    --compilation-config '{"cudagraph_mode": "PIECEWISE"}' | --chat-template '{{ messages }}'
    --nnodes 1 | --node-rank 0 | --master-addr 127.0.0.1 | --master-port 29501 | --config /dev/null
    --enable-auto-tool-choice --tool-call-parser hermes | --data-parallel-size 2
"""
NOTICED = """
    --block-size 128 | --async-scheduling | --mm-encoder-tp-mode data | --attention-backend FLASHINFER
    --moe-backend triton | --limit-mm-per-prompt '{"image": 0}' | --mm-processor-cache-gb 0 | --swap-space 16
    --enable-chunked-prefill | --no-enable-chunked-prefill | --language-model-only | --disable-log-requests
    --config-format mistral | --distributed-executor-backend mp | --distributed-executor-backend ray
    --allowed-local-media-path / | --mm-encoder-attn-backend TORCH_SDPA | --mm-processor-cache-type shm
    --attention-config.use_trtllm_attention=0 | --disable-cascade-attn | --mamba-ssm-cache-dtype float32
    --kernel-config {} | --mm-processor-kwargs {} | --linear-backend cutlass | --enable-flashinfer-autotune
    --max-cudagraph-capture-size 64 | --headless | --chat-template-content-format string | --runner generate
    --mamba-cache-mode align | --media-io-kwargs '{"video": {"num_frames": -1}}'
    --tokenizer-mode auto | --tokenizer-mode mistral | --tokenizer-mode deepseek_v32
    --load-format fastsafetensors | --load-format runai_streamer | --load-format mistral
"""
REFUSED = """
    --reasoning-parser-plugin parser.py | --data-parallel-address 127.0.0.1 | --data-parallel-rpc-port 13345
    --data-parallel-rank 1 | --logits-processors a:B | --kv-transfer-config {} | --tool-server demo
    --pipeline-parallel-size 2 | --runner pooling | --tokenizer-mode deepseek_v4 | --tokenizer-mode inkling
    --quantization modelopt | --quantization ascend | --quantization int8_per_channel_weight_only
    --data-parallel-size-local 4
"""
PARSERS = {
    "--tool-call-parser": (
        "qwen3_coder qwen3_xml minimax_m2 glm45 glm47 kimi_k2 gemma4 mistral hermes deepseek_v32 openai",
        "minimax_m3 step3p5 hy_v3 lfm2 poolside_v1 deepseek_v4 inkling internlm muse_glimmer ling3 mimo "
        "seed_oss",
    ),
    "--reasoning-parser": (
        "qwen3 glm45 minimax_m2 gemma4 kimi_k2 mistral deepseek_r1 deepseek_v3",
        "minimax_m3 step3p5 hy_v3 poolside_v1 nemotron_v3 nano_v3 deepseek_v4 inkling muse_glimmer ling3 "
        "mimo",
    ),
}


def entries(text):
    return [entry.strip() for entry in re.split(r"[|\n]", text.strip())]


def parser_flags(column):
    return [f"{flag} {name}" for flag, names in PARSERS.items() for name in names[column].split()]


@pytest.fixture
def check(run, real_configs):
    small = "--hf-overrides.num_hidden_layers=1 --check --gpu h100"
    return lambda flags: run(f"serve {real_configs / 'qwen3-8b'} {small} {flags}")


@pytest.mark.parametrize("flags", entries(WORKS) + parser_flags(0))
def test_a_usual_flag_works(check, flags):
    assert check(flags)[0] == 0


@pytest.mark.parametrize("flags", entries(NOTICED))
def test_a_flag_for_vllms_insides_or_images_gets_one_notice(check, flags):
    status, _, err = check(flags)
    name = re.split("[ =]", flags)[0]
    assert status == 0 and len(re.findall(f"^note: {name} .*has no effect", err, re.MULTILINE)) == 1


@pytest.mark.parametrize("flags", entries(REFUSED) + parser_flags(1))
def test_a_missing_feature_is_refused_by_name(check, flags):
    status, _, err = check(flags)
    error = err.partition("error: ")[2]
    assert status == 2 and flags.split()[0].removeprefix("--") in error and "No such option" not in error


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--prot", "--port"),
        ("--max-model-length", "--max-model-len"),
        ("--enable-chunked-prefil", "--enable-chunked-prefill"),
        ("--expert-parallel-size", None),
        ("--enable-metrics", None),
        ("--disable-tqdm", None),
        ("-xp", None),
    ],
)
def test_a_spelling_is_suggested_only_if_it_is_close(run, typed, meant):
    err = run(f"serve m {typed} 1")[2]
    assert re.findall("Did you mean '(.*)'", err) == ([meant] if meant else [])


def test_an_empty_name_is_close_to_nothing():
    assert did_you_mean("", ["linear"]) == ""


def test_version(run):
    assert run("--version") == (0, f"eightfold {__version__}\n", "")


def test_the_version_is_known_in_a_source_tree_that_is_not_installed():
    # Without site-packages there is no metadata to read the version from.
    program = "import eightfold; print(eightfold.__version__)"
    source = Path(eightfold.__file__).parents[1]
    printed = subprocess.check_output([sys.executable, "-S", "-c", program], cwd=source, text=True)
    assert printed == f"{__version__}\n"


@pytest.mark.parametrize("line", ["launch", "--verison", "serve", "chat m --seed x", "serve m --gpu h100"])
def test_every_error_starts_alike(run, line):
    status, out, err = run(line)
    assert (status, out) == (2, "") and err.startswith("error: ") and err.count("\n") == 1
