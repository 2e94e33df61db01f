"""A plan bound to weights on the GPU, and the loop that launches its steps."""

import inspect
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fourfold.backends.cuda.kernels import KERNELS
from fourfold.backends.cuda.lowering import lower, narrow
from fourfold.backends.cuda.step import Pass
from fourfold.backends.plan import Plan, Step, Value, Weight, map_arguments
from fourfold.batch import Batch
from fourfold.model import ops

# Gives a weight in the form that one argument of one op takes.
Placer = Callable[[Weight, str, str], Any]


@dataclass(slots=True)
class _Call:
    step: Step
    dtype: torch.dtype
    constants: dict[str, Any]
    inputs: dict[str, int | list[int]]  # values, by number
    finished: list[int]  # those that no later step reads


class Program:
    def __init__(self, plan: Plan, paged: Container[str], dtype: torch.dtype, place: Placer) -> None:
        plan = lower(plan, paged)
        plan, narrowed = (plan, set()) if dtype == torch.float32 else narrow(plan)
        self.output = plan[-1].output
        # A plain op that reads the batch does so on the host, where a graph would not repeat it.
        self.replayable = all(step.op in KERNELS or "batch" not in _parameters(step.op) for step in plan)
        last_reader = {value: index for index, step in enumerate(plan) for value in step.uses(Value)}
        self._calls = []
        for index, step in enumerate(plan):
            numbered = map_arguments(step.arguments, Value, lambda value: value.number)
            inputs = {name: item for name, item in numbered.items() if item != step.arguments[name]}
            constants = {
                name: place(item, step.op, name) if isinstance(item, Weight) else item
                for name, item in step.arguments.items()
                if name not in inputs
            }
            finished = [value.number for value in set(step.uses(Value)) if last_reader[value] == index]
            output = dtype if step.output in narrowed else torch.float32
            self._calls.append(_Call(step, output, constants, inputs, finished))

    def launch(self, step: Pass, batch: Batch) -> Tensor | None:
        """Queue every kernel of one step. The result has the padding rows of the step's shape."""
        values: dict[int, Any] = {}
        result = None
        for call in self._calls:
            inputs = {
                name: [values[each] for each in item] if isinstance(item, list) else values[item]
                for name, item in call.inputs.items()
            }
            if kernel := KERNELS.get(call.step.op):
                result = kernel(step, call.dtype, **call.constants, **inputs)
            else:
                result = _plain(call, inputs, step, batch)
            if isinstance(result, tuple):
                result, values[call.constants["narrow_copy"]] = result
            if call.step.output:
                values[call.step.output.number] = result
            for number in call.finished:
                del values[number]
        return result


def _parameters(op: str) -> Container[str]:
    return inspect.signature(ops.OPS[op]).parameters


def _plain(call: _Call, inputs: dict[str, Any], step: Pass, batch: Batch) -> Tensor | None:
    """Run an op that has no kernel as the model defines it: in float32, and on a batch's own rows if it takes one."""
    op, output = call.step.op, call.step.output
    parameters = _parameters(op)
    arguments = call.constants | map_arguments(inputs, Tensor, Tensor.float)
    if "batch" in parameters:
        for name in inputs:
            rows = sum(batch.lengths(call.step.arguments[name].rows))
            arguments[name] = arguments[name][:rows]
    context = {name: item for name, item in (("batch", batch), ("cache", step.cache)) if name in parameters}
    result = ops.OPS[op](**arguments, **context)
    if output is None:
        return None
    padding = step.shape.rows(output.rows) - len(result)
    return (functional.pad(result, (0, 0, 0, padding)) if padding else result).to(call.dtype).contiguous()
