"""What is refused before ranks serve, and what `doctor` says of them."""

import json
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from typer.testing import CliRunner

from eightfold import EightfoldError
from eightfold.cli import app
from eightfold.config.engine_options import EngineOptions
from eightfold.dispatch.hardware.cards import absent_device
from eightfold.engine.distributed.agreement import require_same_setup
from eightfold.engine.distributed.collective_check import check_collectives
from eightfold.engine.distributed.launch import local_devices
from eightfold.engine.startup.model_spec import read_spec
from eightfold.parallel.backends import GlooGroup
from eightfold.parallel.control_plane import ControlPlane


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 0}, "tensor_parallel_size must be an integer from 1"),
        ({"tensor_parallel_size": 3, "nnodes": 2}, "a multiple of nnodes, which is 2"),
        ({"node_rank": 1}, "node_rank must be an integer from 0 to 0"),
        ({"master_addr": "tcp://host"}, "master_addr must be a host name or an address"),
        ({"tensor_parallel_size": 4, "device": "cuda:0,cuda:1"}, "a cuda:N for each of 4 rank"),
    ],
)
def test_options(options, message):
    with pytest.raises(EightfoldError, match=message):
        EngineOptions(model="any", **options)


def test_too_few_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    card, options = replace(absent_device("t4"), index=2), EngineOptions(model="any", tensor_parallel_size=4)
    assert local_devices(replace(options, nnodes=2), card) == ["cuda:2", "cuda:3"]
    with pytest.raises(
        EightfoldError, match="needs 4 GPUs on this machine, from cuda:2 on, but PyTorch sees 4"
    ):
        local_devices(options, card)


def test_unlike_cards_are_named(tiny):
    options, said = EngineOptions(model=tiny.folder), []
    control = mock.Mock(exchange=lambda facts: said.append(facts) or said)
    for _ in range(2):
        require_same_setup(control, read_spec(options, absent_device("rtx3090")))
    with pytest.raises(
        EightfoldError, match=r"like cards, but rank 0 has rtx3090 .* rank 2 has a10 \(sm_86\)"
    ):
        require_same_setup(control, read_spec(options, absent_device("a10")))


def test_a_wrong_collective_stops_the_start():
    control = ControlPlane()
    control.group = GlooGroup(dist.HashStore(), 0, 1, timeout=30)
    assert not check_collectives(control, torch.bfloat16, torch.device("cpu"), graphs=True)
    control.group.reduce_scatter = lambda x: x.roll(1)
    with pytest.raises(EightfoldError, match=r"wrong results.*NCCL_P2P_DISABLE"):
        check_collectives(control, torch.bfloat16, torch.device("cpu"), graphs=True)


def test_doctor_shows_each_rank(real_configs, monkeypatch):
    monkeypatch.setattr(
        "eightfold.dispatch.trial.judge.Trials.applies_to", lambda *_: False
    )  # compiles nothing
    arguments = ["doctor", str(real_configs / "qwen3-30b-a3b"), "-tp", "8", "--gpu", "h200"]
    arguments += ["--hf-overrides", '{"num_hidden_layers": 2}']
    ranks = json.loads(CliRunner().invoke(app, [*arguments, "--json"], catch_exceptions=False).stdout)[
        "ranks"
    ]
    assert [rank["rank"] for rank in ranks] == [*range(8)]
    assert all("128 of 2048x96 FP8 128x32" in rank["shapes"] and rank["memory"]["fits"] for rank in ranks)
    text = CliRunner().invoke(app, arguments).stdout
    assert "On each of ranks 0, 1, 2, 3, 4, 5, 6, 7 of 8:" in text and text.count("Kernels on h200") == 1
