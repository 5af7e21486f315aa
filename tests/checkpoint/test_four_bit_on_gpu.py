"""Real quantizers' 4-bit checkpoints with 16-bit activations, which the CUDA kernels need."""

import os
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.support.engines import on_kernels, prompt_table, typical

FOLDERS = {
    "EIGHTFOLD_TEST_FOUR_BIT": "*",
    "EIGHTFOLD_TEST_FAMILIES": "*mxfp4",
    "EIGHTFOLD_TEST_CHECKPOINTS": "*nf4*",
}
TOLERANCE = 0.1  # in a log-probability; the mildest mistake in decoding a weight moves one by 1.9


def checkpoints():
    for variable, pattern in FOLDERS.items():
        if root := os.getenv(variable):
            for path in sorted(Path(root).glob(f"{pattern}/config.json")):
                yield pytest.param(path.parent, id=path.parent.name)


@pytest.mark.slow
@pytest.mark.parametrize("folder", list(checkpoints()))
def test_the_cuda_kernels_agree_with_the_cpu(folder, gpu, half):
    """Chunks of 31 tokens leave a short last one, which takes the kernels of decode."""
    expected = load_file(folder.parent / "expected" / f"{folder.name}.safetensors")
    llm = on_kernels(folder, gpu, dtype=str(half).removeprefix("torch."), max_num_batched_tokens=31)
    table = prompt_table(llm, expected["input_ids"].flatten().tolist())
    errors = table - expected["logits"].view(table.shape).log_softmax(-1)
    print(f"typical error {typical(errors):.4f}, and {typical(errors[-3:]):.4f} in the last chunk")
    assert typical(errors) < TOLERANCE and typical(errors[-3:]) < TOLERANCE
    assert not llm.plan.failures()
    if gpu.vendor == "nvidia":
        assert "cuda_w4a16" in {binding.kernel.name for binding in llm.plan}
