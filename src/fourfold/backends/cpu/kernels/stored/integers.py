"""FP4 weights by inputs that are rounded to FP8, in integers: twice as fast as floats, and a block's sum is exact.

A doubled weight is a whole number from -12 to 12. An input is a whole number of 19 bits, which is split into three
limbs of a byte each. The last holds only the three lowest bits, which few inputs have, so it is mostly skipped.

A group is as many blocks as a vector has lanes. Its weights are transposed as they are read, so that each lane sums one
block, and one multiplication applies all the group's scales.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from llvmlite import ir

from fourfold.backends.cpu.kernels.dots import Int8
from fourfold.backends.cpu.kernels.step import Matrix, Table, Thread, kernel
from fourfold.backends.cpu.kernels.stored.formats import (
    BLOCK,
    E4M3,
    ROUNDINGS,
    doubled_e2m1,
    from_e8m0,
    nibbles,
    padded,
)
from fourfold.backends.cpu.kernels.stored.strips import AHEAD, Strip
from fourfold.backends.cpu.language.control import either, loop, when
from fourfold.backends.cpu.language.pointers import Pointer, local
from fourfold.backends.cpu.language.values import (
    F32,
    I8,
    I16,
    I32,
    Index,
    Value,
    Variable,
    call,
    ceil_div,
    constant,
    current,
    fma,
    minimum,
    pinned,
    select,
    zeros,
)
from fourfold.backends.cpu.target import Target

TOKENS = 16  # the most in one task
OFFSET = 12  # added to doubled weights, since x86 wants one side unsigned
STEPS = BLOCK // 4
_LIMBS = 3
_SHARING_ROWS = 8  # take a group of inputs in turn, while it is in L1
_STEP_ORDER = [8 * word + 2 * byte + half for word in range(4) for half in range(2) for byte in range(4)]


class Nibbles(Int8):
    """Sums over one block of doubled FP4 numbers times bytes. On AVX2 each half of a lane sums 16 products."""

    def __init__(self, target: Target) -> None:
        super().__init__(replace(target, lanes=min(8, target.lanes)))

    def accumulate(self, total: Value, inputs: Value, weights: Value) -> Value:
        if not self.narrow:
            return super().accumulate(total, inputs, weights)
        return (total.view(I16) + self.pair_products(inputs, weights)).view(I32)

    def start(self, steps: list[Value]) -> Value:
        """What a sum with those bytes begins from, to undo OFFSET. It may wrap round on the way."""
        total = zeros(I32, self.lanes)
        for step in steps:
            total = self.accumulate(total, constant(I8, [OFFSET] * step.lanes), step)
        return (-total.view(I16)).view(I32) if self.narrow else -total

    def finish(self, total: Value, factor: int = 1) -> Value:
        if not self.narrow:
            return total * factor
        return call("llvm.x86.avx2.pmadd.wd", ir.VectorType(I32, 8), total.view(I16), constant(I16, [factor] * 16))

    @property
    def blocks(self) -> list[int]:
        """The block of a group that each lane sums. This order needs no shuffle across the halves of a register."""
        return [lane % 4 * (self.lanes // 4) + lane // 4 for lane in range(self.lanes)]


class _Group:
    """A group of prepared inputs, in vectors: the scales, whether the last limb is needed, then the limbs."""

    VECTORS = 2 + _LIMBS * (1 + STEPS)

    def __init__(self, row: Pointer, number: Value, lanes: int) -> None:
        self.scales, self.lanes = row + number * (self.VECTORS * lanes), lanes
        self.fine = (self.scales + lanes).view(I32)

    def start(self, limb: int) -> Pointer:
        return self.fine + (1 + limb * (1 + STEPS)) * self.lanes

    def step(self, limb: int, step: Index) -> Pointer:
        return self.start(limb) + (step + 1) * self.lanes


def prepared_width(width: int, target: Target) -> int:
    lanes = Nibbles(target).lanes
    return ceil_div(width, BLOCK * lanes) * _Group.VECTORS * lanes


@kernel
def prepare(thread: Thread, rows: Table, parts: Value, width: Value, x: Matrix, out: Matrix) -> None:
    dot = Nibbles(current.target)
    lanes, words = dot.lanes, local(I32, STEPS)
    groups = ceil_div(width, BLOCK * lanes)
    for index in thread.share_rows(rows.count * parts * groups, 8 * BLOCK * lanes):
        row, number = index // (parts * groups), index % (parts * groups)
        group, fine = _Group(out[row], number, lanes), Variable(0)
        for lane in loop(lanes):
            column = (number % groups * lanes + lane % 4 * (lanes // 4) + lane // 4) * BLOCK
            block = Variable(zeros(F32, BLOCK))
            with when(column < width):
                block.set((x[row] + number // groups * width + column).load(BLOCK))
            scale = ROUNDINGS["q8"].scale(block)
            group.scales[lane] = scale * 2.0**-7 + (block * 0.0).sum()  # integers cannot carry a NaN, so this does
            whole = select((block * 0.0).equals(0.0), E4M3.round(block / scale) * 512.0, 0.0).to(I32)
            coarse = whole.shift_signed(3)
            fine.set(fine | (whole & 7).differs(0).bits())
            for limb, octets in enumerate((coarse, (coarse + 128).shift_signed(8), whole & 7)):
                words.store(octets.to(I8).shuffle(_STEP_ORDER))
                for step in range(STEPS):
                    group.step(limb, step)[lane] = words[step]
        group.fine[0] = fine
        for limb in range(_LIMBS):
            group.start(limb).store(dot.start([group.step(limb, step).load(lanes).view(I8) for step in range(STEPS)]))


def _transposed(at: Pointer, lanes: int) -> list[Value]:
    """Each block's first four bytes, then its second four, and so on."""

    def interleave(a: Value, b: Value) -> list[Value]:
        orders = ([q + half + i // 2 + i % 2 * lanes for q in range(0, lanes, 4) for i in range(4)] for half in (0, 2))
        return [pinned(a.shuffle(order, b)) for order in orders]

    words = [(at.view(I32) + index * lanes).load(lanes) for index in range(4)]
    for _ in range(2):
        words = [*interleave(words[0], words[2]), *interleave(words[1], words[3])]
    return words


def _weights(dot: Nibbles, values: Pointer, scales: Pointer) -> tuple[Iterator[Value], Value]:
    """A group's steps, and its blocks' scales."""
    halves = (half for word in _transposed(values, dot.lanes) for half in nibbles(word.view(I8)))
    return (doubled_e2m1(half, OFFSET) for half in halves), from_e8m0(scales.load(dot.lanes).shuffle(dot.blocks))


def multiply(strip: Strip) -> None:
    dot = Nibbles(current.target)
    for alone in either(strip.tokens.equals(1) & (strip.blocks % dot.lanes).equals(0)):
        (_one_token if alone else _tokens)(strip, dot)


def _one_token(strip: Strip, dot: Nibbles) -> None:
    lanes, group_bytes, x = dot.lanes, dot.lanes * BLOCK // 2, strip.input(0)
    for first in loop(strip.first, strip.stop, 2):
        rows = first, minimum(first + 1, strip.stop - 1)
        streams = [(strip.row(row).held(), strip.row_scales(row).held(), Variable(zeros(F32, lanes))) for row in rows]
        for number in loop(strip.blocks // lanes):
            group = _Group(x, number, lanes)
            for line in range(0, 2 * group_bytes, 64):  # arithmetic sets the pace here, so one stream is enough
                (strip.row(first + 1) + number * (2 * group_bytes) + (4 * AHEAD + line)).prefetch(level=2)
            (strip.row_scales(first) + number * (2 * lanes) + AHEAD // 2).prefetch()
            for fine in either(group.fine[0].differs(0)):
                for values, scales, total in streams:
                    weights, scale = _weights(dot, values + number * group_bytes, scales + number * lanes)
                    total.set(pinned(_add(dot, weights, scale, group, fine, total)))
        for row, (_, _, total) in zip(rows, streams, strict=True):
            strip.result(0)[row] = total.sum()


def _tokens(strip: Strip, dot: Nibbles) -> None:
    lanes, group_bytes = dot.lanes, dot.lanes * BLOCK // 2
    run, sums = ceil_div(strip.stop - strip.first, _SHARING_ROWS), local(F32, _SHARING_ROWS * TOKENS * lanes)
    for first in loop(strip.first, strip.first + run):
        for index in loop(_SHARING_ROWS * strip.tokens):
            (sums + index * lanes).store(zeros(F32, lanes))
        for number in loop(ceil_div(strip.blocks, lanes)):
            left, place = strip.blocks - number * lanes, Variable(0)
            for row in loop(first, strip.stop, run):
                values, scales = strip.row(row) + number * group_bytes, strip.row_scales(row) + number * lanes
                for line in range(0, group_bytes, 64):
                    (values + (AHEAD + line)).prefetch()
                (scales + strip.blocks).prefetch()
                values, scales = padded(values, left * (BLOCK // 2), group_bytes), padded(scales, left, lanes)
                steps, scale = _weights(dot, values, scales)
                weights = list(steps)
                for token in loop(strip.tokens):
                    group, total = _Group(strip.input(token), number, lanes), sums + place
                    for fine in either(group.fine[0].differs(0)):
                        total.store(_add(dot, weights, scale, group, fine, total.load(lanes)))
                    place += lanes
        place = Variable(0)
        for row in loop(first, strip.stop, run):
            for token in loop(strip.tokens):
                strip.result(token)[row] = (sums + place).load(lanes).sum()
                place += lanes


def _add(dot: Nibbles, weights: Iterable[Value], scale: Value, group: _Group, fine: bool, total: Value) -> Value:
    sums = [group.start(limb).load(dot.lanes) for limb in range(_LIMBS if fine else 2)]
    for step, vector in enumerate(weights):
        limbs = (group.step(limb, step).load(dot.lanes).view(I8) for limb in range(len(sums)))
        sums = [pinned(dot.accumulate(so_far, vector, limb)) for so_far, limb in zip(sums, limbs, strict=True)]
    blocks = (dot.finish(sums[0]) + dot.finish(sums[1], 256)).to(F32)  # under 2**24, so exactly
    if fine:
        blocks = fma(dot.finish(sums[2]).to(F32), 0.125, blocks)
    return fma(blocks, scale * group.scales.load(dot.lanes), total)
