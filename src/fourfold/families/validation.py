"""Kernels trust the spec, so every spec is checked here: each field's type and range, then how the parts fit."""

import math
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import cache
from itertools import chain
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from fourfold.errors import CheckpointError
from fourfold.families import gemma_validation, latent_validation
from fourfold.spec import FULL, Attention, Entries, Keys, ModelSpec, Source, Stack
from fourfold.spec.deepseek import Int64

LARGEST = 2**24  # of any size: kernels index with 32 bits, and float32 counts positions exactly up to here
_MAY_BE_ZERO = {
    "behind",
    "readers",
    "positions",
    "position_offset",
    "segments",
    "value_dim",
    "filler",
    "padding",
    "active",
    "index",
}
_field_types: Callable[[Any], dict[str, Any]] = cache(get_type_hints)


def _check(holds: object, problem: str) -> None:
    if not holds:
        raise CheckpointError(f"This checkpoint describes an impossible model: {problem}. Correct its config.")


def validate(spec: ModelSpec) -> None:
    _value(spec, ModelSpec, "spec")
    _check(spec.stacks, "it has neither an encoder nor a decoder")
    _check(next(iter(spec.stacks.values())).embedding, "its first stack has no embedding")
    _check(not spec.memories or len(spec.stacks) == 2, "memories need both an encoder and a decoder")
    memories = {f"memories.{index}": memory.keys for index, memory in enumerate(spec.memories)}
    for name, keys in memories.items():
        _keys(keys, name)
    written: dict[str, Keys] = {}
    for name, stack in spec.stacks.items():
        _stack(spec, stack, name)
        causal = name == "decoder" or spec.architecture == "causal-encoder-decoder"
        has_source = name == "decoder" and spec.architecture == "encoder-decoder"
        if name == "decoder":
            written = {} if has_source else written | memories
        for index, layer in enumerate(stack.layers):
            where = f"{name}.layers.{index}.attention"
            own = {owner: cache.keys for owner, cache in layer.caches(f"{name}.layers.{index}").items()}
            # A layer may read by name any cache that it writes, but for that of its own source.
            _attention(layer.attention, where, written | {owner: own[owner] for owner in own if owner != where})
            written |= own
            for source in layer.attention.sources:
                sees_later = source.visibility.ahead is None or source.visibility.ahead > 0
                _check(sees_later != causal, f"{where} must {'not ' * causal}see later tokens")
            if layer.attention.own:
                written[where] = layer.attention.own.keys
            if cross := layer.cross_attention:
                where = f"{name}.layers.{index}.cross_attention"
                _check(has_source and not cross.own, f"{where} has no encoded source to read")
                _check(all(source.visibility == FULL for source in cross.sources), f"{where} must see the whole source")
                _attention(cross, where, memories)
    _heads(spec)
    for holds, problem in chain(gemma_validation.conditions(spec), latent_validation.conditions(spec)):
        _check(holds, problem)


def _value(value: Any, kind: Any, where: str) -> None:
    origin, options = get_origin(kind), get_args(kind)
    problem = f"{where} is {value!r:.60}"
    if origin in (Union, UnionType):
        if value is not None:
            _value(value, options[0], where)
    elif origin is Literal:
        _check(value in options, f"{problem}, not one of {', '.join(options)}")
    elif origin is tuple:
        _check(isinstance(value, tuple), f"{problem}, not a list")
        for index, item in enumerate(value):
            _value(item, options[0], f"{where}.{index}")
    elif origin is dict:
        _check(isinstance(value, dict), f"{problem}, not a table")
        for key, item in value.items():
            _value(key, options[0], f"a name in {where}")
            _value(item, options[1], f"{where}.{key}")
    elif kind is int:
        name = where.rstrip(".0123456789").rpartition(".")[2]  # an item of a list goes by the list's name
        least = -LARGEST if name == "ahead" else 0 if name in _MAY_BE_ZERO else 1
        _check(type(value) is int and least <= value <= LARGEST, f"{problem}, not a count from {least} to {LARGEST}")
    elif kind is Int64:
        _check(type(value) is int and 0 < value < 2**63, f"{problem}, not a positive whole number of 63 bits")
    elif kind is float:
        _check(type(value) in (int, float) and 0 <= value < math.inf, f"{problem}, not a finite number from 0 up")
    else:
        _check(isinstance(value, kind), f"{problem}, not a {kind.__name__}")
        for name, field_type in _field_types(type(value)).items() if is_dataclass(kind) else ():
            _value(getattr(value, name), field_type, f"{where}.{name}")
        _check(getattr(value, "kind", None) != "rms" or not value.bias, f"{where} is an RMS norm with a bias")


