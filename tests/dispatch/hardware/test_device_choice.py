"""A start names its device, and says why a GPU is not used. Cards, drivers and builds are stand-ins."""

import importlib.util
import json
import sys
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from eightfold import LLM, EightfoldError
from eightfold.cli import main
from eightfold.dispatch.hardware import unused_gpu
from eightfold.dispatch.hardware.cards import absent_device, announce_device, find_device

NVIDIA = ("0x10de", "0x030200")
AMD = ("0x1002", "0x120000")
NVIDIA_NETWORK_BRIDGE = ("0x10de", "0x068000")
OTHER_DISPLAY = ("0x1a03", "0x030000")


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Makes up a machine on which PyTorch has no GPU."""

    def fail_to_start():
        raise RuntimeError("CUDA unknown error\nwith a trace")

    def machine(cards, cuda=None, hip=None, driver=None, kfd=False, variables=None):
        for slot, (vendor, kind) in enumerate(cards):
            folder = tmp_path / "pci" / str(slot)
            folder.mkdir(parents=True)
            (folder / "vendor").write_text(f"{vendor}\n")
            (folder / "class").write_text(f"{kind}\n")
        if kfd:
            (tmp_path / "kfd").touch()
        monkeypatch.setattr(unused_gpu, "_PCI_DEVICES", tmp_path / "pci")
        monkeypatch.setattr(unused_gpu, "_AMD_DRIVER", tmp_path / "kfd")
        monkeypatch.setattr(unused_gpu, "nvidia_driver", lambda: driver)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
        monkeypatch.setattr(torch.cuda, "init", fail_to_start)
        for prefix in ("CUDA", "HIP", "ROCR"):
            monkeypatch.delenv(f"{prefix}_VISIBLE_DEVICES", raising=False)
        for name, value in (variables or {}).items():
            monkeypatch.setenv(name, value)

    return machine


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["eightfold", *map(str, arguments)])
        monkeypatch.setattr("eightfold.console.log.handlers", [])
        with pytest.raises(SystemExit):
            main()
        return capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("setup", "reason"),
    [
        (
            {"cards": [NVIDIA], "cuda": "13.0", "driver": "570.86.15"},
            "570.86.15, and PyTorch for CUDA 13.0 needs 580",
        ),
        ({"cards": [AMD, NVIDIA], "cuda": "12.6", "driver": "470.1"}, "CUDA 12.6 needs 525"),
        ({"cards": [NVIDIA], "cuda": "13.0"}, "no working NVIDIA driver"),
        ({"cards": [AMD], "cuda": "13.0"}, "is built for CUDA. Install PyTorch for ROCm"),
        ({"cards": [NVIDIA], "hip": "7.2"}, "is built for ROCm. Install PyTorch for CUDA"),
        ({"cards": [AMD, NVIDIA]}, "is a CPU-only build. Install PyTorch for CUDA"),
        ({"cards": [], "driver": "580.65"}, "is a CPU-only build"),
        ({"cards": [AMD], "hip": "7.2"}, "kfd is missing"),
        (
            {
                "cards": [NVIDIA],
                "cuda": "13.0",
                "driver": "580.65",
                "variables": {"CUDA_VISIBLE_DEVICES": ""},
            },
            "CUDA_VISIBLE_DEVICES='' hides it",
        ),
        (
            {"cards": [AMD], "hip": "7.2", "kfd": True, "variables": {"HIP_VISIBLE_DEVICES": "8"}},
            "HIP_VISIBLE_DEVICES='8' hides it",
        ),
        ({"cards": [NVIDIA], "cuda": "13.0", "driver": "580.65"}, "cannot start it: CUDA unknown error"),
    ],
)
def test_an_unused_gpu_is_explained(setup, reason, machine, caplog):
    machine(**setup)
    assert not find_device("auto").is_gpu
    (notice,) = caplog.messages
    assert notice.startswith("Falling back to the CPU.")
    assert reason in notice
    with pytest.raises(EightfoldError, match=reason):
        find_device("cuda")


@pytest.mark.parametrize(
    ("cards", "asked"), [([NVIDIA_NETWORK_BRIDGE, OTHER_DISPLAY], "auto"), ([NVIDIA], "cpu")]
)
def test_no_notice_without_a_gpu_or_if_the_cpu_was_asked_for(cards, asked, machine, caplog):
    machine(cards)
    assert not find_device(asked).is_gpu
    assert caplog.messages == []


def test_doctor_explains_an_unused_gpu(machine, run):
    machine([AMD], cuda="13.0")
    assert "none that PyTorch can use: This machine has an AMD GPU" in run("doctor").out
    report = json.loads(run("doctor", "--json").out)
    assert "Install PyTorch for ROCm" in report["environment"]["gpu_error"]


def test_an_llm_names_its_device(tiny, capsys, caplog):
    LLM(tiny.folder, device="cpu")
    assert capsys.readouterr().err.startswith("Running on the CPU.\n")
    assert caplog.messages == []


def test_a_command_names_its_device(tiny, run):
    printed = run("generate", tiny.folder, "Hi", "--device", "cpu", "--max-tokens", 1)
    assert printed.err.startswith("Running on the CPU.\n")
    assert "Running on" not in printed.out


def test_a_gpu_is_named_with_its_index(capsys):
    announce_device(replace(absent_device("h100"), index=3))
    assert capsys.readouterr().err == "Running on h100 (sm_90), cuda:3.\n"


def test_installing_leaves_the_compilers_of_torch_alone():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    assert [name for name in project["dependencies"] if name.startswith(("triton", "nvidia-"))] == []


def test_doctor_names_the_extra_that_compiling_needs(run, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: None if name == "triton" else find_spec(name)
    )
    assert "`compile` extra" in run("doctor", "--gpu", "h100").err
