"""Dropout at the places and rates that a checkpoint's config gives. It is hooked on, so inference never meets it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fourfold.families.family import Config
from fourfold.model import Transformer
from fourfold.model.attention import Attention
from fourfold.model.basic import Embedding, FeedForward
from fourfold.model.disentangled import RelativePositions
from fourfold.spec import HeadName
from fourfold.storage import log

_LEVELS = 2**16


@dataclass(frozen=True)
class Dropout:
    embedding: float = 0.0
    attention_weights: float = 0.0
    attention_output: float = 0.0
    feed_forward_inner: float = 0.0
    feed_forward_output: float = 0.0
    stack_output: float = 0.0
    head: tuple[float, ...] = ()  # on the inputs of the head's last layers

    @classmethod
    def residual(cls, rate: float, attention_weights: float = 0.0) -> Dropout:
        """On all that is added to the residual stream."""
        return cls(rate, attention_weights, attention_output=rate, feed_forward_output=rate)

    def attach(self, model: Transformer, head: HeadName) -> None:
        """All but the dropout on attention weights, and that before the head's last layer, which have no module."""
        for module in model.modules():
            if isinstance(module, Embedding | RelativePositions):
                _after(module, self.embedding)
            elif isinstance(module, Attention):
                _after(module.output, self.attention_output)
            elif isinstance(module, FeedForward):
                _before(module.output, self.feed_forward_inner)
                _after(module.output, self.feed_forward_output)
        for name in model.spec.stacks:
            _after(getattr(model, name).norm, self.stack_output)
        for dense, rate in zip(list(model.heads[head].children())[-2::-1], self.head[-2::-1], strict=False):
            _before(dense, rate)


def uniform(rate: float, head: HeadName) -> Dropout:
    """What a rate that the user gives means."""
    return replace(Dropout.residual(rate), head=() if head == "tokens" else (rate,))


def stated(config: Config, head: HeadName) -> Dropout:
    """What transformers applies when it trains this model with this head."""

    def rate(*names: str, default: float = 0.0) -> float:
        return next((float(value) for name in names if (value := getattr(config, name, None)) is not None), default)

    classifier = rate("classifier_dropout", "cls_dropout", "hidden_dropout_prob")
    classes: tuple[float, ...] = (classifier, classifier)
    tags, attention = classifier, rate("attention_probs_dropout_prob", "attention_dropout", "attn_pdrop")
    match config.model_type:
        case "roberta" | "xlm-roberta" | "mpnet":
            body = Dropout.residual(rate("hidden_dropout_prob"), attention)
        case "bert" | "deberta-v2":
            body, classes = (
                Dropout.residual(rate("hidden_dropout_prob"), attention),
                (rate("pooler_dropout"), classifier),
            )
        case "distilbert":
            tags, classes = rate("dropout"), (rate("seq_classif_dropout"),)
            body = Dropout(tags, attention, feed_forward_output=tags)
        case "modernbert":
            body, classes = Dropout(rate("embedding_dropout"), attention, attention, rate("mlp_dropout")), (classifier,)
        case "t5" | "mt5":
            body = Dropout(*[rate("dropout_rate")] * 6)  # type: ignore[arg-type]
        case "bart" | "marian":
            body = replace(Dropout.residual(rate("dropout"), attention), feed_forward_inner=rate("activation_dropout"))
        case _:
            body = replace(Dropout.residual(rate("resid_pdrop"), attention), embedding=rate("embd_pdrop"))
            classes, tags = (), rate("classifier_dropout", "hidden_dropout", default=0.1)
    if rate("encoder_layerdrop") or rate("decoder_layerdrop"):
        log.warning(
            "This checkpoint's config asks for LayerDrop, which is not applied: every layer runs at every step."
        )
    return replace(body, head=classes if head == "classes" else (tags,) if head == "tags" else ())


def drop(x: Tensor, rate: float) -> Tensor:
    if not rate or x.is_cuda:
        return functional.dropout(x, rate) if rate else x
    # PyTorch's CPU dropout draws its numbers one at a time, on one thread. These take a tenth as long.
    generator = np.random.SFC64(int(torch.randint(2**62, ())))
    draws = generator.random_raw(-(-x.numel() // 4)).view(np.uint16)[: x.numel()]
    dropped = min(round(rate * _LEVELS), _LEVELS - 1)
    return _Masked.apply(x, torch.from_numpy((draws >= dropped).view(np.uint8)).view(x.shape), 1 - dropped / _LEVELS)


class _Masked(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, kept: Tensor, share: float) -> Tensor:
        context.kept, context.share = kept, share
        return kept.to(x.dtype).mul_(x).div_(share)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return context.kept.to(gradient.dtype).mul_(gradient).div_(context.share), None, None


def _before(module: nn.Module, rate: float) -> None:
    if rate:
        module.register_forward_pre_hook(lambda self, inputs: (drop(inputs[0], rate * self.training), *inputs[1:]))


def _after(module: nn.Module, rate: float) -> None:
    if rate:
        module.register_forward_hook(lambda self, _, output: drop(output, rate * self.training))
