"""DeepSeek-V4.1's config as a spec. transformers does not know this family, so every setting is checked here."""

import math
from dataclasses import replace
from typing import Any, get_args

from fourfold.errors import CheckpointError
from fourfold.families import deepseek_engram, deepseek_weights
from fourfold.families.family import Config, Family, activation, require, unsupported
from fourfold.families.mapped import BLOCK
from fourfold.families.validation import LARGEST
from fourfold.spec import CAUSAL, Embedding, Head, ModelSpec, Norm, Norms, Rotary, Source, Visibility
from fourfold.spec.deepseek import (
    Candidates,
    Compressor,
    DSpark,
    Engram,
    Indexer,
    RoundedEntries,
    RoutedExperts,
    Router,
    Scoring,
    SparseAttention,
    StoredDense,
    StreamLayer,
    Streams,
    StreamStack,
)

_OWN_IN_DRAFTER = ("n_routed_experts", "num_experts_per_tok")


def _check(holds: object, problem: str) -> None:
    if not holds:
        raise CheckpointError(f"This DeepSeek-V4.1 config cannot be used: {problem}. Correct it.")


class Settings:
    """The text model's settings, each checked as it is read."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values

    def __getattr__(self, name: str) -> Any:
        return self.values.get(name)

    def count(self, name: str, least: int = 1, most: int = LARGEST, multiple: int = 1) -> int:
        value, kind = self.values.get(name), f"a multiple of {multiple}" if multiple > 1 else "a whole number"
        fits = type(value) is int and least <= value <= most and value % multiple == 0
        _check(fits, f"{name} is {value!r:.40}, not {kind} from {least} to {most}")
        return self.values[name]

    def number(self, name: str) -> float:
        value: Any = self.values.get(name)
        _check(type(value) in (int, float) and 0 < value < math.inf, f"{name} is {value!r:.40}, not a number above 0")
        return float(value)

    def counts(self, name: str, below: int) -> list[int]:
        values = self.values.get(name) or []
        fits = isinstance(values, list) and all(type(value) is int and 0 <= value < below for value in values)
        _check(fits, f"{name} is {values!r:.60}, not a list of whole numbers below {below}")
        return values

    def layers(self, name: str) -> list[int]:
        layers = self.counts(name, self.count("num_hidden_layers"))
        _check(len(set(layers)) == len(layers), f"{name} names a layer twice")
        return layers

    @property
    def norm(self) -> Norm:
        return Norm("rms", self.number("rms_norm_eps"))


def deepseek_v41(config: Config, boundary: int | None = None) -> ModelSpec:
    """`boundary` is the decoder's first layer. By default that is the last one to write a global cache."""
    _check(isinstance(getattr(config, "text_config", None), dict), "it has no text_config")
    text = Settings(config.text_config)
    require(text, num_key_value_heads=1, n_shared_experts=1, topk_method="noaux_tc", attention_bias=False)
    require(text, n_group=1, num_hash_layers=0, rope_parameters=None)
    depth, vocabulary = text.count("num_hidden_layers", most=1024), text.count("vocab_size")
    writers, engrams = text.layers("kv_source_layer_ids"), _engrams(text)
    if boundary is None:  # a layer's Engram step comes before its cache is written, so must see every token too
        boundary = max(writers, default=0) + (max(writers, default=-1) in engrams)
    boundary %= depth  # with nothing on one side of it, the model is a plain decoder
    names = [f"encoder.layers.{i}" if i < boundary else f"decoder.layers.{i - boundary}" for i in range(depth)]
    drafter = _drafter(text, names) if text.num_nextn_predict_layers and text.dspark_block_size != 0 else None
    layers = [
        replace(_layer(text, attention), engram=engrams.get(index), tapped=bool(drafter and name in drafter.taps))
        for index, (name, attention) in enumerate(zip(names, _attentions(text, names), strict=True))
    ]
    # The decoder's cache is a memory of the encoder, whose final norm is that layer's attention norm.
    first = layers[boundary].attention
    if memory := first.compressor if boundary else None:
        layers[boundary] = replace(layers[boundary], attention=replace(first, compressor=None, norms=Norms()))
    stored, tied = _expert_format(config), bool(text.tie_word_embeddings)
    lower = StreamStack(Embedding(), tuple(layers[:boundary]), text.norm if memory else None, expert_format=stored)
    upper = StreamStack(None if boundary else Embedding(), tuple(layers[boundary:]), text.norm, expert_format=stored)
    return ModelSpec(
        vocabulary,
        text.count("hidden_size", multiple=BLOCK),
        text.count("max_position_embeddings"),
        encoder=lower if boundary else None,
        decoder=upper,
        memories=(memory,) if memory else (),
        heads={"tokens": Head("decoder", (StoredDense(vocabulary, tied=tied),))},
        drafter=drafter,
    )


