"""Random drafts for a tiny model. Each has `drafts(token_ids, count)`, in plain PyTorch with no cache."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from tests.support.tiny import write_tiny

HEADS, KV_HEADS, HEAD_SIZE, MLP_WIDTH, THETA, EPS = 4, 2, 32, 128, 5e3, 1e-5
_QWEN_MTP = "mtp.", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "layers.0.", "norm"
_DEEPSEEK_MTP = "model.layers.{}.", "enorm", "hnorm", "eh_proj", "", "shared_head.norm"


@dataclass
class TinyDraft:
    folder: Path | None
    drafts: object


def random_tensors(shapes):
    generator = torch.Generator().manual_seed(1)
    drawn = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return {
        f"{name}.weight": 1 + 0.3 * values if values.dim() == 1 else values * values.shape[1] ** -0.5
        for name, values in drawn.items()
    }


def add_mtp(tiny, family, **changes):
    """Puts an MTP layer into the checkpoint. It is a model of one layer, which Transformers runs."""
    is_qwen = family.startswith("qwen")
    one_layer = {"layer_types": ["full_attention"]} if is_qwen else {"first_k_dense_replace": 0}
    one_layer |= {"indexer_types": ["full"]} if family == "glm_moe_dsa" else {}
    inner = write_tiny(tiny.folder / "inner", family, **changes | one_layer | {"num_hidden_layers": 1})
    prefix, embedding_norm, hidden_norm, projection, block, norm = _QWEN_MTP if is_qwen else _DEEPSEEK_MTP
    config = tiny.twin.config
    hidden = config.hidden_size
    own = random_tensors({embedding_norm: [hidden], hidden_norm: [hidden], projection: [hidden, 2 * hidden]})
    for name, tensor in load_file(inner.folder / "model.safetensors").items():
        if name.startswith(("model.layers.0.", "model.norm.")):
            own[name.replace("model.layers.0.", block).replace("model.norm", norm)] = tensor
    prefix = prefix.format(config.num_hidden_layers)
    tiny.edit_tensors(lambda tensors: tensors.update({prefix + name: each for name, each in own.items()}))

    def normed(x, name):
        return F.rms_norm(x, [hidden], own[f"{name}.weight"] + is_qwen, config.rms_norm_eps)

    @torch.no_grad()
    def drafts(token_ids, count):
        tokens = torch.tensor(token_ids)
        states = tiny.twin.model(tokens[None, :-1]).last_hidden_state[0]
        for _ in range(count):
            embedded = tiny.twin.model.embed_tokens(tokens[1:])
            joined = torch.cat([normed(embedded, embedding_norm), normed(states, hidden_norm)], 1)
            inputs = F.linear(joined, own[f"{projection}.weight"])
            last = inner.twin.model(inputs_embeds=inputs[None]).last_hidden_state[0, -1:]
            states = torch.cat([states, last])
            tokens = torch.cat([tokens, tiny.twin.lm_head(last).argmax(1)])
        return tokens[-count:].tolist()

    return TinyDraft(None, drafts)


class _Head:
    """The parts of EAGLE-3 and DFlash. `windows` has each layer's, or 0. `width` is the LM head's."""

    def __init__(self, tiny, taps, windows, qk_norm, hidden, width):
        self.twin, self.taps, self.windows, self.qk_norm = tiny.twin, taps, windows, qk_norm
        target = tiny.twin.config
        self.hidden, self.width = hidden or target.hidden_size, width
        self.shapes = {"fc": [self.hidden, len(taps) * target.hidden_size], "norm": [self.hidden]}
        if hidden:
            self.shapes["embed_tokens"] = [target.vocab_size, hidden]
        if width:
            self.shapes["lm_head"] = [width, self.hidden]
        self.config = {
            "model_type": "qwen3" if qk_norm else "llama",
            "vocab_size": target.vocab_size,
            "hidden_size": self.hidden,
            "intermediate_size": MLP_WIDTH,
            "num_hidden_layers": len(windows),
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "head_dim": HEAD_SIZE,
            "max_position_embeddings": 16,  # heads are trained on short texts, and serve longer ones
            "rope_theta": THETA,
            "rms_norm_eps": EPS,
            "layer_types": ["sliding_attention" if window else "full_attention" for window in windows],
            "sliding_window": max(windows) or None,
        }

    def add_layer(self, name, input_width):
        hidden, q, kv = self.hidden, HEADS * HEAD_SIZE, KV_HEADS * HEAD_SIZE
        shapes = {"input_layernorm": [hidden], "post_attention_layernorm": [hidden]}
        shapes |= {f"self_attn.{x}_proj": [n, input_width] for x, n in (("q", q), ("k", kv), ("v", kv))}
        shapes |= {f"self_attn.{x}_norm": [HEAD_SIZE] for x in "qk" if self.qk_norm}
        shapes |= {"self_attn.o_proj": [hidden, q], "mlp.down_proj": [hidden, MLP_WIDTH]}
        shapes |= {f"mlp.{x}_proj": [MLP_WIDTH, hidden] for x in ("gate", "up")}
        self.shapes |= {f"{name}.{part}": shape for part, shape in shapes.items()}

    def write(self, folder, method, speculators, options):
        self.tensors = random_tensors(self.shapes)
        vocabulary = self.config["vocab_size"]
        if self.width and self.width < vocabulary:
            kept = torch.randperm(vocabulary, generator=torch.Generator().manual_seed(2))[
                : self.width
            ].sort()[0]
            self.tensors["d2t"] = kept - torch.arange(self.width)
            self.tensors["t2d"] = torch.isin(torch.arange(vocabulary), kept)
        options |= {"draft_vocab_size": self.width, "target_hidden_size": self.twin.config.hidden_size}
        config = self.config | options
        if speculators:
            config = options | {"speculators_model_type": method, "transformer_layer_config": self.config}
            config["speculators_config"] = {"proposal_methods": [{"speculative_tokens": 2}]}
        folder.mkdir(parents=True, exist_ok=True)
        save_file(self.tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))

    def streams(self, token_ids):
        inputs = self.twin.model(torch.tensor([token_ids]), output_hidden_states=True).hidden_states
        return [inputs[layer][0] for layer in self.taps]

    def embed(self, token_ids, scaled=True):
        ids, borrowed = torch.tensor(token_ids), self.twin.model.embed_tokens
        if "embed_tokens.weight" in self.tensors:
            return self.tensors["embed_tokens.weight"][ids]
        return borrowed(ids) if scaled else borrowed.weight[ids]

    def norm(self, x, name):
        return F.rms_norm(x, x.shape[-1:], self.tensors[f"{name}.weight"], EPS)

    def linear(self, x, name):
        return F.linear(x, self.tensors[f"{name}.weight"])

    def layer(self, name, residual, inputs, window, causal=True):
        """`inputs` has a row for each position, and `residual` for the last few."""

        def heads(part):
            x = self.linear(inputs, f"{name}.self_attn.{part}_proj").unflatten(1, (-1, HEAD_SIZE))
            if part != "v":
                x = self.norm(x, f"{name}.self_attn.{part}_norm") if self.qk_norm else x
                angles = torch.arange(len(x))[:, None, None] * THETA ** -(
                    torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE
                )
                turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones(1), angles)
                x = torch.cat([turned.real, turned.imag], -1)
            return x.transpose(0, 1)

        positions = torch.arange(len(inputs))
        behind = (positions[:, None] if causal else positions[-1:, None]) - positions
        visible = (behind >= 0) & (behind < (window or len(inputs)))
        attended = F.scaled_dot_product_attention(*map(heads, "qkv"), visible, enable_gqa=True)
        attended = attended.transpose(0, 1).flatten(1)[-len(residual) :]
        residual = residual + self.linear(attended, f"{name}.self_attn.o_proj")
        x = self.norm(residual, f"{name}.post_attention_layernorm")
        gated = F.silu(self.linear(x, f"{name}.mlp.gate_proj")) * self.linear(x, f"{name}.mlp.up_proj")
        return residual + self.linear(gated, f"{name}.mlp.down_proj")

    def best(self, normed):
        ids = (self.linear(normed, "lm_head") if self.width else self.twin.lm_head(normed)).argmax(1)
        return (ids + self.tensors["d2t"][ids] if "d2t" in self.tensors else ids).tolist()


def write_eagle3(
    folder,
    tiny,
    *,
    speculators=False,
    taps=(0, 1, 1),
    windows=(0,),
    qk_norm=False,
    hidden=None,
    width=None,
    **options,
):
    head = _Head(tiny, taps, windows, qk_norm, hidden, width or tiny.twin.config.vocab_size)
    stream = tiny.twin.config.hidden_size
    names = [f"layers.{index}" if speculators else "midlayer" for index in range(len(windows))]
    for index, name in enumerate(names):
        head.add_layer(name, head.hidden if index else 2 * head.hidden)
    head.shapes[f"{names[0]}.hidden_norm"] = [head.hidden]
    head.shapes |= {"input_norm": [len(taps) * stream]} if options.get("norm_before_fc") else {}
    head.shapes |= {f"fc_norm.{index}": [stream] for index in range(len(taps)) if options.get("fc_norm")}
    head.write(folder, "eagle3", speculators, options | {"eagle_aux_hidden_state_layer_ids": taps})

    @torch.no_grad()
    def drafts(token_ids, count):
        streams = head.streams(token_ids[:-1])
        if options.get("fc_norm"):
            streams = [head.norm(each, f"fc_norm.{index}") for index, each in enumerate(streams)]
        joined = torch.cat(streams, 1)
        states = head.linear(
            head.norm(joined, "input_norm") if options.get("norm_before_fc") else joined, "fc"
        )
        for _ in range(count):
            normed = head.norm(states, f"{names[0]}.hidden_norm")
            embedded = head.norm(head.embed(token_ids[1:]), f"{names[0]}.input_layernorm")
            x = normed if options.get("norm_before_residual", speculators) else states
            x = head.layer(names[0], x, torch.cat([embedded, normed], 1), windows[0])
            for name, window in zip(names[1:], windows[1:], strict=True):
                x = head.layer(name, x, head.norm(x, f"{name}.input_layernorm"), window)
            last = head.norm(x[-1:], "norm")
            states = torch.cat([states, last if options.get("norm_output") else x[-1:]])
            token_ids = token_ids + head.best(last)
        return token_ids[-count:]

    return TinyDraft(folder, drafts)


def write_dflash(
    folder, tiny, *, speculators=False, taps=(1,), windows=(0, 0), hidden=None, width=None, **options
):
    head = _Head(tiny, taps, windows, True, hidden, width)
    for index in range(len(windows)):
        head.add_layer(f"layers.{index}", head.hidden)
    head.shapes["hidden_norm"] = [head.hidden]
    mask = 5
    layout = {"dflash_config": {"mask_token_id": mask, "target_layer_ids": [tap - 1 for tap in taps]}}
    if speculators:
        layout = {"mask_token_id": mask, "aux_hidden_state_layer_ids": taps}
    head.write(folder, "dflash", speculators, options | layout | {"block_size": 4})

    @torch.no_grad()
    def drafts(token_ids, count):
        context = head.norm(head.linear(torch.cat(head.streams(token_ids[:-1]), 1), "fc"), "hidden_norm")
        masks = count - options.get("sample_from_anchor", False)
        x = head.embed([token_ids[-1], *[mask] * masks], scaled=not speculators)
        for index, window in enumerate(windows):
            inputs = torch.cat([context, head.norm(x, f"layers.{index}.input_layernorm")])
            causal = bool(window) and not options.get("sliding_window_non_causal")
            x = head.layer(f"layers.{index}", x, inputs, window, causal)
        return head.best(head.norm(x[-count:], "norm"))

    return TinyDraft(folder, drafts)


def write_draft_model(folder, family="llama", **changes):
    small = write_tiny(folder, family, **{"hidden_size": 96} | changes)
    return TinyDraft(folder, small.greedy)
