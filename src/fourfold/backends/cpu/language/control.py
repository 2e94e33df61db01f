"""Loops and branches in generated code."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from fourfold.backends.cpu.language.values import I32, I64, Index, Value, Variable, constant, current, value


def while_(condition: Callable[[], Value]) -> Iterator[None]:
    builder = current.builder
    head, body, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(head)
    builder.position_at_end(head)
    builder.cbranch(condition().raw, body, after)
    builder.position_at_end(body)
    yield
    builder.branch(head)
    builder.position_at_end(after)


def loop(start: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Value]:
    """`range`, in the generated code."""
    index, end = Variable(0 if stop is None else start), Value(value(start if stop is None else stop).raw)
    for _ in while_(lambda: index < end):
        yield index.get()
        index.set(index + step)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with current.builder.if_then(condition.raw):
        yield


def cases(chosen: Value, options: Iterable[int]) -> Iterator[int]:
    """Generate the body once for each option, as a Python number; only the chosen one runs."""
    builder = current.builder
    after = builder.append_basic_block()
    switch = builder.switch(chosen.to(I64, signed=False).raw, after)
    for option in options:
        switch.add_case(I64(option), block := builder.append_basic_block())
        builder.position_at_end(block)
        yield option
        builder.branch(after)
    builder.position_at_end(after)


def either(condition: Value) -> Iterator[bool]:
    """Generate the body for both outcomes."""
    return map(bool, cases(condition, (1, 0)))


def vectors(width: Index, lanes: int) -> Iterator[tuple[Value, Value | None]]:
    """Cover `width` elements: each whole vector's offset, then the last one's with its mask if it is partial."""
    whole = width // lanes * lanes
    for offset in loop(0, whole, lanes):
        yield offset, None
    if not isinstance(width, int) or whole < width:
        with when(value(whole) < width):
            yield value(whole), constant(I32, range(lanes)) < value(width - whole).to(I32)
