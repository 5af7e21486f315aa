"""How layers are cut, from the config alone; and the order in which pieces travel."""

from functools import partial

import pytest
import torch

from eightfold import EightfoldError
from eightfold.config.engine_options import EngineOptions
from eightfold.dispatch import Plan
from eightfold.dispatch.hardware.cards import absent_device
from eightfold.engine.startup.model_spec import read_spec
from eightfold.kernels.common.fp8 import dequantize, quantize
from eightfold.layers.sequence_parallel import SequenceParallel
from eightfold.parallel import Group, Pending


def declared(model, size, rank=0, card="h100", **options):
    options = EngineOptions(model=model, tensor_parallel_size=size, **options)
    return read_spec(options, absent_device(card), rank).with_dummy_weights()


@pytest.mark.parametrize(
    ("size", "changes", "message"),
    [
        (3, {}, r"32 attention heads\. Sizes that work: 1, 2, 4, 8, 16, 32\."),
        (6, {"num_attention_heads": 24}, r"4 KV heads\. Sizes that work: 1, 2, 4, 8, 12, 24\."),
        (8, {"moe_intermediate_size": 100}, "width of 100.*1, 2, 4; so does 8 with enable_expert_parallel"),
    ],
)
def test_a_size_that_cannot_work_is_refused_with_those_that_can(size, changes, message, real_configs):
    with pytest.raises(EightfoldError, match=message):
        declared(real_configs / "qwen3-30b-a3b", size, hf_overrides=changes)


@pytest.mark.parametrize("size", [4, 8])
@pytest.mark.parametrize("experts", [False, True])
def test_a_width_of_768_is_cut_inside_its_blocks_and_stays_on_fp8_kernels(size, experts, real_configs):
    model, problems = (
        partial(declared, real_configs / "qwen3-30b-a3b", hf_overrides={"num_hidden_layers": 4}),
        [],
    )
    for rank in (0, size - 1):
        share = model(size, rank, enable_expert_parallel=experts)
        share.bind(plan := Plan(share.device), 8192, 16)
        problems.append({(binding.op, binding.problem) for binding in plan})
        assert share.size < 1.05 * model(1).size / size
    assert problems[0] == problems[1]
    assert not any(binding.kernel.name == "reference" for binding in plan)
    grouped = [
        binding for binding in plan if "grouped" in binding.op.name and not binding.problem.tokens.high
    ]
    assert {binding.problem.k for binding in grouped} == {2048, 768 if experts else 768 // size}
    assert all(binding.kernel.takes_fp8 for binding in grouped)


class Echo(Group):
    """Rank 1 of 3, where the others have what it has. It lists what happens, in order."""

    def __init__(self):
        super().__init__(1, 3)
        self.events = []

    def _start(self, collective, x, overlap):
        self.events.append(collective)
        return Pending(lambda: self._finish(collective, x))

    def _finish(self, collective, x):
        self.events.append("wait")
        return torch.cat([x] * 3) if collective == "all_gather" else x.chunk(3)[1]


@pytest.mark.parametrize(("tokens", "count"), [(1, 1), (255, 1), (256, 2), (2051, 4)])
def test_a_piece_travels_while_another_is_multiplied(tokens, count):
    group = Echo()
    pieces = SequenceParallel(group, tokens, torch.zeros(tokens, dtype=torch.int32), overlap=True)
    own = pieces.reduce_scatter(torch.ones(tokens, 4))

    bucket = pieces.bucket

    def layer(x, adapters):
        assert bucket.low <= len(x) == len(adapters) <= (bucket.high or tokens)
        group.events.append("gemm")
        return x

    group.events.clear()
    assert pieces.all_gather_matmul_reduce_scatter(layer, own).shape == own.shape
    assert (
        group.events == ["all_gather"] * count + ["wait", "gemm", "reduce_scatter"] * count + ["wait"] * count
    )


def test_fp8_rows_travel_with_their_scales():
    pieces, multiply = SequenceParallel(Echo(), 259, None, overlap=True), lambda x, *_: dequantize(*x)
    x = quantize(torch.randn(259, 200, generator=torch.Generator().manual_seed(0)))
    own = pieces.matmul_reduce_scatter(multiply, x)
    assert torch.equal(own, pieces.reduce_scatter(dequantize(*x)))
    assert torch.equal(
        pieces.all_gather_matmul(multiply, quantize(own)), pieces.all_gather(dequantize(*quantize(own)))
    )
