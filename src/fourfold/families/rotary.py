"""Rotary frequencies from a config."""

from fourfold.families.family import Config, unsupported
from fourfold.spec import Rotary

_TYPES = ("default", "dynamic", "linear", "llama3", "proportional", "yarn")


def rotary(config: Config, dim: int, layer_type: str | None = None) -> Rotary:
    """In float32 and by transformers' own steps: at position 10,000 a frequency's last bit shows in the logits."""
    import torch
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    settings = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    if (kind := settings["rope_type"]) not in _TYPES:
        raise unsupported("rope_type", kind, "one of " + ", ".join(_TYPES))
    # "proportional" leaves channels still by giving them a frequency of zero.
    if (share := settings.get("partial_rotary_factor") or 1) != 1 and kind != "proportional":
        raise unsupported("partial_rotary_factor", share, "whole heads rotated")
    if kind in ("default", "dynamic"):  # dynamic scaling starts only past the context
        return Rotary(tuple((1.0 / settings["rope_theta"] ** (torch.arange(0, dim, 2).float() / dim)).tolist()))
    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    return Rotary(tuple(frequencies.tolist()), float(scale))


def context(config: Config) -> int:
    """YaRN is commonly switched on by its factor alone, with `max_position_embeddings` left as it was."""
    settings = config.rope_parameters
    if settings.get("rope_type") != "yarn" or not settings.get("factor"):
        return config.max_position_embeddings
    return max(config.max_position_embeddings, int(settings["factor"] * settings["original_max_position_embeddings"]))
