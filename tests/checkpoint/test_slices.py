"""A slice of a weight holds exactly the values that the whole has there."""

import pytest
import torch

from eightfold.checkpoint.dummy import DummyWeights
from eightfold.checkpoint.formats import Scheme, read_scheme
from eightfold.checkpoint.shard import ExpertsShard
from eightfold.checkpoint.stored import StoredWeights
from eightfold.checkpoint.tensors import TensorFiles
from eightfold.checkpoint.weight import dequantized
from eightfold.dispatch.hardware.device import INTERPRETER
from eightfold.parallel import Group
from tests.support.tiny import FORMATS, FOUR_BIT, write_tiny

DOWN = "model.layers.0.mlp.down_proj"


def source_of(folder, fmt, at_load=False):
    """Without a folder, dummy weights."""
    scheme = read_scheme({"quantization_config": (FORMATS | FOUR_BIT)[fmt].config}, None) if fmt else Scheme()
    rest = scheme, INTERPRETER, torch.float32, at_load
    return (
        StoredWeights(TensorFiles([folder / "model.safetensors"]), *rest) if folder else DummyWeights(*rest)
    )


def values(lazy):
    held = [part for part in lazy.read()[1:] if part is not None]
    assert all(part.is_contiguous() for part in held)
    assert sum(part.untyped_storage().nbytes() for part in held) == lazy.size(torch.float32)
    return dequantized(lazy, torch.float32).read().values


@pytest.mark.parametrize("stored", [True, False], ids=["stored", "dummy"])
@pytest.mark.parametrize(
    "fmt", [None, "at load", "block", "autofp8", "fbgemm", "nf4", "awq", "gptq", "w4a16-act-order"]
)
def test_rows_and_columns(fmt, stored, tmp_path, monkeypatch):
    monkeypatch.setattr("eightfold.checkpoint.dummy._DRAWN_AT_ONCE", 50 * 328)
    at_load, fmt = fmt == "at load", None if fmt == "at load" else fmt
    folder = write_tiny(tmp_path, fmt=fmt, num_hidden_layers=1).folder if stored else None
    source = source_of(folder, fmt, at_load)
    whole = values(source.linear(DOWN, 192, 328))
    for size in (2, 8):  # shares of 164 columns, and of 41, which start inside a byte
        groups = [Group(rank, size) for rank in range(size)]
        by_rows = [source.linear(DOWN, 192, 328, rows=group.share(192)) for group in groups]
        by_columns = [source.linear(DOWN, 192, 328, columns=group.share(328)) for group in groups]
        for axis, shares in enumerate((by_rows, by_columns)):
            assert torch.equal(torch.cat([values(share) for share in shares], axis), whole)
            assert (
                len({(share.k, share.format) for share in shares}) == 1
            )  # so all ranks bind the same kernels


@pytest.mark.parametrize("fmt", ["block", "nf4", "fbgemm", "nvfp4", "mxfp4"])
def test_experts(fmt, tmp_path):
    tiny = write_tiny(tmp_path, "llama4_text", fmt, num_hidden_layers=1)
    if fmt == "fbgemm":
        tiny.fuse_experts(stack=lambda scales: torch.stack(scales).mT)
    source, name = source_of(tiny.folder, fmt), "model.layers.0.feed_forward.experts"
    whole = ExpertsShard(4, 192, 128, experts=range(4), channels=range(128))
    own = whole._replace(experts=range(1, 3), channels=range(32, 64))
    gate_up, down = map(values, source.experts(name, whole, input_major=True))
    own_gate_up, own_down = map(values, source.experts(name, own, input_major=True))
    assert torch.equal(own_gate_up, gate_up.view(4, 2, 128, 192)[1:3, :, 32:64].flatten(0, 2))
    assert torch.equal(own_down, down.view(4, 192, 128)[1:3, :, 32:64].flatten(0, 1))


def test_vectors_and_tables(tiny):
    for source in (source_of(tiny.folder, "block"), source_of(None, "block")):
        for declared in (("model.norm.weight", 192), ("model.embed_tokens.weight", 272, 192)):
            assert torch.equal(source.tensor(*declared, rows=range(5, 9))(), source.tensor(*declared)()[5:9])