def _expert_format(config: Config) -> Any:
    if not (stated := getattr(config, "quantization_config", None)):
        return None
    _check(isinstance(stated, dict), "quantization_config is not a table of settings")
    settings = Settings(stated)
    require(settings, quant_method="fp8", activation_scheme="dynamic", scale_fmt="ue8m0", fmt="e4m3")
    require(settings, weight_block_size=[BLOCK, BLOCK])
    if settings.expert_dtype not in ("fp4", "fp8", None):
        raise unsupported("expert_dtype", settings.expert_dtype, "fp4 or fp8")
    return settings.expert_dtype or "fp8"


def _attentions(text: Settings, names: list[str]) -> list[SparseAttention]:
    """A layer with a ratio reads the nearest cache, and the nearest selection, that is made at or below it."""
    ratios, depth = text.counts("compress_ratios", LARGEST), len(names)
    _check(len(ratios) >= depth, f"compress_ratios has {len(ratios)} entries for {depth} layers")
    _check(not any(ratios[depth:]), "compress_ratios must be 0 for the draft layers")
    writers, choosers = text.layers("kv_source_layer_ids"), text.layers("index_source_layer_ids")
    _check(set(writers) <= set(choosers), "each of kv_source_layer_ids must be in index_source_layer_ids too")
    _check(all(ratios[index] for index in choosers), "a layer in index_source_layer_ids has a compress_ratios of 0")
    pooled = _pooled(text, choosers, ratios)
    plain, scaled = _attention(text, _rotary(text, scaled=False)), None
    found, source, compressor = [], None, None
    for index, (name, ratio) in enumerate(zip(names, ratios, strict=False)):
        if not ratio:
            found.append(plain)
            continue
        scaled = scaled or _attention(text, _rotary(text, scaled=True))
        if index in writers:
            compressor = _compressor(text, scaled.sources[0].keys.rotary, ratio)
            is_memory = index and name == "decoder.layers.0"
            source = Source(compressor.keys, CAUSAL, "memories.0" if is_memory else f"{name}.attention.compressor")
        problem = f"layer {index} has a compress_ratios of {ratio}, and the nearest KV source at or below it must too"
        _check(compressor and compressor.keys.ratio == ratio, problem)
        assert source and compressor
        indexer = None
        if index in choosers:
            count = min(text.count("index_topk"), text.count("max_position_embeddings"))
            indexer = Indexer(text.count("index_n_heads"), compressor.index_keys, count, pooled.get(index))
        own = compressor if index in writers else None
        found.append(replace(scaled, sources=(*scaled.sources, source), compressor=own, indexer=indexer))
    return found


