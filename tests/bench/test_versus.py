"""The benchmark beside the peers, on the CPU with made-up peers and times."""

import json
import subprocess
import sys
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import pytest
import torch

from benchmarks.common import settled_plan
from benchmarks.versus import rows
from eightfold import ops
from eightfold.dispatch import Plan
from eightfold.dispatch.hardware.cards import absent_device
from eightfold.dispatch.hardware.device import CPU
from eightfold.dispatch.trial.compare import mismatch

pytestmark = pytest.mark.slow

# In a process of its own, because it forks.
REHEARSAL = """
import os
from unittest import mock

from benchmarks.versus import __main__, measure, peers, rows
from eightfold.dispatch.hardware.device import CPU, Device
from eightfold.kernels.gemm.op import linear

def peer(spoil):
    return lambda gemm, quantizes: (
        lambda weight: spoil(linear(gemm.x, weight, gemm.scale, (128, 128))), (gemm.weight,)
    )

peers.GEMM_PEERS.update(
    DeepGEMM=peer(lambda out: out),
    CUTLASS=peer(lambda out: out if len(out) == 1 else os.abort()),
    cuBLASLt=peer(lambda out: 1.1 * out),
)
del peers.GEMM_PEERS["DeepGEMM+PDL"], peers.ATTENTION_PEERS["cuDNN"]
Device.fp8 = "e4m3"
measure.find_device = lambda *_: CPU
measure.all_rows = lambda _: [
    *(rows.GemmRow(m, 128, 256) for m in (1, 4, 512)),
    rows.GemmRow(1, 128, 256, "odd"),
    rows.AttentionRow(2, 32, 8, "decode"),
]
is_ours = lambda calls: calls[0].func.__qualname__.startswith("_ours")
measure.Replay = lambda calls: mock.Mock(microseconds=lambda: 2.0 if is_ours(calls) else 3.0)
__main__.main()
"""


def test_a_peer_that_is_missing_wrong_or_crashes_costs_only_its_column(tmp_path):
    command = [sys.executable, "-c", REHEARSAL, "--phase", "measure", "--out", tmp_path]
    out = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True
    ).stdout
    results = json.loads((tmp_path / "results.json").read_text())
    assert len(results["rows"]) == 5 and list(results["lost"]) == ["CUTLASS"]
    first, second = (row["microseconds"]["scaled_mm"] for row in results["rows"][:2])
    assert (first["CUTLASS"], second["Eightfold"], second["DeepGEMM"]) == (3.0, 2.0, 3.0)
    assert [second[name].partition(":")[0] for name in ("CUTLASS", "cuBLASLt", "Marlin")] == [
        "lost",
        "wrong",
        "absent",
    ]
    assert "scaled_mm, M <= 128, against the fastest peer 2 of 2 rows 1.500x" in " ".join(out.split())
    assert "cuBLASLt: wrong in 6 cell(s)" in out
    assert "1.50x" in ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()


def test_the_warm_up_tries_the_very_problems_that_the_ops_bind():
    device = absent_device("h100")
    assert sum(row.suite == "gemm" for row in rows.all_rows(device)) == 49
    row, warmed, used = rows.GemmRow(512, 128, 256), Plan(device), set()
    row.bind(warmed)

    def bind(op, problem, _):
        used.add(binding := warmed.bind(op, problem))
        return mock.Mock(kernel=binding.kernel, run=op.reference)

    expected = set(warmed)
    gemm = row.operands(mock.Mock(torch=torch.device("cpu")), row.m)
    with mock.patch.object(ops.functions, "bind_on_demand", bind):
        ops.fp8_linear(gemm.x, gemm.weight, gemm.scale)
        ops.scaled_mm(*gemm.quantized, gemm.weight, gemm.scale)
    assert used == expected


def test_the_int4_rows_give_marlin_gptqs_layout(monkeypatch):
    def marlin_gemm(x, _, packed, _bias, scales, *rest):
        """A word holds eight inputs, lowest first. Scale j of 64 is that of output 8 (j % 8) + j // 8."""
        codes = torch.stack([packed >> shift & 0xF for shift in range(0, 32, 4)], dim=1).flatten(0, 1)
        outputs = torch.arange(packed.shape[1])
        scales = scales[:, outputs // 64 * 64 + outputs % 8 * 8 + outputs % 64 // 8]
        return (x.float() @ ((codes - 8) * scales.float().repeat_interleave(128, dim=0))).to(x.dtype)

    library = mock.Mock(gptq_marlin_repack=lambda packed, *_: packed, marlin_gemm=marlin_gemm)
    monkeypatch.setattr("benchmarks.versus.peers._vllm", lambda: library)
    monkeypatch.setattr("benchmarks.versus.peers._import", lambda _: mock.Mock())
    row = rows.Int4Row(7, 128, 384)
    entrants = list(row.entrants(settled_plan(CPU, row.bind)))
    assert [entrant.name for entrant in entrants] == ["Eightfold", "Marlin"]
    for entrant in entrants:
        call, cold = entrant.prepare()
        assert mismatch(call(*cold), *entrant.right_answers, tolerance=1e-2) is None
