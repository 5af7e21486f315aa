"""Triton 3.3 cannot compile a float16 dot for sm_75. `make compile-matrix` runs this with it installed."""

import json
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from tests.support.tiny import write_tiny


@pytest.mark.skipif(not metadata.version("triton").startswith("3.3."), reason="needs Triton 3.3")
def test_the_failure_costs_one_line_and_the_plan_is_complete(tmp_path):
    write_tiny(tmp_path, "qwen3", "block", head_dim=128)
    command = [sys.executable, "-m", "eightfold", "doctor", tmp_path, "--arch", "sm_75", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "is outside the supported 3.6 to 3.9" in done.stderr and "runs in float16" in done.stderr

    (line,) = [line for line in done.stderr.splitlines() if "set aside" in line]
    assert "attention kernel 'triton'" in line and "PassManager::run failed" in line
    assert len(done.stderr.splitlines()) < 8
    assert "Unsupported conversion from f16 to f16" in Path(re.search(r"\(log: (.*)\)", line)[1]).read_text()
    served = {(row["op"], row["kernel"]) for row in json.loads(done.stdout)["plan"]}
    assert served == {
        ("attention", "reference"),
        *(("linear", name) for name in ("cuda_sm75", "decode_blas", "torch")),
        *((op, "triton") for op in ("add_norm", "rope_cache", "silu_mul")),
    }
