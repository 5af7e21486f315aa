"""Tiny models, written to disk in every format, each with a plain Transformers twin to compare with."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCABULARY = 272
EOS = 256
FP8 = torch.float8_e4m3fn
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


def encode_blocks(weight, block, scale_dtype=torch.float32):
    """(codes, scales, decoded values), a block at a time and with none of the engine's code."""
    height, width = (size or whole for size, whole in zip(block, weight.shape, strict=True))
    codes, decoded, scales = torch.empty_like(weight, dtype=FP8), torch.empty_like(weight), []
    for top in range(0, weight.shape[0], height):
        scales.append([])
        for left in range(0, weight.shape[1], width):
            area = slice(top, top + height), slice(left, left + width)
            scale = (weight[area].abs().max() / 448).to(scale_dtype).float()
            codes[area] = (weight[area] / scale).clamp(-448, 448).to(FP8)
            decoded[area] = codes[area].float() * scale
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

    def edit_config(self, name="config.json", **changes):
        path = self.folder / name
        path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def write_tiny(folder, family="llama", fmt=None, *, keep=("lm_head",), shards=1, tokenizer=False, **changes):
    """Modules whose names end in one of `keep` stay 16-bit. Both axes have short edge blocks."""
    sizes = {"hidden_size": 192, "intermediate_size": 328, "num_attention_heads": 6, "num_key_value_heads": 2}
    rest = {"head_dim": 32, "num_hidden_layers": 2, "max_position_embeddings": 512, "eos_token_id": EOS}
    config = transformers.AutoConfig.for_model(family, **sizes | rest | {"vocab_size": VOCABULARY} | changes)
    twin = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    form, generator, tensors = FORMATS.get(fmt), torch.Generator().manual_seed(0), {}
    for name, parameter in twin.named_parameters():
        values = _random_like(name, parameter, generator)
        module = name.removesuffix(".weight")
        tensors[name] = values.bfloat16()
        if form and module.endswith(("_proj", "lm_head")) and not module.endswith(keep):
            tensors[name], scale, values = encode_blocks(values, form.block, form.scale_dtype)
            tensors[f"{module}.{form.scale_name}"] = scale.reshape(form.shape(*scale.shape))
            if form.static:
                tensors[f"{module}.input_scale"] = torch.tensor(0.037)
        if form and module.endswith("o_proj"):
            for index, suffix in enumerate(form.kv_scales):
                tensors[module.replace("o_proj", suffix)] = torch.tensor(0.011 + 0.006 * index)
        parameter.data = values

    folder.mkdir(parents=True, exist_ok=True)
    _write_shards(folder, tensors, shards)
    saved = json.loads(config.to_json_string(use_diff=False))
    saved |= {"architectures": [type(twin).__name__], "dtype": "bfloat16"}
    if form and form.side_file:
        (folder / "hf_quant_config.json").write_text(json.dumps(form.config))
    elif form:
        saved["quantization_config"] = form.config
    (folder / "config.json").write_text(json.dumps(saved))
    if tokenizer:
        _write_byte_tokenizer(folder)
    return Tiny(folder, twin)


def _random_like(name, parameter, generator):
    values = torch.randn(parameter.shape, generator=generator)
    if "norm" in name:
        values = 1 + 0.2 * values
    elif values.dim() == 1:
        values *= 0.3
    else:
        # Sizes differ from place to place, so that a scale taken from the wrong block shows.
        rows, columns = (0.5 + (torch.arange(size) // 32 * 0.37) % 1 for size in values.shape)
        values *= rows[:, None] * columns * values.shape[1] ** -0.5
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
