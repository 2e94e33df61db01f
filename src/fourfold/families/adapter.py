"""LoRA adapters in PEFT's layout, mapped onto our projections by the family's table of names."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fourfold import storage
from fourfold.errors import CheckpointError
from fourfold.families import files, hub
from fourfold.families.checkpoint import Checkpoint, check_unchanged, digests, open_checkpoint

if TYPE_CHECKING:
    from torch import Tensor


_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")

# Settings that make an adapter more than a low-rank sum. PEFT names its variants "use_*" and "*_config".
_REFUSED = re.compile(
    r"modules_to_save|lora_bias|layer_replication|trainable_token_indices|target_parameters|alora_invocation_tokens"
    r"|use_(?!rslora$).*|(?!(eva|megatron|runtime)_config$).*_config"
)
# The other initialisations subtract their starting point from the base model's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter in PEFT's layout."""

    source: str
    content: str  # follows its files and nothing else
    checkpoint: Checkpoint = field(compare=False, repr=False)
    config: dict[str, Any] = field(compare=False, repr=False)
    weight_digests: dict[Path, str] = field(compare=False, repr=False)

    @cached_property
    def fingerprint(self) -> str:
        """Follows the code that reads it too."""
        return storage.digest(self.content, storage.code_digest("families"))

    def updates(self) -> dict[str, tuple[Tensor, Tensor]]:
        """By the name of our Linear, float32 (down [rank, inputs], up [outputs, rank]) with the scaling in `up`.

        The parts of a fused projection are adapted apart, so their ranks add up.
        """
        import torch

        from fourfold.families.registry import family_of
        from fourfold.families.weights import listed, projections

        spec = self.checkpoint.spec
        family = family_of(self.checkpoint.family).fitted(spec)
        factors = self._factors()
        unused = {family.plain(module): module for module in factors}
        updates = {}
        for name, (inputs, widths) in projections(spec).items():
            parts = [family.plain(choices[0]).removesuffix(".weight") for choices in family.stored(f"{name}.weight")]
            widths = widths if len(parts) > 1 else [sum(widths)]
            downs, ups = [], []
            for part, width, stop in zip(parts, widths, accumulate(widths), strict=True):
                if module := unused.pop(part, None):
                    if spec.encoder and spec.encoder.relative_positions and re.search(r"\.attention\..*input", name):
                        raise self._refusal(f"it adapts {module}, whose projection of the positions is done in advance")
                    down, up = self._scaled(module, factors[module], inputs, width)
                    downs.append(down)
                    ups.append(torch.nn.functional.pad(up, (0, 0, stop - width, sum(widths) - stop)))
            if downs:
                updates[name] = torch.cat(downs), torch.cat(ups, dim=1)
        # BERT's pooler is a leftover only as long as no classifier reads it.
        read = {family.plain(name) for part in family.stored("heads.classes.0.weight") for name in part}
        read = read if "classes" in spec.heads else set()
        extra = [m for plain, m in unused.items() if f"{plain}.weight" in read or not family.is_leftover(f"{m}.weight")]
        if extra or not updates:
            raise self._refusal(
                f"it adapts {listed(extra) or 'nothing'}, outside the layers of {self.checkpoint.source}"
            )
        return updates

    def _factors(self) -> dict[str, dict[str, Tensor]]:
        check_unchanged(self.weight_digests)
        factors: dict[str, dict[str, Tensor]] = {}
        for path in self.weight_digests:
            for name, tensor in files.read_tensors(path).items():
                if not (match := _FACTOR.fullmatch(name)):
                    raise self._refusal(f"it holds {name}, which is not a low-rank factor of a projection")
                files.refuse_not_finite(f"{name} in {path}", tensor)
                factors.setdefault(match[1], {})[match[2]] = tensor
        return factors

    def _scaled(self, module: str, factors: dict[str, Tensor], inputs: int, outputs: int) -> tuple[Tensor, Tensor]:
        rank, alpha = self._setting("r", "rank_pattern", module), self._setting("lora_alpha", "alpha_pattern", module)
        for letter, shape in (("A", [rank, inputs]), ("B", [outputs, rank])):
            found = list(factors[letter].shape) if letter in factors else "missing"
            if found != shape or rank < 1:
                raise CheckpointError(
                    f"{module}.lora_{letter} in {self.source} is {found}, but rank {rank} on {self.checkpoint.source} "
                    f"calls for {shape}. Load the adapter on the model that it was trained for."
                )
        scale = alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)
        return factors["A"].float(), factors["B"].float() * scale

    def _setting(self, name: str, patterns: str, module: str) -> float:
        try:
            given = (self.config.get(patterns) or {}).items()
            value = next((v for key, v in given if re.match(rf"(.*\.)?({key})$", module)), self.config.get(name, 8))
            if math.isfinite(value):
                return value
        except (AttributeError, TypeError, re.error):
            pass
        raise CheckpointError(f"{name} and {patterns} in {self.source} give no number for {module}. Correct them.")

    def _refusal(self, cause: str) -> CheckpointError:
        return CheckpointError(
            f"The adapter {self.source} cannot be applied: {cause}. Only plain LoRA on the layers' projections is "
            "supported. Merge it into its base model with PEFT's merge_and_unload, and load the result."
        )

    def _check(self) -> None:
        config = self.config
        plain = {"peft_type": ("LORA",), "bias": ("none",), "init_lora_weights": _PLAIN_STARTS}
        for name, value in config.items():
            if value not in plain[name] if name in plain else value and _REFUSED.fullmatch(name):
                raise self._refusal(f"it sets {name} to {value!r}")
        self.updates()


def open_base(source: str, folder: Path) -> Checkpoint:
    """The model that the adapter in a folder names. As in PEFT, a relative path starts from the working directory."""
    config = files.read_json(folder / "adapter_config.json")
    base, fix = config.get("base_model_name_or_path"), f"load the base model yourself, with {source} as `adapter`."
    if not base or not isinstance(base, str):
        raise CheckpointError(f"{source} is an adapter with no base_model_name_or_path. Add that, or {fix}")
    if (revision := config.get("revision")) not in (None, "main"):
        raise CheckpointError(f"{source} is an adapter for revision {revision!r} of {base}. Download that, and {fix}")
    try:
        checkpoint = open_checkpoint(base)
    except CheckpointError as error:
        raise CheckpointError(f"{source} is an adapter for {base}. {error} Or {fix}") from error
    if files.present(folder, files.TOKENIZER):
        storage.log.info("The tokenizer and chat template are those of %s, not the ones in %s.", base, source)
    return checkpoint


def open_adapter(source: str | Path, checkpoint: Checkpoint) -> Adapter:
    if checkpoint.in_place:
        raise CheckpointError(f"A {checkpoint.family} model takes no LoRA adapter. Leave it out.")
    folder = hub.locate(source)
    if not files.has(folder, "adapter_config.json"):
        raise CheckpointError(f"{source} has no adapter_config.json. Give a folder that PEFT's save_pretrained wrote.")
    config = files.read_json(folder / "adapter_config.json")
    weights = digests(files.weight_files(folder, files.ADAPTER_WEIGHTS))
    adapter = Adapter(str(source), storage.digest(config, *weights.values()), checkpoint, config, weights)
    # The check needs PyTorch. An empty entry records that this pair has passed it.
    storage.cached("adapters", storage.digest(adapter.fingerprint, checkpoint.fingerprint), lambda _: adapter._check())
    return adapter
