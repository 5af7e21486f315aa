"""Real ranks give what Transformers gives on the whole weights, for every family and every way to split."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from eightfold import LLM
from eightfold.config.engine_options import EngineOptions
from eightfold.engine.distributed.launch import follow
from eightfold.parallel.backends import NcclGroup
from tests.support.adapters import write_adapter
from tests.support.engines import logprob_errors, on_cpu, prompt_table, random_tokens, typical
from tests.support.forking import forked_ranks
from tests.support.internals import model_of, run_collectives_on_one_rank, runner_of
from tests.support.tiny import write_tiny

pytestmark = pytest.mark.slow

# One step is cut in two pieces. Then 3, 2 and 1 tokens are left, which the ranks do not divide.
PROMPTS = [random_tokens(length, length) for length in (257, 1, 3)]
OPTIONS = {"max_num_batched_tokens": 259, "enable_lora": True, "max_loras": 2, "skip_tokenizer_init": True}
SEQUENCE, ASYNC = ({"pass_config": {key: True}} for key in ("enable_sequence_parallelism", "enable_async_tp"))

# With 8 heads of 32 and widths of 328 and 128, every border falls inside a scale block.
MODELS = {
    "llama": ("llama", "block", {"attention_bias": True, "mlp_bias": True, "vocab_size": 273, "keep": ()}),
    "qwen2": ("qwen2", "ct-tensor", {"tie_word_embeddings": True, "num_key_value_heads": 4}),
    "qwen3": ("qwen3", "nf4", {}),
    "qwen3_moe": ("qwen3_moe", "block", {}),
    "deepseek": ("deepseek_v3", "block", {"num_key_value_heads": 8}),
    "deepseek without q_a": ("deepseek_v3", "block", {"num_key_value_heads": 8, "q_lora_rank": None}),
    "llama4": ("llama4_text", "ct-tensor", {}),
    "ministral3": ("ministral3", "autofp8", {}),
    "mixtral": ("mixtral", "autofp8", {}),
    "minimax": ("minimax_m2", "block", {}),
    "qwen3.5": ("qwen3_5_moe_text", "block", {"linear_num_key_heads": 4}),
    "qwen3-next": ("qwen3_next", "ct-tensor", {"attention_bias": True}),
    "glm": ("glm4_moe", "block", {}),
    "glm flash": ("glm4_moe_lite", "block", {"num_key_value_heads": 8}),
}
DENSE, MOE_FAMILIES = ["llama", "qwen2", "qwen3"], ["qwen3_moe", "deepseek", "llama4"]
CASES = [
    *((name, size, False, way) for name in DENSE for size in (2, 4) for way in (None, ASYNC)),
    *((name, 2, experts, way) for name in MOE_FAMILIES for experts, way in ((False, None), (True, ASYNC))),
    *((name, 4, experts, way) for name in MOE_FAMILIES for experts, way in ((True, None), (False, ASYNC))),
    ("deepseek", 8, False, None),
    ("deepseek", 8, True, ASYNC),
    ("deepseek without q_a", 4, False, SEQUENCE),
    ("ministral3", 2, False, ASYNC),
    *((name, 2, True, None) for name in ("mixtral", "glm", "glm flash")),
    ("qwen3.5", 4, False, ASYNC),
    ("qwen3-next", 2, True, None),
    ("minimax", 2, False, None),
    ("minimax", 4, True, ASYNC),  # two ranks hold each KV head, which k's norm must count once
]


def describe(case):
    name, size, experts, way = case
    return "-".join([name, str(size), *["experts"] * experts, *(way["pass_config"] if way else ())])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """By name: the model, and an adapter or the model for each of PROMPTS."""
    written = {}

    def model(name):
        if name not in written:
            (family, fmt, changes), folder = MODELS[name], tmp_path_factory.mktemp("split")
            tiny = write_tiny(folder, family, fmt, num_attention_heads=8, **changes)
            if name == "llama4":
                tiny.fuse_experts(stack=lambda scales: torch.stack(scales).mT)
            first, second = (write_adapter(folder / str(seed), tiny, seed=seed) for seed in (1, 2))
            written[name] = tiny, [first, second, tiny]
        return written[name]

    return model


def split(size, experts, way):
    return {"tensor_parallel_size": size, "enable_expert_parallel": experts, "compilation_config": way}


@pytest.mark.parametrize("case", CASES, ids=describe)
def test_every_family(case, models):
    tiny, each = models(case[0])
    with forked_ranks(), on_cpu(tiny.folder, **OPTIONS, **split(*case[1:])) as llm:
        assert model_of(llm).parallel == (case[2], case[3] is not None, case[3] is ASYNC)
        assert logprob_errors(llm, each, PROMPTS, 3).abs().max() < 1e-3


def test_two_machines_with_two_ranks_each(models):
    tiny, each = models("deepseek")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        options = OPTIONS | split(4, True, ASYNC) | {"nnodes": 2, "master_port": probe.getsockname()[1]}
    with forked_ranks(), ThreadPoolExecutor(1) as pool:
        other = pool.submit(follow, EngineOptions(model=tiny.folder, device="cpu", node_rank=1, **options))
        with on_cpu(tiny.folder, **options) as llm:
            assert logprob_errors(llm, each, PROMPTS, 3).abs().max() < 1e-3
        assert other.result(30) is None


def test_a_rank_that_gets_no_token(tmp_path):
    tiny = write_tiny(tmp_path, "deepseek_v3", "block", first_k_dense_replace=0, num_hidden_layers=1)
    bias = tiny.twin.model.layers[0].mlp.gate.e_score_correction_bias
    bias[:6] = -9  # rank 0's experts
    tiny.edit_tensors(lambda tensors: tensors["model.layers.0.mlp.gate.e_score_correction_bias"].copy_(bias))
    pairs = []

    def count(binding, run, *arguments):
        if binding.op.name == "grouped_linear":
            pairs.append(int(arguments[5][-1] - arguments[5][0]))
        return run(*arguments)

    with forked_ranks(), on_cpu(tmp_path, **split(2, True, None)) as llm, llm.plan.wrapped(count):
        assert logprob_errors(llm, tiny, PROMPTS[1:], 2).abs().max() < 1e-3
    assert set(pairs) == {0}


def test_each_kv_head_keeps_its_own_cache_scale(tmp_path):
    tiny = write_tiny(tmp_path, "llama", "ct-tensor", num_attention_heads=8, num_hidden_layers=1)

    def by_head(tensors):
        for name in ("model.layers.0.self_attn.k_scale", "model.layers.0.self_attn.v_scale"):
            tensors[name] = tensors[name] * tensors[name].new_tensor([1, 0.13])  # the second saturates

    tiny.edit_tensors(by_head)
    alone = prompt_table(on_cpu(tmp_path, kv_cache_dtype="fp8"), PROMPTS[2])
    with forked_ranks(), on_cpu(tmp_path, kv_cache_dtype="fp8", tensor_parallel_size=4) as llm:
        assert (prompt_table(llm, PROMPTS[2]) - alone).abs().max() < 1e-3


@pytest.fixture(scope="module")
def aligned(tmp_path_factory, gpu):
    """A dense layer and a mixture, in shapes that Hopper's own kernels take."""
    folder = tmp_path_factory.mktemp("aligned")
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 2, "head_dim": 128}
    tiny = write_tiny(folder, "qwen3_moe", "block", mlp_only_layers=[0], **sizes)
    return tiny, [write_adapter(folder / "adapter", tiny), tiny, tiny]


