"""A checkpoint as transformers runs it, in float32. Nowhere else in the package does transformers run a model."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from safetensors.torch import load_file
from torch import Tensor

from fourfold.engine import Input
from fourfold.errors import CheckpointError
from fourfold.families import Checkpoint
from fourfold.families.gemma3 import text_config
from fourfold.spec import HeadName

_CLASSES = {
    "embedding": "AutoModel",
    "classes": "AutoModelForSequenceClassification",
    "tags": "AutoModelForTokenClassification",
    "spans": "AutoModelForQuestionAnswering",
    "encoder": "AutoModelForMaskedLM",
    "decoder": "AutoModelForCausalLM",
    "causal-encoder-decoder": "AutoModelForCausalLM",
    "encoder-decoder": "AutoModelForSeq2SeqLM",
}


def _weighted_mean(states: Tensor) -> Tensor:
    weights = torch.arange(1, len(states) + 1, dtype=states.dtype)
    return weights @ states / weights.sum()


# transformers has no pooling. This is sentence-transformers', written apart from ours so that it checks ours.
_POOLINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "first": lambda states: states[0],
    "last": lambda states: states[-1],
    "mean": lambda states: states.mean(0),
    "max": lambda states: states.amax(0),
    "mean_sqrt": lambda states: states.sum(0) / len(states) ** 0.5,
    "weighted_mean": _weighted_mean,
}


@contextmanager
def settings(threads: int) -> Iterator[None]:
    """Quiet, and on as many threads as we use. Both are the whole process's settings, so they are put back."""
    logs = transformers.utils.logging
    before = torch.get_num_threads(), logs.get_verbosity(), logs.is_progress_bar_enabled()
    torch.set_num_threads(threads)
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield
    finally:
        torch.set_num_threads(before[0])
        logs.set_verbosity(before[1])
        if before[2]:
            logs.enable_progress_bar()


def _open(name: str, checkpoint: Checkpoint, **arguments: Any) -> Any:
    try:
        return getattr(transformers, name).from_pretrained(
            checkpoint.folder, trust_remote_code=False, local_files_only=True, **arguments
        )
    except Exception as error:  # it raises many kinds
        cause = str(error).strip().partition("\n")[0]
        raise CheckpointError(
            f"transformers cannot load {checkpoint.source} with {name}, so there is nothing to compare with: {cause}"
        ) from error


def tokenize(checkpoint: Checkpoint, texts: list[str]) -> list[list[int]]:
    return _open("AutoTokenizer", checkpoint)(texts)["input_ids"]


class Oracle:
    """The transformers model that has one of our heads."""

    def __init__(self, checkpoint: Checkpoint, head: HeadName, device: str) -> None:
        self._checkpoint, self._head, self._device = checkpoint, head, device
        name = _CLASSES[checkpoint.spec.architecture if head == "tokens" else head]
        # Gemma 3n's vision tower needs timm, so its text model is loaded alone.
        text = {"config": text_config(_open("AutoConfig", checkpoint))} if checkpoint.family == "gemma3n" else {}
        self._model = _open(name, checkpoint, dtype=torch.float32, weights_only=True, **text).to(device).eval()
        self._dense = cache(self._dense_modules)

    def _tensor(self, ids: Any) -> Tensor:
        return torch.tensor([list(ids)], device=self._device)

    @torch.inference_mode()
    def forward(self, item: Input) -> NDArray[np.float32]:
        """As `Engine.forward` gives it: a row for each token, or one for a head that pools."""
        arguments = {"input_ids": self._tensor(item.source or item.tokens)}
        if item.source and self._head == "tokens":
            arguments["decoder_input_ids"] = self._tensor(item.tokens)
        if item.segments:
            arguments["token_type_ids"] = self._tensor(item.segments)
        if self._head == "embedding":
            return self._embed(arguments)[None].numpy()
        output = self._model(**arguments)
        if self._head == "spans":
            return torch.stack([output.start_logits[0], output.end_logits[0]], dim=1).cpu().numpy()
        return (output.logits if self._head == "classes" else output.logits[0]).cpu().numpy()

    def _embed(self, arguments: dict[str, Tensor]) -> Tensor:
        head = self._checkpoint.spec.heads["embedding"]
        encoder_only = head.stack == "encoder" and hasattr(self._model, "decoder")
        states = (self._model.get_encoder() if encoder_only else self._model)(**arguments).last_hidden_state[0].cpu()
        vector = torch.cat([_POOLINGS[name](states) for name in head.pooling])
        for weights, activation in self._dense():
            bias = weights.get("linear.bias")
            vector = activation(weights["linear.weight"].float() @ vector + (0 if bias is None else bias.float()))
        return vector

    def _dense_modules(self) -> list[tuple[dict[str, Tensor], torch.nn.Module]]:
        listing = self._checkpoint.folder / "modules.json"
        found = []
        for module in json.loads(listing.read_bytes()) if listing.exists() else ():
            if module["type"].endswith(".Dense"):
                folder = self._checkpoint.folder / module["path"]
                safe = folder / "model.safetensors"
                weights = (
                    load_file(safe)
                    if safe.exists()
                    else torch.load(folder / "pytorch_model.bin", "cpu", weights_only=True)
                )
                activation = json.loads((folder / "config.json").read_bytes()).get("activation_function", "Tanh")
                found.append((weights, getattr(torch.nn, activation.rpartition(".")[2])()))
        return found

    @torch.inference_mode()
    def greedy(self, prompt: list[int], count: int) -> tuple[list[int], NDArray[np.float32]]:
        """Exactly `count` new tokens, and the scores [count, vocabulary] that each was the best of."""
        ids = self._tensor(prompt)
        output = self._model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            num_beams=1,
            num_return_sequences=1,
            min_new_tokens=count,
            max_new_tokens=count,
            output_scores=True,
            return_dict_in_generate=True,
        )
        return output.sequences[0, -len(output.scores) :].tolist(), torch.cat(output.scores).cpu().numpy()
