"""Random DeepSeek-V4.1 checkpoints in the published format, of any size. Nothing of fourfold's is used to make them."""

import json
import math
from itertools import count, islice

import numpy as np
import tokenizers
import torch
from tokenizers import decoders, models, pre_tokenizers

SPECIALS = ["<bos>", "<eos>", "<pad>", "<noise>", "<image>"]

# Three encoder layers and three decoder layers, with every mechanism.
SMALL = dict(
    vocab_size=320, hidden_size=64, num_hidden_layers=6, max_position_embeddings=4096, rms_norm_eps=1e-20,
    num_attention_heads=2, num_key_value_heads=1, head_dim=32, qk_rope_head_dim=8, q_lora_rank=32,
    o_groups=2, o_lora_rank=48, sliding_window=5, rope_theta=10000, compress_rope_theta=40000,
    rope_scaling=dict(rope_type="yarn", factor=8, beta_fast=32, beta_slow=1, original_max_position_embeddings=512),
    compress_ratios=[0, 2, 2, 1, 1, 1], kv_source_layer_ids=[1, 3], index_source_layer_ids=[1, 3, 5],
    index_n_heads=8, index_head_dim=32, index_topk=4,
    candidate_source_layer_id=3, candidate_topk_blocks=3, candidate_block_size=3,
    moe_intermediate_size=32, n_routed_experts=6, n_shared_experts=1, num_experts_per_tok=2, hidden_act="silu",
    scoring_func="sqrtsoftplus", topk_method="noaux_tc", norm_topk_prob=True, routed_scaling_factor=1.5,
    swiglu_limit=2.0, hc_mult=3, hc_sinkhorn_iters=6, hc_eps=1e-6,
    engram_layer_ids=[1], engram_max_ngram_size=3, engram_n_heads=2, engram_head_dim=32, engram_vocab_size=50,
    engram_pad_token_id=2, tie_word_embeddings=False,
    num_nextn_predict_layers=2, dspark_block_size=3, dspark_noise_token_id=3, dspark_target_layer_ids=[4, 5],
    dspark_markov_rank=8, dspark_n_routed_experts=3, dspark_num_experts_per_tok=2,
)  # fmt: skip

_ITEM_BYTES = {"F8_E4M3": 1, "F8_E8M0": 1, "I8": 1, "BF16": 2, "F32": 4}
_POOL = 2**22 - 3  # a tensor is cut from this many random values, round and round. Being prime, no row repeats soon


