"""The fusions and the number formats that suit a GPU, worked out on a plan before it first runs."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fourfold.backends.plan import Plan, Step, Value


def lower(plan: Plan, is_paged: Callable[[str], bool]) -> Plan:
    """Rotate and select inside attention, and add the residual inside a norm that follows it.

    The keys and values of an owner that is not paged go straight to the steps that read them.
    """
    readers = Counter(value for step in plan for value in step.uses(Value))
    steps: dict[Value | int, Step] = {}
    unpaged: dict[str, dict[str, Value]] = {}

    def made_by(value: Value, op: str) -> bool:
        return steps[value].op == op and readers[value] == 1

    def rotating(arguments: dict[str, Any], name: str) -> dict[str, Any]:
        if not made_by(arguments[name], "rotate"):
            return arguments
        rotate = steps.pop(arguments[name]).arguments
        return arguments | {name: rotate["x"], "rotation": rotate["rotation"]}

    for index, step in enumerate(plan):
        arguments = step.arguments
        if step.op == "store":
            if not is_paged(arguments["owner"]):
                unpaged[arguments["owner"]] = {"k": arguments["k"], "v": arguments["v"]}
                continue
            arguments = rotating(arguments, "k")
        elif step.op == "attend":
            q = steps.pop(arguments["q"]).arguments["x"] if made_by(arguments["q"], "select") else arguments["q"]
            arguments = rotating(arguments | {"q": q, "q_rows": q.rows}, "q") | unpaged.get(arguments["owner"], {})
        elif step.op == "normalize" and made_by(x := arguments["x"], "linear"):
            before = dict(steps[x].arguments)
            if "addend" in before and "activation" not in before:
                arguments = arguments | {"addend": before.pop("addend")}
                steps[x] = replace(steps[x], arguments=before)
        steps[step.output or index] = replace(step, arguments=arguments)
    return list(steps.values())


def narrow(plan: Plan) -> tuple[Plan, set[Value]]:
    """The values that can be bfloat16, because they only lead into matrix products. The residual stream never is.

    A norm that both continues the stream and feeds a product writes its result twice, once in each format.
    """
    narrowed: set[Value] = set()
    tolerant: defaultdict[Value, list[bool]] = defaultdict(list)  # for each of its readers
    copies: dict[Value, Value] = {}
    multiplied = {step.arguments["x"] for step in plan if _multiplies(step)}
    for step in reversed(plan):
        if step.output and tolerant[step.output] and all(tolerant[step.output]):
            narrowed.add(step.output)
        elif step.output in multiplied and step.op == "normalize" and step.output:
            copies[step.output] = replace(step.output, number=-1 - step.output.number)
        operands = [step.arguments.get(name) for name in _operands(step, step.output in narrowed)]
        for value in step.uses(Value):
            tolerant[value].append(value in operands)

    def with_copies(step: Step) -> Step:
        if step.output and step.output in copies:
            return replace(step, arguments=step.arguments | {"narrow_copy": copies[step.output].number})
        if _multiplies(step) and step.arguments["x"] in copies:
            return replace(step, arguments=step.arguments | {"x": copies[step.arguments["x"]]})
        return step

    return [with_copies(step) for step in plan], narrowed


def _multiplies(step: Step) -> bool:
    return step.op == "linear" and "norm" not in step.arguments


def _operands(step: Step, narrow_output: bool) -> tuple[str, ...]:
    """The arguments that a step is content to read in bfloat16."""
    if step.op in ("attend", "attend_disentangled", "store", "rotation"):
        return "q", "k", "v", "like"
    passes_on = narrow_output and step.op in ("columns", "rotate", "normalize", "select")
    return ("x",) if _multiplies(step) or passes_on or (step.op == "normalize" and "addend" in step.arguments) else ()
