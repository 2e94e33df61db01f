"""A new model of any architecture, written as an untrained checkpoint, so that all runs start from one.

Three of them are families that transformers has: ModernBERT, Llama and BART.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import tokenizers
import torch
from tokenizers import decoders, models, pre_tokenizers, processors, trainers
from torch import Tensor

from fourfold.families import Checkpoint, open_checkpoint
from fourfold.families.description import with_defaults
from fourfold.families.export import Exporter, class_name
from fourfold.families.own import config_for
from fourfold.families.registry import family_of
from fourfold.model import Transformer
from fourfold.spec import CAUSAL, Architecture, Memory, ModelSpec, Source, Stack, Visibility
from fourfold.storage import log
from fourfold.tasks.windows import Frames, stretches
from fourfold.training import deepseek_model as deepseek
from fourfold.training.disk import FAST_TOKENIZER, Files, as_json, write, writing
from fourfold.training.memory import check_room
from fourfold.training.options import HEAD_DIM, SIZES, Options

LOCAL_WINDOW = 64  # of a causal encoder-decoder's upper layers
_TOKENS_PER_WIDTH = 32  # a trained tokenizer's default size
_WRITERS = (".output.weight", ".output_up.weight", ".feed_forward.down", ".shared_down.weight")
_SPECIALS = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "mask_token": "<mask>"}
_STAND_INS = {"bos_token": ("cls_token", "eos_token"), "eos_token": ("sep_token",)}
_SENTINELS = [f"<extra_id_{index}>" for index in range(100)]
_FRAMES = {
    "encoder": ("{bos} $A {eos}", "{bos} $A {eos} $B {eos}"),
    "encoder-decoder": ("$A {eos}", "$A {eos} $B {eos}"),
    "causal": ("{bos} $A", "{bos} $A {eos} $B"),
}


def create(folder: Path, options: Options, context: int, texts: Iterable[str], lender: Checkpoint | None) -> Checkpoint:
    """The tokenizer is the lender's, or else is trained on `texts`."""
    architecture, (width, layers) = options.architecture, SIZES[options.size or "tiny"]
    assert architecture
    width, layers, inner = options.width or width, options.layers or layers, options.feed_forward
    if options.config:
        stated = deepseek.spec_of(deepseek.fitted(options.config))
        check_room(parameters(stated), "the model in this config")
        vocabulary, context = stated.vocabulary, stated.context
    else:
        check_room((4 * width + 2 * (inner or 4 * width)) * width * layers, f"{layers} layers of width {width}")
        vocabulary = width * _TOKENS_PER_WIDTH
    backend, settings = _tokenizer(options, texts, options.vocabulary or vocabulary, lender)
    token_ids = {f"{name}_id": backend.token_to_id(settings[name]) for name in ("pad_token", "bos_token", "eos_token")}
    if architecture == "encoder-decoder":
        token_ids["decoder_start_token_id"] = token_ids["bos_token_id"]
    if options.config:
        spec = deepseek.spec_of(config := deepseek.fitted(options.config, backend, token_ids))
    else:
        tables = {"vocab_size": max(backend.get_vocab().values()) + 1, "max_position_embeddings": context}
        config, spec = _described(architecture, _config(architecture, width, layers, token_ids, inner) | tables)
    check_room(parameters(spec), f"a model with {spec.vocabulary:,} tokens and a context of {context:,}")
    content: Files = {
        "config.json": as_json(config),
        "tokenizer.json": backend.to_str().encode(),
        "tokenizer_config.json": as_json({**settings, **FAST_TOKENIZER, "model_max_length": context}),
        **({"generation_config.json": as_json(token_ids)} if spec.decoder else {}),
        "model.safetensors": Exporter(config["model_type"], spec).checkpoint(_initial(spec)),
    }
    with writing(folder):
        for name, item in content.items():
            write(folder / name, item)
    return replace(open_checkpoint(folder), source=f"The new {architecture}")


def _described(architecture: Architecture, sizes: dict[str, Any]) -> tuple[dict[str, Any], ModelSpec]:
    """The config as it is saved, and its spec."""
    config: dict[str, Any] = sizes | {"tie_word_embeddings": True, "dtype": "float32"}
    spec = family_of(config["model_type"]).translate(with_defaults(config))
    spec = replace(spec, heads={"tokens": spec.heads["tokens"]})
    if architecture == "causal-encoder-decoder":
        return config_for(spec := causal_encoder_decoder(spec)), spec
    return config | {"architectures": [class_name(config["model_type"], spec.architecture, "tokens")]}, spec


def parameters(spec: ModelSpec) -> int:
    return sum(math.prod(shape) for shape in Transformer.unallocated(spec).shapes().values())


def _tokenizer(
    options: Options, texts: Iterable[str], vocabulary: int, lender: Checkpoint | None
) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """With its special tokens and chat template, by their names in its config."""
    assert options.architecture
    sentinels = _SENTINELS if options.architecture == "encoder-decoder" else []
    if lender:
        return _borrowed(lender, options.architecture, [] if options.teacher else sentinels)
    _frame(backend := _trained(texts, vocabulary, sentinels), _SPECIALS, options.architecture)
    return backend, _SPECIALS


