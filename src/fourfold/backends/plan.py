"""A model step as flat data: the ops in order, with neighbours fused. Plans are read and stored without PyTorch."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

from fourfold import spec
from fourfold.batch import Rows


@dataclass(frozen=True)
class Value:
    """A float32 tensor that one step makes: [rows, width]."""

    number: int
    rows: Rows
    width: int


@dataclass(frozen=True)
class Weight:
    """A parameter by its name in the model, or a tensor worked out from parameters alone."""

    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Step:
    """A call of one of the model's ops, less its `batch` and `cache` arguments.

    Fusion adds arguments. A "linear" may have `norm`, `norm_weight` and `norm_bias` for its input, then `addend`,
    `activation` and `gated` for its output, applied in that order. A "lookup" may have `addend`.
    """

    op: str
    arguments: dict[str, Any]
    output: Value | None

    def uses(self, kind: type) -> Iterator[Any]:
        """The arguments that are of a kind, Value or Weight."""
        for argument in self.arguments.values():
            yield from (item for item in (argument if type(argument) is list else [argument]) if type(item) is kind)


Plan = list[Step]  # its result is the last step's output


def map_arguments(arguments: dict[str, Any], kind: Any, change: Callable[[Any], Any]) -> dict[str, Any]:
    """The arguments, with `change` applied to each that is of a kind, in lists too."""

    def apply(item: Any) -> Any:
        if type(item) is list:
            return [apply(each) for each in item]
        return change(item) if isinstance(item, kind) else item

    return {name: apply(item) for name, item in arguments.items()}


def fuse(plan: Plan) -> Plan:
    """Fold norms, sums and activations into the edges of the step that makes or takes their tensor."""
    readers = Counter(value for step in plan for value in step.uses(Value))
    fused: dict[Value | int, Step] = {}

    def take(value: Value, ops: tuple[str, ...], without: tuple[str, ...] = ()) -> dict[str, Any] | None:
        """The arguments of the step that makes `value`, which is removed, if it can move down to its one reader."""
        maker = fused[value]
        if maker.op not in ops or readers[value] > 1 or any(name in maker.arguments for name in without):
            return None
        return fused.pop(value).arguments

    for index, step in enumerate(plan):
        op, arguments = step.op, step.arguments
        x = arguments.get("x")
        maker = fused[x] if isinstance(x, Value) else step
        if op == "linear" and maker.op == "normalize" and maker.arguments["weight"].shape == (arguments["x"].width,):
            if norm := take(arguments["x"], ("normalize",)):
                moved = {"x": norm["x"], "norm": norm["norm"], "norm_weight": norm["weight"], "norm_bias": norm["bias"]}
                arguments = arguments | moved
        elif op == "add" and (earlier := take(arguments["x"], ("linear", "lookup"), ("addend", "activation"))):
            op, arguments = maker.op, earlier | {"addend": arguments["y"]}
        elif op == "activate" and (earlier := take(arguments["x"], ("linear",), ("activation",))):
            op, arguments = maker.op, arguments | earlier
        fused[step.output or index] = Step(op, arguments, step.output)
    return list(fused.values())


def to_json(plan: Plan) -> list[Any]:
    def encode(item: Any) -> Any:
        if isinstance(item, Value | Weight):
            return {type(item).__name__: list(asdict(item).values())}
        return {"list": [encode(each) for each in item]} if type(item) is list else spec.to_json(item)

    return [[s.op, {name: encode(item) for name, item in s.arguments.items()}, encode(s.output)] for s in plan]


def from_json(data: list[Any]) -> Plan:
    def decode(item: Any) -> Any:
        match item:
            case {"Value": fields}:
                return Value(*fields)
            case {"Weight": [name, shape]}:
                return Weight(name, tuple(shape))
            case {"list": items}:
                return [decode(each) for each in items]
        return spec.from_json(item)

    return [Step(op, {name: decode(item) for name, item in items.items()}, decode(out)) for op, items, out in data]
