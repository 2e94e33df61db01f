"""A plan bound to weights on the GPU, and the loop that launches its steps."""

import inspect
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fourfold.backends.cuda.lowering import lower, narrow
from fourfold.backends.cuda.placement import Placer
from fourfold.backends.cuda.step import Pass
from fourfold.backends.plan import Plan, Step, Value, Weight, map_arguments
from fourfold.batch import Batch
from fourfold.model import ops

# The ops whose PyTorch form only launches kernels. Any other may read the batch, or a tensor's values, on the host,
# which a graph would not repeat.
_RECORDABLE = frozenset(
    {"activate", "add", "concatenate", "multiply", "route_by_softmax"}
    | {"average_streams", "engram_gate", "read_streams", "route", "write_streams"}
)


@dataclass(slots=True)
class _Call:
    step: Step
    kernel: Callable[..., Any] | None
    dtype: torch.dtype
    constants: dict[str, Any]
    inputs: dict[str, int | list[int]]  # values, by number
    finished: list[int]  # those that no later step reads


class Program:
    def __init__(
        self,
        plan: Plan,
        is_paged: Callable[[str], bool],
        dtype: torch.dtype,
        kernels: Mapping[str, Callable[..., Any]],
        place: Placer,
    ) -> None:
        plan = lower(plan, is_paged)
        plan, narrowed = (plan, set()) if dtype == torch.float32 else narrow(plan)
        self.output = plan[-1].output
        self.plain = {step.op for step in plan if step.op not in kernels}
        self.replayable = self.plain <= _RECORDABLE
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
            self._calls.append(_Call(step, kernels.get(step.op), output, constants, inputs, finished))

    def launch(self, step: Pass, batch: Batch) -> Tensor | None:
        """Queue every kernel of one step. The result has the padding rows of the step's shape."""
        values: dict[int, Any] = {}
        result = None
        for call in self._calls:
            inputs = {
                name: [values[each] for each in item] if isinstance(item, list) else values[item]
                for name, item in call.inputs.items()
            }
            if call.kernel:
                result = call.kernel(step, call.dtype, **call.constants, **inputs)
            else:
                result = _plain(call, inputs, step, batch)
            if isinstance(result, tuple):
                result, values[call.constants["narrow_copy"]] = result
            if call.step.output:
                values[call.step.output.number] = result
            for number in call.finished:
                del values[number]
        return result


@cache
def _parameters(op: str) -> Container[str]:
    return inspect.signature(ops.OPS[op]).parameters


def _plain(call: _Call, inputs: dict[str, Any], step: Pass, batch: Batch) -> Tensor | None:
    """Run an op that has no kernel as the model defines it, in float32. Unless it is recordable, on real rows only."""
    op, output = call.step.op, call.step.output
    if op not in _RECORDABLE:
        for name, item in inputs.items():
            given = call.step.arguments[name]
            rows = sum(batch.lengths((given[0] if isinstance(given, list) else given).rows))
            inputs[name] = [each[:rows] for each in item] if isinstance(item, list) else item[:rows]
    context = {name: item for name, item in (("batch", batch), ("cache", step.cache)) if name in _parameters(op)}
    result = ops.OPS[op](**call.constants, **map_arguments(inputs, Tensor, Tensor.float), **context)
    if output is None:
        return None
    padding = step.shape.rows(output.rows) - len(result)
    return (functional.pad(result, (0, 0, 0, padding)) if padding else result).to(call.dtype).contiguous()