def tokenizer(size):
    """Bytes, then made-up words in two cases, which are of one class. Also returns how many classes there are."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = [f"{'wW'[index % 2]}{index // 2}" for index in range(size - len(SPECIALS) - 256)]
    vocabulary = {token: index for index, token in enumerate([*SPECIALS, *alphabet, *words])}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(SPECIALS)
    # The 26 capitals join their small letters, and tab, CR and LF join the space.
    return backend, len(SPECIALS) + 256 - 26 - 3 + -(-len(words) // 2)


def primes_from(least):
    return (n for n in count(max(2, least)) if all(n % factor for factor in range(2, math.isqrt(n) + 1)))


def completed(text, classes):
    """The text settings, with those that follow from the others."""
    primes, columns = (
        primes_from(text["engram_vocab_size"]),
        text["engram_n_heads"] * (text["engram_max_ngram_size"] - 1),
    )
    return text | {
        "model_type": "deepseek_v41_text",
        "compress_ratios": text["compress_ratios"][: text["num_hidden_layers"]]
        + [0] * text["num_nextn_predict_layers"],
        "engram_num_embeddings": [sum(islice(primes, columns)) for _ in text["engram_layer_ids"]],
        "engram_compressed_vocab_size": classes,
    }


def tensors(text, expert_dtype="fp4"):
    """Each tensor's name, dtype and stored shape, and the mean and spread of what it decodes to."""
    c = type("Config", (), text)
    width, n, dim = c.hidden_size, c.hc_mult, c.head_dim

    def plain(name, *shape, dtype="BF16", mean=0.0, spread=None):
        yield name, dtype, shape, mean, spread or shape[-1] ** -0.5

    def norm(name, size):
        return plain(f"{name}.weight", size, mean=1.0, spread=0.1)

    def packed(name, rows, columns, format="fp8", spread=None):
        stored = ("I8", (rows, columns // 2)) if format == "fp4" else ("F8_E4M3", (rows, columns))
        yield f"{name}.weight", *stored, 0.0, 1.0
        scales = -(-rows // 32) if format == "fp8" else rows, columns // 32
        yield f"{name}.scale", "F8_E8M0", scales, 0.0, (spread or columns**-0.5) / (3 if format == "fp4" else 64)

    def layer(name, experts):
        for step in ("attn", "ffn"):
            yield from plain(f"{name}.hc_{step}_fn", n * (n + 2), n * width, dtype="F32")
            yield from plain(f"{name}.hc_{step}_base", n * (n + 2), dtype="F32", spread=0.5)
            yield from plain(f"{name}.hc_{step}_scale", 3, dtype="F32", mean=0.7, spread=0.1)
            yield from norm(f"{name}.{step}_norm", width)
        yield from plain(f"{name}.attn.attn_sink", c.num_attention_heads, dtype="F32", spread=1.0)
        yield from packed(f"{name}.attn.wq_a", c.q_lora_rank, width)
        yield from norm(f"{name}.attn.q_norm", c.q_lora_rank)
        yield from packed(f"{name}.attn.wq_b", c.num_attention_heads * dim, c.q_lora_rank)
        yield from packed(f"{name}.attn.wkv", dim, width)
        yield from norm(f"{name}.attn.kv_norm", dim)
        yield from packed(f"{name}.attn.wo_a", c.o_groups * c.o_lora_rank, c.num_attention_heads * dim // c.o_groups)
        yield from packed(f"{name}.attn.wo_b", width, c.o_groups * c.o_lora_rank)
        yield from plain(f"{name}.ffn.gate.weight", experts, width)
        for bias in ("bias", "bias_vl"):
            yield from plain(f"{name}.ffn.gate.{bias}", experts, dtype="F32", spread=0.1)
        for expert, format in [("shared_experts", "fp8"), *((f"experts.{e}", expert_dtype) for e in range(experts))]:
            yield from packed(f"{name}.ffn.{expert}.w1", c.moe_intermediate_size, width, format)
            yield from packed(f"{name}.ffn.{expert}.w2", width, c.moe_intermediate_size, format)
            yield from packed(f"{name}.ffn.{expert}.w3", c.moe_intermediate_size, width, format)

    yield from plain("embed.weight", c.vocab_size, width, spread=1.0)
    for index in range(c.num_hidden_layers):
        yield from layer(name := f"layers.{index}", c.n_routed_experts)
        if index in c.kv_source_layer_ids:
            for matrix in ("wkv", "wgate")[: min(2, c.compress_ratios[index])]:
                yield from plain(f"{name}.attn.compressor.{matrix}.weight", dim, width)
            yield from norm(f"{name}.attn.compressor.norm", dim)
            yield from plain(f"{name}.attn.indexer.wk.weight", c.index_head_dim, dim)
            yield from norm(f"{name}.attn.indexer.k_norm", c.index_head_dim)
        if index in c.index_source_layer_ids:
            yield from packed(f"{name}.attn.indexer.wq_b", c.index_n_heads * c.index_head_dim, c.q_lora_rank)
            yield from plain(f"{name}.attn.indexer.weights_proj.weight", c.index_n_heads, width)
        if index in c.engram_layer_ids:
            rows = c.engram_num_embeddings[c.engram_layer_ids.index(index)]
            yield from packed(f"{name}.engram.embed", rows, c.engram_head_dim, "fp8_rows", spread=1.0)
            read = (c.engram_max_ngram_size - 1) * c.engram_n_heads * c.engram_head_dim
            yield from packed(f"{name}.engram.wkv", (n + 1) * width, read)
            for weight in ("q_weight", "k_weight"):
                yield from plain(f"{name}.engram.{weight}", n, width, mean=1.0, spread=0.1)
    yield from norm("norm", width)
    if not c.tie_word_embeddings:
        yield from plain("head.weight", c.vocab_size, width)
    for index in range(c.num_nextn_predict_layers):
        yield from layer(name := f"mtp.{index}", c.dspark_n_routed_experts)
        if index == 0:
            yield from packed(f"{name}.main_proj", width, len(c.dspark_target_layer_ids) * width)
            yield from norm(f"{name}.main_norm", width)
        if index == c.num_nextn_predict_layers - 1:
            yield from norm(f"{name}.norm", width)
            yield from plain(f"{name}.markov_head.embed.weight", c.vocab_size, c.dspark_markov_rank, spread=1.0)
            yield from plain(f"{name}.markov_head.head.weight", c.vocab_size, c.dspark_markov_rank)
            yield from plain(f"{name}.confidence_head.proj.weight", 1, width + c.dspark_markov_rank)


class _Values:
    def __init__(self, seed, most):
        self.random, self.size = np.random.default_rng(seed), min(_POOL, 4 * most + 1)
        self.normal = self.random.standard_normal(self.size, np.float32)
        self.pools = {
            "F8_E4M3": torch.from_numpy(self.normal * 64)
            .clamp(-448, 448)
            .to(torch.float8_e4m3fn)
            .view(torch.uint8)
            .numpy(),
            "I8": self.random.integers(0, 256, self.size, np.uint8),
            "F8_E8M0": self.random.integers(0, 2, self.size, np.uint8),
        }

    def pieces(self, dtype, shape, mean, spread):
        pool, left, start = self.pools.get(dtype, self.normal), math.prod(shape), self.random.integers(self.size)
        while left:
            piece, start = pool[start : start + left], 0
            left -= len(piece)
            if dtype == "F8_E8M0":
                piece = piece + np.uint8(127 + round(math.log2(spread) - 0.5))
            elif dtype in ("F32", "BF16"):
                piece = piece * np.float32(spread) + np.float32(mean)
            yield (piece.view(np.uint32) >> 16).astype(np.uint16) if dtype == "BF16" else piece


def _write_shard(path, entries, values):
    entries, header, end = sorted(entries, key=lambda entry: -_ITEM_BYTES[entry[1]]), {}, 0  # which aligns them
    for name, dtype, shape, *_ in entries:
        start, end = end, end + math.prod(shape) * _ITEM_BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for _, *about in entries:
            for piece in values.pieces(*about) if values else ():
                file.write(piece)
        file.truncate(8 + len(encoded) + end)


def write(folder, seed=0, shards=1, vision=False, expert_dtype="fp4", hollow=False, **settings):
    """`settings` replace those of SMALL. A `hollow` checkpoint is all zeros, and takes no room on the disk."""
    folder.mkdir(parents=True, exist_ok=True)
    backend, classes = tokenizer((SMALL | settings)["vocab_size"])
    text = completed(SMALL | settings, classes)
    config = {
        "architectures": ["DeepseekV41ForCausalLM"],
        "model_type": "deepseek_v41",
        "dtype": "bfloat16",
        **{"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2},
        "quantization_config": {
            **{"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]},
            **{"scale_fmt": "ue8m0", "expert_dtype": expert_dtype},
        },
        "text_config": text,
    }
    entries = list(tensors(text, expert_dtype))
    if vision:
        config |= {"image_token_id": SPECIALS.index("<image>"), "vision_config": {"model_type": "deepseek_v41_vision"}}
        names = ("vision.blocks.0.attn.wqkv.weight", "aligner.w1.weight", "image_start", "image_end", "image_newline")
        entries += [(name, "BF16", (text["hidden_size"],), 0.0, 1.0) for name in names]
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    backend.save(str(folder / "tokenizer.json"))
    values = None if hollow else _Values(seed, max(math.prod(shape) for _, _, shape, *_ in entries))
    if shards == 1:
        _write_shard(folder / "model.safetensors", entries, values)
        return folder
    places = {}
    for index in range(shards):
        name = f"model-{index + 1:05}-of-{shards:05}.safetensors"
        share = entries[index * len(entries) // shards : (index + 1) * len(entries) // shards]
        _write_shard(folder / name, share, values)
        places |= dict.fromkeys((entry[0] for entry in share), name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder
