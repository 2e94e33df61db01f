"""Trace the PyTorch model into a plan, with its ops as the leaves."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fourfold.backends.plan import Plan, Step, Value, Weight, fuse, map_arguments
from fourfold.batch import Batch, Rows, Span
from fourfold.model import KVCache, Transformer, ops

# Only shapes matter while ops are traced. This batch's row counts differ, so a wrong kind of rows fails there.
_EXAMPLE = Batch([Span([0] * 3, read=range(2), source_length=3)])


def capture(model: Transformer, program: str) -> tuple[Plan, dict[str, Tensor]]:
    """The fused plan of one of the model's programs, and the weights that it names."""
    recorder, cache = _Recorder(model), KVCache()
    for owner, keys in model.spec.caches("source").items():  # written by an earlier step, not by this one
        k, v = (torch.zeros(3, keys.heads, dim) for dim in (keys.key_dim, keys.value_dim))
        cache.write(owner, k, v, _EXAMPLE, "tokens")
    with ops.intercepted(recorder.record), torch.no_grad():
        model(program, _EXAMPLE, cache)
    used = {weight for step in recorder.steps for weight in step.uses(Weight)}
    return fuse(recorder.steps), {
        item.name: tensor for tensor, item in recorder.known.items() if isinstance(item, Weight) and item in used
    }


def _rows(step: Step, count: int) -> Rows:
    """An op's result has the rows that it names, else those of its first input, unless it pools."""
    inherited: Rows = next((value.rows for value in step.uses(Value)), "tokens")
    rows: Rows = "sequences" if count == 1 else step.arguments.get("rows", inherited)
    assert [count] == _EXAMPLE.lengths(rows), f"{step.op} gives {count} rows, which are not {rows!r}"
    return rows


def _example_result(op: Callable[..., Tensor | None], arguments: dict[str, Any]) -> Tensor | None:
    """A tensor of the shape that the op gives. No weight is read.

    The common ops run on zeros: PyTorch's meta device is far slower, and takes seconds to import what it needs.
    """
    if op.__name__ == "linear":
        return torch.empty(len(arguments["x"]), len(arguments["weight"]))
    if op.__name__ == "lookup":
        return torch.empty(len(_EXAMPLE.tokens), arguments["table"].shape[1])
    device = "cpu" if op.__module__ == ops.__name__ else "meta"
    return op(**map_arguments(arguments, Tensor, lambda tensor: torch.zeros(tensor.shape, device=device)))


class _Recorder:
    def __init__(self, model: Transformer) -> None:
        self.steps: Plan = []
        self.known: dict[Tensor, Value | Weight] = {
            tensor: Weight(name, tuple(tensor.shape)) for name, tensor in model.named_parameters()
        }

    def record(self, op: Callable[..., Tensor | None], *args: Any, **kwargs: Any) -> Tensor | None:
        call = inspect.signature(op).bind(*args, **kwargs)
        call.apply_defaults()
        given = {name: item for name, item in call.arguments.items() if name not in ("batch", "cache")}
        step = Step(op.__name__, map_arguments(given, Tensor, self.known.__getitem__), None)
        if "batch" not in call.arguments and not any(step.uses(Value)):
            # An op of weights alone runs once, now, and its result is one more weight.
            folded = op(*args, **kwargs)
            assert folded is not None
            name = f"{step.op}({', '.join(str(getattr(item, 'name', item)) for item in step.arguments.values())})"
            self.known[folded] = Weight(name, tuple(folded.shape))
            return folded
        result = _example_result(op, call.arguments)
        output = None
        if result is not None:
            output = self.known[result] = Value(len(self.steps), _rows(step, len(result)), result.shape[1])
        self.steps.append(Step(step.op, step.arguments, output))
        return result