def _stack(spec: ModelSpec, stack: Stack, name: str) -> None:
    _check(stack.layers, f"the {name} has no layers")
    if (embedding := stack.embedding) and embedding.positions:
        _check(
            embedding.positions >= spec.context + embedding.position_offset,
            f"the {name}'s {embedding.positions} position rows do not cover a context of {spec.context} "
            f"that starts at row {embedding.position_offset}",
        )
    if bias := stack.relative_bias:
        exact = bias.buckets // (4 if bias.bidirectional else 2)
        _check(0 < exact < bias.max_distance, f"{bias.buckets} buckets do not suit distances to {bias.max_distance}")
        _check(len({layer.attention.heads for layer in stack.layers}) == 1, f"the {name}'s bias is for one head count")
    if positions := stack.relative_positions:
        exact, distance = positions.reach // 2, positions.max_distance
        _check(
            not distance or 0 < exact < distance - 1, f"{positions.reach} buckets do not suit distances to {distance}"
        )
        for attention in (layer.attention for layer in stack.layers):
            dim = attention.sources[0].keys.key_dim if attention.sources else 0
            plain = attention.sources == (Source(Keys(attention.heads, dim, dim), FULL),) and not bias
            _check(plain and not spec.decoder, "relative positions need an encoder with plain attention")


def _keys(keys: Keys, where: str) -> None:
    _check(keys.value_dim or isinstance(keys, Entries), f"{where} has values with no width")
    if keys.rotary:
        turned = 2 * len(keys.rotary.frequencies)
        _check(0 < turned <= keys.key_dim, f"{where} rotates {turned} channels of heads that have {keys.key_dim}")


def _attention(attention: Attention, where: str, written: dict[str, Keys]) -> None:
    _check(attention.sources, f"{where} has nothing to attend to")
    _check(sum(source.owner is None for source in attention.sources) <= 1, f"{where} has two sources of its own")
    for source in attention.sources:
        keys, heads = source.keys, attention.heads
        _check(
            heads % keys.heads == 0, f"{where} has {heads} heads, not a multiple of its {keys.heads} key-value heads"
        )
        _keys(keys, where)
        if source.owner is not None:
            _check(source.owner in written, f"{where} reads {source.owner!r}, which nothing before it writes")
            _check(written[source.owner] == keys, f"{where} and {source.owner} disagree about the shape of the keys")


def _heads(spec: ModelSpec) -> None:
    for name, head in spec.heads.items():
        _check(head.stack in spec.stacks, f"the {name} head is on the {head.stack}, and there is none")
        _check(bool(head.pooling) == (name in ("embedding", "classes")), f"the {name} head has the wrong pooling")
        embedding = spec.stacks[head.stack].embedding
        vocabulary = (embedding and embedding.vocabulary) or spec.vocabulary
        width = spec.width * max(1, len(head.pooling))
        for dense in head.layers:
            fits = (dense.width, width) == (vocabulary, spec.width)
            _check(fits or not dense.tied, f"the {name} head is tied to a token table of another shape")
            width = dense.width
        wanted = {"tokens": vocabulary, "spans": 2}.get(name, width)
        _check(width == wanted, f"the {name} head has {width} outputs, not {wanted}")