def _pooled(text: Settings, choosers: list[int], ratios: list[int]) -> dict[int, Candidates]:
    """The layer that builds the pool, and those that choose within it."""
    if text.candidate_source_layer_id is None or (first := text.count("candidate_source_layer_id", -LARGEST)) < 0:
        return {}
    _check(first in choosers, f"candidate_source_layer_id {first} is not in index_source_layer_ids")
    layers = [index for index in choosers if index >= first]
    _check(len({ratios[index] for index in layers}) == 1, "the layers that share the pool differ in compress_ratios")
    blocks, size = text.count("candidate_topk_blocks"), text.count("candidate_block_size")
    least, wanted = (blocks - 1) * size + 1, text.count("index_topk")
    _check(least >= wanted, f"the pool may hold only {least} entries, which is fewer than an index_topk of {wanted}")
    blocks = min(blocks, text.count("max_position_embeddings") // size + 1)
    return dict.fromkeys(layers if len(layers) > 1 else (), Candidates(blocks, size))


def _attention(text: Settings, rotary: Rotary) -> SparseAttention:
    """With a window alone."""
    heads, dim = text.count("num_attention_heads"), text.count("head_dim", multiple=BLOCK)
    groups, rank = text.count("o_groups"), text.count("o_lora_rank")
    _check(heads % groups == 0, f"{heads} heads cannot be split among an o_groups of {groups}")
    _check(groups * rank % BLOCK == 0, f"o_groups times o_lora_rank is {groups * rank}, not a multiple of {BLOCK}")
    rows = RoundedEntries.of(dim, "q8", rotary=rotary, norm=text.norm)
    return SparseAttention(
        heads,
        (Source(rows, Visibility(text.count("sliding_window") - 1, 0)),),
        dim**-0.5,
        Norms(text.norm),
        query_rank=text.count("q_lora_rank", multiple=BLOCK),
        output_groups=groups,
        output_rank=rank,
    )


def _compressor(text: Settings, rotary: Rotary | None, ratio: int) -> Compressor:
    dim = text.count("index_head_dim", least=max(1, text.qk_rope_head_dim), multiple=BLOCK)
    return Compressor(
        keys=RoundedEntries.of(text.head_dim, "q4kv", ratio, rotary=rotary, norm=text.norm),
        index_keys=RoundedEntries.of(dim, "q4idx", ratio, rotary=rotary, norm=text.norm),
    )


def _rotary(text: Settings, scaled: bool) -> Rotary:
    """In float32, as DeepSeek works them out: at a position of a million, a frequency's last bit shows."""
    import torch

    dim = text.count("qk_rope_head_dim", 2, text.count("head_dim"), multiple=2)
    base = text.number("compress_rope_theta" if scaled else "rope_theta")
    frequencies = 1.0 / base ** (torch.arange(0, dim, 2).float() / dim)
    if scaled and text.rope_scaling:
        _check(isinstance(text.rope_scaling, dict), "rope_scaling is not a table of settings")
        yarn = Settings({"beta_fast": 32, "beta_slow": 1} | text.rope_scaling)
        if (kind := yarn.rope_type or yarn.type) != "yarn":
            raise unsupported("rope_type", kind, "yarn")
        require(yarn, attention_factor=1, mscale=None, mscale_all_dim=None, truncate=True)
        trained = yarn.count("original_max_position_embeddings")
        # The pairs that turned that many times within the trained length. Those slower than both are slowed further.
        fast, slow = (
            dim * math.log(trained / (2 * math.pi * yarn.number(turns))) / (2 * math.log(base))
            for turns in ("beta_fast", "beta_slow")
        )
        low, high = max(math.floor(fast), 0), min(math.ceil(slow), dim - 1)
        kept = 1 - ((torch.arange(dim // 2).float() - low) / max(high - low, 0.001)).clamp(0, 1)
        frequencies = frequencies / yarn.number("factor") * (1 - kept) + frequencies * kept
    return Rotary(tuple(frequencies.tolist()))


def _layer(text: Settings, attention: SparseAttention) -> StreamLayer:
    if text.scoring_func not in get_args(Scoring):
        raise unsupported("scoring_func", text.scoring_func, "one of " + ", ".join(get_args(Scoring)))
    experts = text.count("n_routed_experts", most=2**16)
    active = text.count("num_experts_per_tok", most=experts)
    _check(text.norm_topk_prob in (True, False, None), "norm_topk_prob is neither true nor false")
    normalized = text.norm_topk_prob in (True, None) and active > 1
    feed_forward = RoutedExperts(
        text.count("moe_intermediate_size", multiple=BLOCK),
        activation(text, "hidden_act"),
        Norms(text.norm),
        gated=True,
        router=Router(experts, active, text.scoring_func, normalized, text.number("routed_scaling_factor")),
        limit=text.number("swiglu_limit") if text.swiglu_limit else None,
    )
    counts = text.count("hc_mult", most=64), text.count("hc_sinkhorn_iters", most=1000)
    streams = Streams(*counts, text.number("hc_eps"), text.norm.eps)
    return StreamLayer(attention=attention, feed_forward=feed_forward, streams=streams)


def _engrams(text: Settings) -> dict[int, Engram]:
    if not (layers := text.layers("engram_layer_ids")):
        return {}
    vocabulary, sizes = text.count("vocab_size"), text.counts("engram_num_embeddings", 2**62)
    hashes = deepseek_engram.hashes(
        layers,
        longest=text.count("engram_max_ngram_size", 2, 16),
        heads=text.count("engram_n_heads", most=64),
        least_rows=text.count("engram_vocab_size", most=2**32),
        padding=text.count("engram_pad_token_id", 0, vocabulary - 1),
        classes=text.count("engram_compressed_vocab_size"),
    )
    rows = [sum(each.primes) for each in hashes]
    _check(sizes in ([], rows), f"engram_num_embeddings is {sizes}, but the other Engram settings make it {rows}")
    width = text.count("engram_head_dim", multiple=BLOCK)
    return {layer: Engram(each, vocabulary, width, text.norm.eps) for layer, each in zip(layers, hashes, strict=True)}


def _drafter(text: Settings, names: list[str]) -> DSpark:
    counts = {name: text.count(f"dspark_{name}") for name in _OWN_IN_DRAFTER if text.values.get(f"dspark_{name}")}
    layer = _layer(Settings(text.values | counts), _attention(text, _rotary(text, scaled=False)))
    taps, vocabulary = text.layers("dspark_target_layer_ids"), text.count("vocab_size")
    _check(taps, "there are draft layers, but dspark_target_layer_ids is empty")
    return DSpark(
        block=text.count("dspark_block_size", most=64),
        filler=text.count("dspark_noise_token_id", 0, vocabulary - 1),
        layers=(layer,) * text.count("num_nextn_predict_layers", most=64),
        taps=tuple(names[index] for index in taps),
        vocabulary=vocabulary,
        markov_rank=text.count("dspark_markov_rank"),
        norm=text.norm,
    )


DEEPSEEK_V41 = Family(
    deepseek_v41,
    names=None,
    leftovers=deepseek_weights.LEFTOVERS,
    layout=deepseek_weights.layout,
    derived=deepseek_engram.derived,
)