ON_A_GPU = {"max_num_seqs": 4, "max_num_batched_tokens": 259, "num_gpu_blocks_override": 64}
# Rounding to e4m3 is worth 2.7% at each of the eight GEMMs' inputs.
FP8_NOISE = 0.027 * 8**0.5 * 1.5


def test_pieces_and_whole_experts_on_two_ranks_that_share_a_card(aligned, gpu):
    tiny, _ = aligned
    options = ON_A_GPU | split(2, True, ASYNC) | {"arch": gpu.host_arch and gpu.arch}
    with LLM(tiny.folder, device="cuda:0,cuda:0", **options) as llm:
        assert not any("canary" in str(binding.set_aside) for binding in llm.plan)
        assert typical(logprob_errors(llm, tiny, PROMPTS, 3)) < FP8_NOISE


def test_pieces_with_adapters_in_graphs_on_one_rank_of_nccl(aligned, gpu, monkeypatch):
    tiny, each = aligned
    run_collectives_on_one_rank(monkeypatch)
    options = ON_A_GPU | {"arch": gpu.host_arch and gpu.arch, "compilation_config": ASYNC}
    with LLM(tiny.folder, enable_lora=True, **options) as llm:
        runner = runner_of(llm)
        assert isinstance(runner.model.group, NcclGroup) and len(runner.graphs) == len(runner.shapes.all)
        assert typical(logprob_errors(llm, each, PROMPTS, 3)) < FP8_NOISE
