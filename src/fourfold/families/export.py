"""Our weights under a family's stored names: the tables that read checkpoints and adapters, used the other way."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from fourfold.families.registry import family_of
from fourfold.families.weights import projections
from fourfold.spec import Architecture, HeadName, ModelSpec

if TYPE_CHECKING:
    from torch import Tensor

MULTIMODAL = ("gemma3", "gemma3n", "gemma4", "gemma4_unified")  # only their text models load, and are trained
_LANGUAGE_MODELS = {"gpt2": "GPT2LMHeadModel", "marian": "MarianMTModel"}
_ENDINGS = {
    "encoder": "ForMaskedLM",
    "decoder": "ForCausalLM",
    "causal-encoder-decoder": "ForCausalLM",
    "encoder-decoder": "ForConditionalGeneration",
    "classes": "ForSequenceClassification",
    "tags": "ForTokenClassification",
}
_PEFT_TASKS = {"decoder": "CAUSAL_LM", "causal-encoder-decoder": "CAUSAL_LM", "encoder-decoder": "SEQ_2_SEQ_LM"}


def class_name(model_type: str, architecture: Architecture, head: HeadName) -> str:
    """The transformers class that a config's `architectures` names for a model with this one head."""
    from transformers import CONFIG_MAPPING

    stem = CONFIG_MAPPING[model_type].__name__.removesuffix("Config")
    if head != "tokens":
        return stem + _ENDINGS[head]
    return _LANGUAGE_MODELS.get(model_type, stem.removesuffix("Text") + _ENDINGS[architecture])


class Exporter:
    """Names the weights of a model that has one head.

    `known` holds the plain names in the checkpoint that the model came from. They settle which to use where a
    family's checkpoints differ.
    """

    def __init__(self, model_type: str, spec: ModelSpec, known: Collection[str] = ()) -> None:
        self.model_type, self.spec, self.known = model_type, spec, known
        self.family = family_of(model_type).fitted(spec)
        self._linears = projections(spec)

    def widths(self, linear: str) -> list[int]:
        """The outputs of each stored matrix that one of our Linears joins."""
        widths = self._linears[linear][1]
        return widths if len(self.family.stored(f"{linear}.weight")) > 1 else [sum(widths)]

    def checkpoint(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """What `model.safetensors` must hold."""
        tensors: dict[str, Tensor] = {}
        for name, weight in weights.items():
            if self.family.layout:
                names = self.family.layout(self.spec, name)[0]
                pieces = [piece.clone() for piece in weight] if weight.ndim > 2 else [weight.contiguous()]
                tensors |= zip(names, pieces, strict=False)
                continue
            module = name.rpartition(".")[0]
            pieces = weight.split(self.widths(module)) if module in self._linears else [weight]
            for (first, *aliases), piece in zip(self._names(name), pieces, strict=True):
                piece = piece.t() if self.family.transposed and module in self._linears else piece
                tensors[first] = piece[None] if first == "final_logits_bias" else piece.contiguous()
                tensors |= {alias: piece.clone() for alias in aliases}
        return tensors

    def adapter(
        self, factors: Mapping[str, tuple[Tensor, Tensor]], head: Mapping[str, Tensor], alpha: float, base: str
    ) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """PEFT's config and tensors, from each Linear's (down [parts * rank, inputs], up [outputs, rank]).

        `head` holds weights that were trained whole.
        """
        tensors, targets, rank = self.checkpoint(head), [], 0
        whole = sorted({name.rpartition(".")[0] for name in tensors})
        for linear, (down, up) in factors.items():
            rank = up.shape[1]
            parts = zip(self._names(f"{linear}.weight"), down.split(rank), up.split(self.widths(linear)), strict=True)
            for names, part_down, part_up in parts:
                module = names[0].removesuffix(".weight")
                if self.model_type in MULTIMODAL:  # the adapter goes on the whole multimodal model
                    module = module.replace("model.", "model.language_model.", 1)
                tensors |= {f"{module}.lora_A.weight": part_down, f"{module}.lora_B.weight": part_up}
                targets.append(module)
        config = {
            "peft_type": "LORA",
            "task_type": None if whole else _PEFT_TASKS.get(self.spec.architecture),
            "base_model_name_or_path": base,
            "r": rank,
            "lora_alpha": alpha,
            "target_modules": targets,
            "modules_to_save": whole or None,
            "fan_in_fan_out": self.family.transposed,
            "inference_mode": True,
        }
        return config, {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}

    def _names(self, name: str) -> list[list[str]]:
        """For each part of a parameter, the names to store it under."""
        # T5's classifiers keep the whole model one level down.
        nested = self.model_type in ("t5", "mt5") and "tokens" not in self.spec.heads and not name.startswith("heads.")
        return [
            ["transformer." * nested + each for each in self._chosen(name, part)] for part in self.family.stored(name)
        ]

    def _chosen(self, name: str, choices: list[str]) -> list[str]:
        if name.endswith("tokens"):
            one_table = not any(stack.embedding and stack.embedding.vocabulary for stack in self.spec.stacks.values())
            return [next((each for each in choices if one_table and each.endswith("shared.weight")), choices[0])]
        known = [each for each in choices if self.family.plain(each) in self.known]
        # A masked-token head's bias has two names, and transformers ties them only if it ties the matrices.
        return known or choices[: 2 if name.endswith(".bias") else 1]