def _trained(texts: Iterable[str], vocabulary: int, sentinels: list[str]) -> tokenizers.Tokenizer:
    """Byte-level BPE, which can spell any text."""
    log.info("Training a tokenizer of up to %s tokens.", f"{vocabulary:,}")
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary,
        min_frequency=2,
        special_tokens=[*_SPECIALS.values(), *sentinels],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([part for text in texts for _, part in stretches(text)], trainer)
    return backend


def _borrowed(
    lender: Checkpoint, architecture: Architecture, sentinels: list[str]
) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """With whatever special tokens it lacks. Its own frame stays if it was made for this kind of model."""
    tokenizer = Frames(lender).tokenizer
    backend, settings = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str()), dict(tokenizer.special_tokens)
    for name in ("pad_token", "eos_token", "bos_token", *["mask_token"] * (architecture == "encoder")):
        found = (settings[each] for each in (name, *_STAND_INS.get(name, ())) if each in settings)
        settings[name] = next(found, _SPECIALS[name])
    backend.add_special_tokens(
        [token for token in (*settings.values(), *sentinels) if backend.token_to_id(token) is None]
    )
    if _kind(lender.spec.architecture) != _kind(architecture):
        _frame(backend, settings, architecture)
    return backend, settings | ({"chat_template": tokenizer.chat_template} if tokenizer.chat_template else {})


def _kind(architecture: Architecture) -> str:
    """From outside, a causal encoder-decoder is a decoder."""
    return architecture if architecture in _FRAMES else "causal"


def _frame(backend: tokenizers.Tokenizer, settings: dict[str, str], architecture: Architecture) -> None:
    bos, eos = settings["bos_token"], settings["eos_token"]
    single, pair = (each.format(bos=bos, eos=eos) for each in _FRAMES[_kind(architecture)])
    specials = [(token, backend.token_to_id(token)) for token in dict.fromkeys((bos, eos))]
    backend.post_processor = processors.TemplateProcessing(single, pair, specials)


def _config(
    architecture: Architecture, width: int, layers: int, token_ids: dict[str, Any], inner: int | None = None
) -> dict[str, Any]:
    heads = width // HEAD_DIM
    if architecture == "encoder-decoder":
        sizes = {"encoder_layers": layers - layers // 2, "decoder_layers": layers // 2, "d_model": width}
        for stack in ("encoder", "decoder"):
            sizes |= {f"{stack}_attention_heads": heads, f"{stack}_ffn_dim": inner or 4 * width}
        return {"model_type": "bart", **sizes, **token_ids, "forced_eos_token_id": None, "dropout": 0.1}
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}
    # Gated, with the weights of a plain one of 4 widths.
    sizes["intermediate_size"] = inner or round(8 * heads / 3) * HEAD_DIM
    if architecture == "encoder":
        marks = {"cls_token_id": token_ids["bos_token_id"], "sep_token_id": token_ids["eos_token_id"]}
        return {"model_type": "modernbert", **sizes, **token_ids, **marks, "classifier_pooling": "mean"}
    return {"model_type": "llama", **sizes, **token_ids}


def causal_encoder_decoder(decoder: ModelSpec) -> ModelSpec:
    """The upper half of the layers keep only a window of their own, and read all the past from one shared memory.

    Their feed-forwards give up as many weights as that takes, so that the two models are of one size.
    """
    assert decoder.decoder
    stack, width = decoder.decoder, decoder.width
    layer, upper = stack.layers[0], len(stack.layers) // 2
    keys = layer.attention.sources[0].keys
    keys = replace(keys, heads=keys.heads // 2 if keys.heads % 2 == 0 else keys.heads)
    sources = Source(keys, Visibility(LOCAL_WINDOW - 1, 0)), Source(keys, CAUSAL, "memories.0")
    added = 2 * keys.heads * keys.key_dim * (1 + 1 / upper)  # rows of weights for each upper layer
    layer = replace(
        layer,
        attention=replace(layer.attention, sources=sources),
        feed_forward=replace(layer.feed_forward, width=max(16, layer.feed_forward.width - round(added / 48) * 16)),
    )
    encoder = replace(stack, layers=stack.layers[upper:])
    top = Stack(None, (layer,) * upper, stack.norm)
    return ModelSpec(decoder.vocabulary, width, decoder.context, encoder, top, (Memory(keys),), decoder.heads)


def _initial(spec: ModelSpec) -> dict[str, Tensor]:
    """Small weights, and smaller ones where they write to the residual stream, so that its size is kept with depth."""
    spread, depth = (0.4 / spec.width) ** 0.5, sum(len(stack.layers) for stack in spec.stacks.values())
    return {
        name: initial(name, shape, spread * ((2 * depth) ** -0.5 if name.endswith(_WRITERS) else 1))
        for name, shape in Transformer.unallocated(spec).shapes().items()
    }


def initial(name: str, shape: tuple[int, ...], spread: float) -> Tensor:
    if (special := deepseek.initial(name, shape)) is not None:
        return special
    if len(shape) > 1:
        return torch.randn(shape).mul_(spread)
    return torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)
