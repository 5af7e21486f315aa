"""Tiny models, written to disk in every format, each with a plain Transformers twin to compare with."""

import json
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.packed import PACKED

VOCABULARY = 272
EOS = 256
FP8 = torch.float8_e4m3fn
KV_SCALES = (0.017, 0.011)
CHAT_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{{ opening }}{% endif %}"
)


def _compressed(weights, inputs):
    common = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": common | weights,
        "input_activations": inputs and common | inputs,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": group},
    }


def _quark(granularity, dynamic):
    side = {"dtype": "fp8_e4m3", "qscheme": granularity, "ch_axis": 0}
    layer = {"weight": side, "input_tensors": side | {"is_dynamic": dynamic}}
    return {"quant_method": "quark", "global_quant_config": layer}


@dataclass
class Format:
    config: dict
    block: tuple  # None spans the axis
    shape: object  # grid shape -> stored shape
    scale_name: str = "weight_scale"
    scale_dtype: torch.dtype = torch.float32
    static: bool = False
    kv_scales: tuple = ()
    side_file: bool = False


TENSOR, ROW, BLOCK = (None, None), (1, None), (128, 128)
FORMATS = {
    "block": Format(
        {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
        },
        BLOCK,
        lambda *grid: grid,
        "weight_scale_inv",
        torch.float16,
    ),
    "autofp8": Format(
        {"quant_method": "fp8", "activation_scheme": "static"},
        TENSOR,
        lambda *_: (),
        static=True,
        kv_scales=("kv_scale",),
    ),
    "ct-tensor": Format(
        _compressed({"strategy": "tensor"}, {"strategy": "tensor", "dynamic": False}),
        TENSOR,
        lambda *_: (1,),
        scale_dtype=torch.bfloat16,
        static=True,
        kv_scales=("k_scale", "v_scale"),
    ),
    "ct-channel-weight-only": Format(_compressed({"strategy": "channel"}, None), ROW, lambda *grid: grid),
    "ct-block": Format(
        _compressed(
            {"strategy": "block", "block_structure": [32, 64]}, {"strategy": "group", "dynamic": True}
        ),
        (32, 64),
        lambda *grid: grid,
    ),
    "modelopt-side-file": Format(
        {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}},
        TENSOR,
        lambda *_: (),
        static=True,
        kv_scales=("k_proj.k_scale", "v_proj.v_scale"),
        side_file=True,
    ),
    "modelopt-channel": Format(
        {"quant_method": "modelopt", "quant_algo": "fp8_per_channel_per_token"}, ROW, lambda rows, _: (rows,)
    ),
    "modelopt-block": Format(
        {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"},
        BLOCK,
        lambda rows, columns: (rows, 1, columns, 1),
    ),
    "quark-tensor": Format(
        _quark("per_tensor", False),
        TENSOR,
        lambda *_: (),
        static=True,
        kv_scales=("k_proj.output_scale", "v_proj.output_scale"),
    ),
    "quark-channel": Format(_quark("per_channel", True), ROW, lambda rows, _: (rows,)),
    "fbgemm": Format({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, ROW, lambda *grid: grid),
}


NF4 = [-1.0, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.09105, 0.0]
NF4 += [0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.562617, 0.7229568, 1.0]
FP4 = [sign * size / 12 for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3)]


@dataclass
class FourBit:
    """bitsandbytes' layout. Its blocks run through the flattened weight."""

    kind: str = "nf4"
    nested: bool = True
    blocksize: int = 64
    storage: torch.dtype = torch.uint8
    side_file, kv_scales = False, ()

    @property
    def config(self):
        return {
            "quant_method": "bitsandbytes",
            "load_in_4bit": True,
            "load_in_8bit": False,
            "bnb_4bit_quant_type": self.kind,
            "bnb_4bit_use_double_quant": self.nested,
            "bnb_4bit_quant_storage": str(self.storage).removeprefix("torch."),
            "llm_int8_skip_modules": None,
        }

    def encode(self, name, weight):
        """(tensors, decoded values), with none of the engine's code."""

        def nearest(values, table, size):
            largest = torch.stack([block.abs().max() for block in values.split(size)])
            each = largest.repeat_interleave(size)[: len(values)]
            return ((values / each)[:, None] - table).abs().argmin(1), largest, each

        table = torch.tensor(NF4 if self.kind == "nf4" else FP4)
        codes, scales, _ = nearest(weight.flatten(), table, self.blocksize)
        state = {"quant_type": self.kind, "blocksize": self.blocksize, "shape": [*weight.shape]}
        parts = {"absmax": scales, "quant_map": table}
        if self.nested:
            levels, offset = torch.linspace(-1, 1, 256) ** 3, scales.mean().item()
            inner, outer, each = nearest(scales - offset, levels, 256)
            scales = levels[inner] * each + offset
            parts |= {"absmax": inner.byte(), "nested_absmax": outer, "nested_quant_map": levels}
            state |= {"nested_blocksize": 256, "nested_offset": offset}
        parts[f"quant_state.bitsandbytes__{self.kind}"] = torch.tensor([*json.dumps(state).encode()]).byte()
        packed = (16 * codes[::2] + codes[1::2]).byte().view(self.storage)[:, None]
        decoded = table[codes] * scales.repeat_interleave(self.blocksize)[: len(codes)]
        return {name: packed} | {f"{name}.{key}": part for key, part in parts.items()}, decoded.view_as(
            weight
        )


