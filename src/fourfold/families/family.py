"""What a family is, and the pieces that the families' translations share."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fourfold.errors import CheckpointError
from fourfold.families.mapped import Format
from fourfold.spec import Activation, Dense, Head, HeadName, ModelSpec

Config = Any  # a transformers config, with its defaults filled in and its old spellings brought up to date

# Our module or parameter, and the stored one as transformers saves it. "{i}" is a layer's number, a tuple is
# concatenated along the outputs, and "a|b" is whichever is stored. An entry for "name:gated" replaces the one for
# "name" in a model whose feed-forwards are gated.
Names = Mapping[str, str | tuple[str, ...]]

_INDEX = re.compile(r"(?<=layers\.)\d+|(?<=memories\.)\d+")
_OLD_NAMES = {"gamma": "weight", "beta": "bias"}


@dataclass(frozen=True)
class Family:
    translate: Callable[[Config], ModelSpec]  # with every head that a checkpoint of the family may have
    names: Names | None  # None: tensors are stored under our own names
    prefix: str = ""  # a pattern that stored names may or may not begin with
    leftovers: str = ""  # a pattern of the stored tensors that no output depends on
    transposed: bool = False  # the layers' matrices are stored as [inputs, outputs]
    computed: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # from its shape, where it is not stored
    # Of a family whose weights are used where they lie: a parameter's stored names and their usual format, and the
    # parameters that no checkpoint stores. transformers has no part in reading such a family.
    layout: Callable[[ModelSpec, str], tuple[list[str], Format]] | None = None
    derived: Callable[[Any], dict[str, Any]] = lambda checkpoint: {}

    def fitted(self, spec: ModelSpec) -> "Family":
        """With its table fitted to one model: the ":gated" entries hold if the feed-forwards are gated."""
        if not self.names or not any(stack.layers[0].feed_forward.gated for stack in spec.stacks.values()):
            return self
        gated = {name.removesuffix(":gated"): entry for name, entry in self.names.items() if name.endswith(":gated")}
        return replace(self, names={**self.names, **gated})

    def plain(self, stored: str) -> str:
        """A stored name without what differs between checkpoints of one family."""
        module, dot, leaf = re.sub(f"^({self.prefix})", "", stored).rpartition(".")
        return module + dot + _OLD_NAMES.get(leaf, leaf)

    def stored(self, name: str) -> list[list[str]]:
        """For each part of one of our parameters, the names that it may be stored under, the usual one first."""
        if self.names is None:
            return [[name]]
        pattern, index = _INDEX.sub("{i}", name), "".join(_INDEX.findall(name))
        module, _, leaf = pattern.rpartition(".")
        entry, suffix = (self.names[pattern], "") if pattern in self.names else (self.names.get(module, ()), f".{leaf}")
        parts = [entry] if isinstance(entry, str) else entry
        return [[choice.format(i=index) + suffix for choice in part.split("|")] for part in parts]

    def is_leftover(self, stored: str) -> bool:
        buffers = r".*\.(position_ids|token_type_ids|inv_freq)"
        return bool(re.fullmatch(f"{buffers}|{self.leftovers}", self.plain(stored)))


def under(ours: str, stored: str, names: Names) -> Names:
    """A table of names, with each side placed inside a module."""

    def place(entry: str) -> str:
        return "|".join(f"{stored}.{choice}" for choice in entry.split("|"))

    return {
        f"{ours}.{name}": place(entry) if isinstance(entry, str) else tuple(map(place, entry))
        for name, entry in names.items()
    }


def unsupported(setting: str, value: object, supported: str) -> CheckpointError:
    return CheckpointError(
        f"This checkpoint sets {setting} to {value!r}, which changes the output and is not supported. "
        f"Use a checkpoint with {supported}."
    )


def require(config: Config, **settings: object) -> None:
    """Refuse a config that gives any of these settings another value."""
    for setting, wanted in settings.items():
        if (value := getattr(config, setting, None)) not in (None, wanted):
            raise unsupported(setting, value, f"no {setting}" if wanted is None else f"{setting} {wanted!r}")


ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh"), "gelu_tanh"),
    **dict.fromkeys(("silu", "swish"), "silu"),
    "relu": "relu",
    "tanh": "tanh",
}


def activation(config: Config, setting: str) -> Activation:
    if (name := getattr(config, setting)) not in ACTIVATIONS:
        raise unsupported(setting, name, "one of " + ", ".join(ACTIVATIONS))
    return ACTIVATIONS[name]


def head_dim(width: int, heads: int) -> int:
    if width % heads:
        raise CheckpointError(f"A width of {width} cannot be split among {heads} attention heads. Correct the config.")
    return width // heads


def encoder_heads(config: Config, before_tokens: Dense, before_classes: Dense) -> dict[HeadName, Head]:
    """The four heads that BERT set the pattern for."""
    labels = Dense(config.num_labels, bias=True)
    return {
        "tokens": Head("encoder", (before_tokens, Dense(config.vocab_size, True, tied=config.tie_word_embeddings))),
        "classes": Head("encoder", (before_classes, labels), ("first",)),
        "tags": Head("encoder", (labels,)),
        "spans": Head("encoder", (Dense(2, bias=True),)),
    }


def decoder_heads(config: Config) -> dict[HeadName, Head]:
    return {
        "tokens": Head("decoder", (Dense(config.vocab_size, tied=config.tie_word_embeddings),)),
        "classes": Head("decoder", (Dense(config.num_labels),), ("last",)),
        "tags": Head("decoder", (Dense(config.num_labels, bias=True),)),
        "spans": Head("decoder", (Dense(2, bias=True),)),
    }
