"""A tiny Llama with hand-set weights, which recites given outputs. It serves with any chat template."""

import json

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

END = "<|end|>"
# It prints all that a route passes on, so a test can compare two prompts by their tokens.
TEMPLATE = (
    "{% if tools %}<tools>{{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}<{{ m.role }}>"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
_HEAD_SIZE = 128
_CONSTANT = 1000.0  # in feature 0 of every token. It acts as a bias, and makes each RMSNorm the identity


def write_reciter(folder, scripts, *, plain=(), special=(), end=END, template=TEMPLATE, context=4096):
    """`scripts` maps a cue to the pieces of an output. The model writes a piece a token, and then `end`.

    A prompt picks a script by holding its cue, such as "@weather". Of several cues, the one that is listed
    last wins. With none, the first script is recited. `plain` and `special` are the tokenizer's added tokens.

    A piece decides the next. So a piece that comes again in a script makes it loop for ever, and a prompt
    that ends with a piece of the script starts from there. Different scripts may share pieces.
    """
    assert len(scripts) <= _HEAD_SIZE
    folder.mkdir(parents=True, exist_ok=True)
    pieces = list(dict.fromkeys([end, *(piece for script in scripts.values() for piece in script)]))
    tokenizer, ids = _make_tokenizer(pieces, [*plain, *scripts], [end, *special])
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=end)
    fast.chat_template = template
    fast.save_pretrained(folder)

    tensors = _make_weights(scripts, pieces, ids, tokenizer.get_vocab_size())
    save_file(tensors, folder / "model.safetensors")
    vocabulary, hidden = tensors["lm_head.weight"].shape
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "float32",
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": len(tensors["model.layers.0.mlp.up_proj.weight"]),
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "head_dim": _HEAD_SIZE,
        "rope_theta": 1e12,  # so the last feature of a head hardly turns
        "max_position_embeddings": context,
        "eos_token_id": ids[end],
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _make_tokenizer(pieces, plain, special):
    """There are no merges, so a prompt's text is bytes and added tokens, and never another piece."""
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    spelling = {text: text for text in [*plain, *special]}
    ordinary = [piece for piece in pieces if piece not in spelling]
    spelling |= {piece: to_bytes.pre_tokenize_str(piece)[0][0] for piece in ordinary}
    vocabulary = dict.fromkeys([*sorted(to_bytes.alphabet()), *map(spelling.get, ordinary)])
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    tokenizer.pre_tokenizer = to_bytes
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens(plain)
    return tokenizer, {text: tokenizer.token_to_id(token) for text, token in spelling.items()}


def _make_weights(scripts, pieces, ids, vocabulary):
    """Attention finds the winning cue. The MLP has a unit for each script and piece, which names the next."""
    end = pieces[0]
    # After the constant, the hidden state has four one-hot parts. These are their offsets.
    own_cue = 1
    winning_cue = own_cue + len(scripts)
    this_piece = winning_cue + len(scripts)
    next_piece = this_piece + len(pieces)
    hidden = _round_up(next_piece + len(pieces))
    units = _round_up(sum(map(len, scripts.values())))
    embedding, head = torch.zeros(2, vocabulary, hidden).unbind()
    q, k, v = torch.zeros(3, _HEAD_SIZE, hidden).unbind()
    o = torch.zeros(hidden, _HEAD_SIZE)
    gate, up = torch.zeros(2, units, hidden).unbind()
    down = torch.zeros(hidden, units)

    embedding[:, 0] = _CONSTANT
    embedding[:, own_cue] = 1  # a token that is no cue stands for the first script
    q[-1, 0] = _HEAD_SIZE**0.5 / _CONSTANT
    gate[:, 0] = -60 / _CONSTANT  # a unit fires only if it gets both of its inputs of 40
    up[:, 0] = 1 / _CONSTANT
    head[ids[end], 0] = 30 / _CONSTANT  # for when a grammar forbids the script
    for index, piece in enumerate(pieces):
        embedding[ids[piece], this_piece + index] = 1
        head[ids[piece], next_piece + index] = 10

    unit = 0
    for rank, (cue, script) in enumerate(scripts.items()):
        embedding[ids[cue], own_cue] = 0
        embedding[ids[cue], own_cue + rank] = 1
        k[-1, own_cue + rank] = 30 * rank
        v[rank, own_cue + rank] = 1
        o[winning_cue + rank, rank] = 1
        head[ids[[*script, end][0]], winning_cue + rank] = 60
        for piece in dict.fromkeys(script):
            following = [*script, end][script.index(piece) + 1]
            gate[unit, [winning_cue + rank, this_piece + pieces.index(piece)]] = 40
            down[next_piece + pieces.index(following), unit] = 1
            unit += 1

    norm = torch.full([hidden], _CONSTANT / hidden**0.5)
    layer = {"input_layernorm": norm, "post_attention_layernorm": norm}
    layer |= {f"self_attn.{name}_proj": weight for name, weight in zip("qkvo", (q, k, v, o), strict=True)}
    layer |= {"mlp.gate_proj": gate, "mlp.up_proj": up, "mlp.down_proj": down}
    weights = {"model.embed_tokens": embedding, "model.norm": norm, "lm_head": head}
    weights |= {f"model.layers.0.{name}": weight for name, weight in layer.items()}
    return {f"{name}.weight": weight.clone() for name, weight in weights.items()}


def _round_up(size):
    return (size // 64 + 1) * 64
