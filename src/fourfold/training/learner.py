"""The model as a function from examples to their loss."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fourfold.batch import Batch, Span
from fourfold.engine.options import start_token
from fourfold.errors import InputError
from fourfold.families import Checkpoint
from fourfold.families.packed import Packed
from fourfold.model import Transformer
from fourfold.model.basic import Linear
from fourfold.model.projection import widened
from fourfold.spec import Head, HeadName, ModelSpec
from fourfold.spec.deepseek import StreamStack
from fourfold.training import losses
from fourfold.training.deepseek_losses import DeepSeekKernels
from fourfold.training.deepseek_model import FIXED
from fourfold.training.dropout import Dropout, drop, stated, uniform
from fourfold.training.examples import Example, Ids
from fourfold.training.job import Job
from fourfold.training.kernels import Kernels
from fourfold.training.lora import AdaptedLinear
from fourfold.training.losses import Projection
from fourfold.training.memory import check_room
from fourfold.training.objectives.labels import NUMBER, ONE
from fourfold.training.scratch import parameters
from fourfold.training.student import Student
from fourfold.training.world import World

_HIDDEN: HeadName = "embedding"  # a head with no layers: it gives the state that the real one reads


class Predictor(nn.Module):
    """Runs a model up to its last projection. `spec` has one head."""

    def __init__(
        self, checkpoint: Checkpoint, spec: ModelSpec, weights: Mapping[str, Tensor], dtype: torch.dtype
    ) -> None:
        super().__init__()
        ((self.head_name, self.head),) = spec.heads.items()
        hidden = Head(self.head.stack, (), self.head.pooling)
        self.model = Transformer.unallocated(replace(spec, heads=spec.heads | {_HIDDEN: hidden}))
        self.model.load_state_dict(weights, assign=True)
        self.dtype, self.dropout = dtype, Dropout()
        self.start = start_token(checkpoint) if spec.architecture == "encoder-decoder" else None
        self.padding: int | None = None
        self.rows: Ids | None = None  # each token's row, if the table holds only some

    def kernels(self) -> Kernels:
        if isinstance(self.model.spec.decoder, StreamStack):
            return DeepSeekKernels(self.dtype, self.model)
        return Kernels(self.dtype, self.dropout.attention_weights * self.training, self.padding)

    def project(self, examples: Sequence[Example], kernels: Kernels | None = None) -> Projection:
        """A row for each target."""
        spans, kernels = [self._span(example) for example in examples], kernels or self.kernels()
        with kernels.running():
            if self.start is not None:
                sources = [self._rows(example.source) for example in examples]
                self.model("source", Batch([Span(source, range(len(source))) for source in sources]), kernels.cache())
            x = self.model(_HIDDEN, Batch(spans), kernels.cache())
            if len(x) > sum(len(example.targets) for example in examples):
                x = x.index_select(0, torch.from_numpy(_scored_rows(examples, spans)).to(x.device))
            stack = getattr(self.model, self.head.stack)
            own = stack.embedding.tokens if stack.embedding else None
            table = self.model.tokens if own is None else own
            layers: list[Any] = list(self.model.heads[self.head_name].children())
            *lower, last = layers
            for dense in lower:
                x = dense(x, table)
        x = drop(x, sum(self.dropout.head[-1:]) * self.training)
        x = x if last.spec.scale == 1 else x * last.spec.scale
        weight = table if last.weight is None else last.weight
        return Projection(x.to(self.dtype), weight.to(self.dtype), last.bias, getattr(last.spec, "cap", None))

    def _rows(self, tokens: Any) -> list[int]:
        return (tokens if self.rows is None else self.rows[tokens]).tolist()

    def _span(self, example: Example) -> Span:
        tokens = example.tokens
        read = range(len(tokens))
        if example.scored is not None:
            read = range(int(example.scored[0]), int(example.scored[-1]) + 1)
        elif self.head.pooling == ("first",):
            read = read[:1]
        elif self.head.pooling == ("last",):
            read = read[-1:]
        if example.source is None:
            return Span(self._rows(tokens), read, segments=example.segments)
        # A teacher may start its output with another token than its student does.
        return Span(self._rows(np.array([self.start, *tokens[1:]])), read, source_length=len(example.source))


def _scored_rows(examples: Sequence[Example], spans: Sequence[Span]) -> np.ndarray:
    """Among the rows that are read, those that have a target."""
    firsts = np.cumsum([0, *(len(span.read) for span in spans)])
    places = zip(examples, spans, firsts, strict=False)
    return np.concatenate([np.asarray(example.scored) + (first - span.read.start) for example, span, first in places])


def teacher_from(checkpoint: Checkpoint, head: HeadName, dtype: torch.dtype) -> Predictor:
    if checkpoint.in_place:  # whose weights are about to be widened. They need no gradient or moments
        check_room(parameters(checkpoint.spec) // 4, f"with {checkpoint.source}")
    spec = replace(checkpoint.spec, heads={head: checkpoint.spec.heads[head]})
    weights, shapes = Transformer.pretrained(checkpoint).state_dict(), Transformer.unallocated(spec).shapes()
    return Predictor(checkpoint, spec, {name: _copied(weights[name], dtype) for name in shapes}, dtype).eval()


def _copied(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Out of the checkpoint's mapped file. Norms and biases stay float32."""
    weight = widened(weight) if isinstance(weight, Packed) else weight
    return weight.to(dtype if weight.ndim > 1 else torch.float32, copy=True)


