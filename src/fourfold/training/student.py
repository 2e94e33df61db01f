"""The model that a run trains: a checkpoint's body under the one head that the objective needs, and its saved form."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from fourfold.errors import TaskError
from fourfold.families import Checkpoint, files, sentence
from fourfold.families.description import read_config, with_defaults
from fourfold.families.export import MULTIMODAL, Exporter, class_name
from fourfold.families.family import decoder_heads
from fourfold.families.own import config_for
from fourfold.families.registry import family_of
from fourfold.families.weights import Stored
from fourfold.model import Transformer
from fourfold.spec import Head, HeadName
from fourfold.storage import log
from fourfold.training import deepseek_model, lora
from fourfold.training.disk import Files, as_json
from fourfold.training.memory import check_room
from fourfold.training.objectives.labels import Labels
from fourfold.training.scratch import initial, parameters

_NEW_HEAD_SPREAD = 0.02
# In the others, transformers holds the pad token's row fixed.
_NO_PADDING_ROW = ("gpt2", "t5", "mt5", "fourfold", "deepseek_v41")
_OLD_HEAD_SETTINGS = ("num_labels", "_num_labels", "id2label", "label2id", "problem_type", "torch_dtype", "auto_map")


class Student:
    def __init__(self, checkpoint: Checkpoint, head: HeadName, labels: Labels | None = None) -> None:
        self.checkpoint, self.head = checkpoint, head
        if checkpoint.in_place:
            if head != "tokens":
                raise TaskError(f"A {checkpoint.family} model can learn only the next token. Start from an encoder.")
            check_room(parameters(checkpoint.spec), checkpoint.source)
        self._folder = sentence.modules(checkpoint.folder)[0][1]
        self._raw = self._retargeted(read_config(self._folder), labels)
        self.family = family_of(self._raw["model_type"])
        self.config = with_defaults(self._raw) if self.family.names else SimpleNamespace(**self._raw)
        self.keeps_head = head in checkpoint.spec.heads and (labels is None or labels.names == checkpoint.labels)
        chosen = checkpoint.spec.heads[head] if self.keeps_head else self._new_head(labels)
        self.spec = replace(checkpoint.spec, heads={head: chosen})
        if chosen.stack == "encoder":
            self.spec = replace(self.spec, decoder=None, memories=())
        if not self.family.names and not checkpoint.in_place:
            self._raw |= config_for(self.spec)
        self.padding = None if self._raw["model_type"] in _NO_PADDING_ROW else self.config.pad_token_id
        known = set() if checkpoint.in_place else set(self._stored().names)
        self.exporter = Exporter(self._raw["model_type"], self.spec, known)
        # Read now, so that the run does not depend on their staying there.
        copied = files.present(self._folder, (*files.TOKENIZER, "generation_config.json"))
        self._copies: Files = {path.name: path.read_bytes() for path in copied}

    def _retargeted(self, raw: dict[str, Any], labels: Labels | None) -> dict[str, Any]:
        if raw["model_type"] == "deepseek_v41":
            return deepseek_model.unquantised(raw)
        if raw["model_type"] in MULTIMODAL:
            outer = with_defaults(raw)
            raw = outer.text_config.to_diff_dict() | {"tie_word_embeddings": outer.tie_word_embeddings}
        raw = {name: value for name, value in raw.items() if name not in _OLD_HEAD_SETTINGS} | {"dtype": "float32"}
        if raw["model_type"] != "fourfold":
            raw["architectures"] = [class_name(raw["model_type"], self.checkpoint.spec.architecture, self.head)]
        if labels:
            raw["id2label"] = {str(place): name for place, name in enumerate(labels.names)}
            raw["label2id"] = {name: place for place, name in enumerate(labels.names)}
            raw |= {"problem_type": labels.problem} if self.head == "classes" else {}
        return raw

    def _new_head(self, labels: Labels | None) -> Head:
        spec = self.checkpoint.spec
        if self.family.names:
            heads = self.family.translate(self.config).heads
        else:
            count = len(labels.names) if labels else 1
            heads = decoder_heads(
                SimpleNamespace(vocab_size=spec.vocabulary, tie_word_embeddings=True, num_labels=count)
            )
        if self.head not in heads or heads[self.head].stack not in spec.stacks:
            raise TaskError(
                f"{self.checkpoint.source} is a {self.checkpoint.family} model, which cannot be given a head for "
                f"{self.head}. Start from an encoder, such as distilbert/distilbert-base-uncased."
            )
        return heads[self.head]

    def read_up_to(self, tokens: int, as_adapter: bool) -> None:
        """Have the saved model take sources as long as those that it learns from."""
        if as_adapter:
            limit = f"{self.checkpoint.input_limit:,}"
            log.warning("An adapter keeps its base's limit, so this one will be given %s tokens at a time.", limit)
        settings = files.read_first(self._folder, "tokenizer_config.json")
        self._copies["tokenizer_config.json"] = as_json(settings | {"model_max_length": tokens})
        if "t5" in self.checkpoint.family:  # for `inspect`, which reads only the config
            self._raw["n_positions"] = tokens

    def _stored(self) -> Stored:
        return Stored(family_of(self.checkpoint.family), self._folder)

    def weights(self) -> dict[str, Tensor]:
        """As stored, and new where the head is. Its lower layers may be there already, as BERT's pooler is."""
        known = self.checkpoint.weights(Transformer.unallocated(self.checkpoint.spec).shapes())
        shapes = Transformer.unallocated(self.spec).shapes()
        if self.keeps_head:
            return {name: known[name] for name in shapes}
        log.info("The head that predicts %s is new.", self.head)
        stored, last = self._stored(), f"heads.{self.head}.{len(self.spec.heads[self.head].layers) - 1}."
        for name, shape in shapes.items():
            if name.startswith("heads."):
                found = [stored.tensors[each] for each in stored.find(name) if not name.startswith(last)]
                known[name] = found[0] if found and found[0].shape == shape else initial(name, shape, _NEW_HEAD_SPREAD)
        return {name: known[name] for name in shapes}

    @property
    def takes_adapter(self) -> bool:
        """Whether `load` can put this model's LoRA on the original checkpoint. If not, the two are saved merged."""
        return (
            self.head == "tokens"
            and self.keeps_head
            and not any(s.relative_positions for s in self.spec.stacks.values())
        )

    def model_files(self, weights: Mapping[str, Tensor]) -> Files:
        """The weights come last: a folder that has them is whole."""
        found = self._copies | {"config.json": as_json(self._raw)}
        if self.checkpoint.tokenizer and self.checkpoint.tokenizer.chat_template:  # as it ran, with any for tools
            found["chat_template.jinja"] = self.checkpoint.tokenizer.chat_template.encode()
        return found | {"model.safetensors": self.exporter.checkpoint(weights)}

    def lora_files(self, weights: Mapping[str, Tensor]) -> Files:
        """PEFT's layout. Where that is not enough for `load`, it goes in a subfolder of the merged model."""
        linears = [name.removesuffix(".down") for name in weights if name.endswith(".down")]
        factors = {name: (weights[f"{name}.down"], weights[f"{name}.up"]) for name in linears}
        whole = {name: w for name, w in weights.items() if name.startswith("heads.") and self.trains_head}
        rank, source = factors[linears[0]][1].shape[1], self.checkpoint.source
        base = source if self.checkpoint.folder.parent.name == "snapshots" else str(self._folder)
        exporter = Exporter(self.checkpoint.family, self.spec, self.exporter.known)
        config, tensors = exporter.adapter(factors, whole, rank * lora.SCALE, base)
        adapter: Files = {"adapter_config.json": as_json(config), "adapter_model.safetensors": tensors}
        if self.takes_adapter:
            return adapter
        merged = {name: weight for name, weight in weights.items() if not name.endswith((".down", ".up"))}
        for name, pair in factors.items():
            merged[f"{name}.weight"] = lora.merged(merged[f"{name}.weight"], *pair, self.exporter.widths(name))
        return {f"adapter/{name}": content for name, content in adapter.items()} | self.model_files(merged)

    @property
    def trains_head(self) -> bool:
        """Under LoRA."""
        return self.head != "tokens" or not self.keeps_head