FOUR_BIT = {
    "nf4": FourBit(),
    "nf4-single-bf16-storage": FourBit(nested=False, blocksize=32, storage=torch.bfloat16),
    "fp4": FourBit("fp4", blocksize=128, storage=torch.float32),
    "fp4-single": FourBit("fp4", nested=False, blocksize=4096),
    **PACKED,
}


def encode_blocks(weight, block, scale_dtype=torch.float32):
    """(codes, scales, decoded values), a block at a time and with none of the engine's code."""
    height, width = (size or whole for size, whole in zip(block, weight.shape, strict=True))
    codes, decoded, scales = torch.empty_like(weight, dtype=FP8), torch.empty_like(weight), []
    for top in range(0, weight.shape[0], height):
        scales.append([])
        for left in range(0, weight.shape[1], width):
            shard = slice(top, top + height), slice(left, left + width)
            scale = (weight[shard].abs().max() / 448).to(scale_dtype).float()
            codes[shard] = (weight[shard] / scale).clamp(-448, 448).to(FP8)
            decoded[shard] = codes[shard].float() * scale
            scales[-1].append(scale)
    return codes, torch.tensor(scales).to(scale_dtype), decoded


@dataclass
class Tiny:
    folder: Path
    twin: torch.nn.Module

    def logprobs(self, token_ids):
        with torch.no_grad():
            return self.twin(torch.tensor([token_ids])).logits[0].log_softmax(-1)

    def greedy(self, token_ids, count):
        tokens = list(token_ids)
        for _ in range(count):
            tokens.append(int(self.logprobs(tokens)[-1].argmax()))
        return tokens[len(token_ids) :]

    def edit_tensors(self, edit):
        path = self.folder / "model.safetensors"
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        edit(tensors)
        save_file(tensors, path)

    def as_multimodal(self):
        """Llama 4 as it ships: the language model under a prefix, beside a vision tower."""

        def rename(tensors):
            for name in list(tensors):
                tensors[f"language_model.{name}"] = tensors.pop(name)
            tensors["vision_model.class_embedding"] = torch.ones(8)
            tensors["multi_modal_projector.linear_1.weight"] = torch.ones(8, 8)

        self.edit_tensors(rename)
        path = self.folder / "config.json"
        text = json.loads(path.read_text())
        outer = {"model_type": "llama4", "architectures": ["Llama4ForConditionalGeneration"]}
        outer["quantization_config"] = text.pop("quantization_config", None)
        path.write_text(json.dumps(outer | {"text_config": text}))

    def fuse_experts(self, suffix="_weight_scale", stack=torch.stack):
        """Llama 4's own layout: [experts, K, N]. `stack` makes one tensor of the experts' [N, 1] scales."""

        def fuse(tensors):
            def take(name, parts, kind):
                count = self.twin.config.num_local_experts
                return [
                    [tensors.pop(f"{name}.{e}.{part}_proj.{kind}") for part in parts] for e in range(count)
                ]

            for name in {
                name.partition(".experts.")[0] + ".experts" for name in tensors if ".experts." in name
            }:
                for parts in (("gate", "up"), ("down",)):
                    fused, weights = f"{name}.{'_'.join(parts)}_proj", take(name, parts, "weight")
                    tensors[fused] = torch.stack([torch.cat(own).T for own in weights])
                    if f"{name}.0.{parts[0]}_proj.input_scale" in tensors:
                        tensors[f"{fused}_input_scale"] = take(name, parts, "input_scale")[0][0]
                    if tensors[fused].dtype == FP8:
                        rows = len(weights[0][0])
                        scales = take(name, parts, "weight_scale")
                        scales = [torch.cat([s.view(-1, 1).expand(rows, 1) for s in own]) for own in scales]
                        tensors[fused + suffix] = stack(scales).contiguous()

        self.edit_tensors(fuse)
        self._copy_fused_experts_to_twin(suffix)

    def _copy_fused_experts_to_twin(self, suffix):
        """Coarser scales change the weights."""
        tensors = load_file(self.folder / "model.safetensors")
        for name, parameter in self.twin.named_parameters():
            if parameter.dim() == 3 and name + suffix in tensors:
                scale = tensors[name + suffix].float()
                parameter.data = tensors[name].float() * (
                    scale.view(len(parameter), 1, -1) if scale.dim() else scale
                )

    def edit_config(self, name="config.json", **changes):
        path = self.folder / name
        path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 192,
    "intermediate_size": 328,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_hidden_layers": 2,
    "max_position_embeddings": 512,
    "eos_token_id": EOS,
}
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
MOE_FAMILIES = {
    "qwen3_moe": {
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "norm_topk_prob": True,
    },
    "deepseek_v3": {
        "num_key_value_heads": 6,
        "q_lora_rank": 128,
        "kv_lora_rank": 64,
        "qk_nope_head_dim": 48,
        "qk_rope_head_dim": 32,
        "v_head_dim": 24,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 128,
        "n_routed_experts": 12,
        "n_group": 4,
        "topk_group": 2,
        "num_experts_per_tok": 3,
        "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
    },
    "llama4_text": {
        "intermediate_size": 128,
        "intermediate_size_mlp": 328,
        "num_local_experts": 4,
        "no_rope_layer_interval": 2,
        "attention_chunk_size": 24,  # its borders fall inside pages, and between them
        "floor_scale": 10,
    },
}
_GLM_EXPERTS = {"moe_intermediate_size": 128, "n_routed_experts": 8, "num_experts_per_tok": 3}
_MIXTRAL_EXPERTS = {"intermediate_size": 128, "num_local_experts": 6, "num_experts_per_tok": 2}
_ONE_WINDOW = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 24,
}
_DELTA_NET_UNQUANTIZED = [f"model.layers.0.linear_attn.in_proj_{parts}" for parts in ("a", "b", "ba")]
_QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
_QWEN_EXPERTS |= {"shared_expert_intermediate_size": 72}
_SPARSE_MLA = MOE_FAMILIES["deepseek_v3"] | {"index_topk": 20, "index_n_heads": 12, "index_head_dim": 48}
# Families that are made of the others' parts, so that the costly tests of kernels and trials leave them out.
DERIVED_FAMILIES = {
    "mistral": {"sliding_window": None},
    "ministral3": {
        "rope_parameters": _YARN
        | {"factor": 32.0, "original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.3}
        | {"mscale": 1.0, "mscale_all_dim": 1.0}
    },
    "mixtral": _MIXTRAL_EXPERTS,
    "minimax_m2": _MIXTRAL_EXPERTS | {"partial_rotary_factor": 0.5, "bos_token_id": None},
    "glm4_moe": _GLM_EXPERTS | {"attention_bias": True, "use_qk_norm": True},
    "glm4_moe_lite": _GLM_EXPERTS
    | {"num_key_value_heads": 6, "q_lora_rank": 96, "kv_lora_rank": 64}
    | {"qk_nope_head_dim": 48, "qk_rope_head_dim": 32, "v_head_dim": 64},
    "deepseek_v32": _SPARSE_MLA,
    "glm_moe_dsa": _SPARSE_MLA | {"n_group": 1, "topk_group": 1, "indexer_types": ["full", "shared"]},
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET | _QWEN_EXPERTS,
    "qwen3_next": _DELTA_NET | _QWEN_EXPERTS,
    "gemma3_text": _ONE_WINDOW | {"query_pre_attn_scalar": 20},
    "gemma4_text": _ONE_WINDOW
    | {"attention_k_eq_v": True, "global_head_dim": 64, "num_global_key_value_heads": 1}
    | {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": VOCABULARY}
    | {"final_logit_softcapping": 4.0},
}
_MIXTRAL_NAMES = {"mlp": "block_sparse_moe", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


def write_tiny(folder, family="llama", fmt=None, *, keep=("lm_head",), shards=1, tokenizer=False, **changes):
    """Modules whose names end in one of `keep` stay 16-bit. Both axes have short edge blocks."""
    sizes = _SIZES | (MOE_FAMILIES | DERIVED_FAMILIES).get(family, {})
    config = transformers.AutoConfig.for_model(family, **deepcopy(sizes | changes))
    twin = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    form, generator, tensors = (FORMATS | FOUR_BIT).get(fmt), torch.Generator().manual_seed(0), {}
    for name, parameter in _stored_tensors(twin):
        values = _random_like(name, parameter, generator)
        module = name.removesuffix(".weight")
        tensors[name] = values.bfloat16()
        quantized = form and (is_projection(module) or module == "lm_head") and not module.endswith(keep)
        if quantized and fmt in FOUR_BIT:
            stored, values = form.encode(name, values)
            del tensors[name]
            tensors |= stored
        elif quantized:
            tensors[name], scale, values = encode_blocks(values, form.block, form.scale_dtype)
            tensors[f"{module}.{form.scale_name}"] = scale.reshape(form.shape(*scale.shape))
            if form.static:
                tensors[f"{module}.input_scale"] = torch.tensor(0.037)
        if form and module.endswith("o_proj"):
            for index, suffix in enumerate(form.kv_scales):
                tensors[module.replace("o_proj", suffix)] = torch.tensor(KV_SCALES[index])
        parameter.copy_(values)

    if form:
        assert any(t.dtype != torch.bfloat16 for t in tensors.values()), "no module's name marks it as linear"
    if family in ("mixtral", "minimax_m2"):
        tensors = {_as_mixtral_names_it(name): tensor for name, tensor in tensors.items()}
    folder.mkdir(parents=True, exist_ok=True)
    _write_shards(folder, tensors, shards)
    saved = json.loads(config.to_json_string(use_diff=False))
    saved |= {"architectures": [type(twin).__name__], "dtype": "bfloat16"}
    if form and form.side_file:
        (folder / "hf_quant_config.json").write_text(json.dumps(form.config))
    elif form:
        saved["quantization_config"] = form.config
        if fmt == "block" and hasattr(config, "linear_num_key_heads"):
            saved["quantization_config"] = form.config | {"modules_to_not_convert": _DELTA_NET_UNQUANTIZED}
    (folder / "config.json").write_text(json.dumps(saved))
    if tokenizer:
        _write_byte_tokenizer(folder)
    return Tiny(folder, twin)


def is_projection(module):
    """Whether quantizers take it. They leave DeltaNet's a and b alone, and an indexer's head weights."""
    endings = "_proj", "_mqa", "in_proj_qkv", "in_proj_z", "in_proj_qkvz", "wq_b", "wk"
    return module.endswith(endings) and not module.endswith("weights_proj")


def _as_mixtral_names_it(name):
    return ".".join(_MIXTRAL_NAMES.get(part, part) for part in name.split("."))


def _stored_tensors(twin):
    """Names as on disk, with views of the twin's tensors. It fuses the experts that most files keep apart."""
    buffers = [each for each in twin.named_buffers() if each[0].endswith(("correction_bias", "layer_scalar"))]
    for name, tensor in [*twin.named_parameters(), *buffers]:
        if tensor.dim() < 3 or "conv1d" in name or twin.config.model_type == "gpt_oss":
            yield name, tensor.data
            continue
        experts, _, projections = name.removesuffix("_proj").rpartition(".")
        parts = projections.split("_")
        for index, expert in enumerate(tensor.data.mT if "feed_forward" in name else tensor.data):
            for part, view in zip(parts, expert.chunk(len(parts)), strict=True):
                yield f"{experts}.{index}.{part}_proj.weight", view


def _random_like(name, parameter, generator):
    values = torch.randn(parameter.shape, generator=generator)
    if "norm" in name or name.endswith("layer_scalar"):
        values = 1 + 0.2 * values
    elif values.dim() != 2:
        values *= 0.3
    else:
        # Sizes differ from place to place, so that a scale taken from the wrong block shows.
        rows, columns = (0.5 + (torch.arange(size) // 32 * 0.37) % 1 for size in values.shape)
        values *= rows[:, None] * columns * max(values.shape[1], 1) ** -0.5
    return values.bfloat16().float()


def _write_shards(folder, tensors, shards):
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
        return
    # Dealt out in turn, so a weight and its scale land in different files.
    files = {name: f"model-{index % shards:05}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def _write_byte_tokenizer(folder):
    """One token for each byte, so every character beyond ASCII spans several."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|end|>"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>")
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