def _learns(name: str, student: Student, lora: bool) -> bool:
    if lora:
        return name.startswith("heads.") and student.trains_head
    # What a family computes, as Marian does its positions, it would not read back.
    return name not in student.family.computed and not name.endswith(FIXED)


class Learner(Predictor):
    """The weights that learn are float32 whatever `dtype` is.

    If the head does not read the token table, only the rows of the data's tokens are held. The others would get no
    gradient, and tables do not decay, so the result is the same.
    """

    def __init__(self, job: Job, dtype: torch.dtype, world: World) -> None:
        student, spec, rank = job.student, job.student.spec, job.options.lora
        if student.checkpoint.in_place and (rank or job.options.dropout):
            raise InputError(
                f"A {student.checkpoint.family} model trains whole, with no dropout or lora. Leave that out."
            )
        own_tables = any(stack.embedding and stack.embedding.vocabulary for stack in spec.stacks.values())
        if some_rows := not rank and student.head != "tokens" and not own_tables:
            spec = replace(spec, vocabulary=len(job.vocabulary))
        if not rank and world.device.type == "cpu" and world.size == 1:
            check_room(parameters(spec), student.checkpoint.source, "Train with lora, or choose a smaller model.")
        # Frozen weights are rounded once, unless they will be saved, or gathered by FSDP with others that are not.
        frozen = dtype if rank and student.takes_adapter and world.size == 1 else torch.float32
        learning = {name for name in Transformer.unallocated(spec).shapes() if _learns(name, student, bool(rank))}
        weights = {
            name: _copied(weight, torch.float32 if name in learning else frozen)
            for name, weight in student.weights().items()
        }
        whole = (weights["tokens"], torch.from_numpy(job.vocabulary).long()) if some_rows else None
        if whole:
            weights["tokens"] = whole[0][whole[1]]
        super().__init__(student.checkpoint, spec, weights, dtype)
        self.problem, self.padding, self._whole = job.labels.problem if job.labels else ONE, student.padding, whole
        if whole:
            self.rows = np.full(len(whole[0]), -1, np.int32)
            self.rows[job.vocabulary] = np.arange(len(job.vocabulary))
            self.padding = int(self.rows[self.padding]) if self.padding in job.vocabulary else None
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(name in learning)
        for name, module in list(self.model.named_modules()):
            if rank and isinstance(module, Linear):
                self.model.set_submodule(name, AdaptedLinear(module, student.exporter.widths(name), rank, dtype))
        rate = job.options.dropout
        self.dropout = stated(student.config, student.head) if rate is None else uniform(rate, student.head)
        self.dropout.attach(self.model, student.head)

    def forward(
        self, examples: Sequence[Example], taught: Projection | None = None, temperature: float = 1.0
    ) -> tuple[Tensor, Tensor | None]:
        """The loss summed over the targets; and in validation, where there are labels, how many are predicted."""
        kernels = self.kernels()
        projection, right = self.project(examples, kernels), None
        if taught is None:
            wanted = np.concatenate([example.targets for example in examples])
            targets = torch.from_numpy(wanted).to(projection.x.device)
        elif self.problem != ONE:
            targets = taught.logits() if self.problem == NUMBER else taught.logits().sigmoid()
        if self.problem != ONE:
            criterion = (losses.squared_error if self.problem == NUMBER else losses.binary_cross_entropy)(targets)
        elif taught is not None:
            criterion = losses.divergence(taught, temperature)
        else:
            criterion = losses.cross_entropy(targets.long())
            if not self.training and self.head_name != "tokens":
                right = (projection.logits().argmax(1) == targets).sum()
        loss = losses.total_loss(projection, criterion)
        if isinstance(kernels, DeepSeekKernels) and torch.is_grad_enabled():
            side = kernels.side_loss()
            loss = loss + (side - side.detach())  # its gradient alone: the loss that is reported is the objective's
        return loss, right

    def with_whole_table(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        if self._whole is None:
            return weights
        table, held = self._whole
        return weights | {"tokens": table.index_copy_(0, held, weights["tokens"])}
