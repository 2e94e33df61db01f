"""DeepSeek-V4.1's CPU kernels one op at a time, at the sizes and on the values that a small model never reaches."""

import ctypes
import mmap
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fourfold.backends.cpu import target
from fourfold.backends.cpu.bundle import Stored
from fourfold.backends.cpu.lowering import Lowering
from fourfold.backends.cpu.pool import Pool
from fourfold.backends.cpu.program import Program
from fourfold.backends.cpu.team import team
from fourfold.backends.plan import Step, Value, Weight
from fourfold.batch import Batch, Span, pages_for
from fourfold.model import formats
from fourfold.spec.deepseek import Candidates, RoundedEntries

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def at_a_cliff(array):
    """A copy that ends where readable memory does, as a tensor may at the end of a mapped file."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    copy = memory[size - array.nbytes : size]
    copy[:] = np.ascontiguousarray(array).view(np.uint8).ravel()
    return copy


class Matrix:
    """Random weights in a stored format, and what they decode to."""

    def __init__(self, stored, rows, width, seed=0, codes=None):
        random, self.stored = np.random.default_rng(seed), stored
        exponents = random.integers(120, 126, (-(-rows // 32) if stored == "fp8" else rows, width // 32), np.uint8)
        scales = 2.0 ** (exponents.repeat(32, 1) - 127.0)
        if stored == "fp4":
            raw = random.integers(0, 256, (rows, width // 2), np.uint8) if codes is None else codes
            self.decoded = E2M1[np.stack([raw & 15, raw >> 4], 2).reshape(rows, -1)] * scales
        elif stored == "fp8":  # every code but NaN, subnormal ones included
            raw = random.choice([code for code in range(256) if code & 127 != 127], (rows, width)).astype(np.uint8)
            self.decoded = torch.tensor(raw).view(torch.float8_e4m3fn).double().numpy() * scales.repeat(32, 0)[:rows]
        else:
            floats = torch.tensor(random.normal(size=(rows, width))).to(getattr(torch, stored))
            raw, self.decoded = floats.view(torch.uint8).numpy(), floats.double().numpy()
        self.parts = at_a_cliff(raw), at_a_cliff(exponents)
        self.addresses = tuple(part.ctypes.data for part in self.parts)


def run(op, precision="bfloat16", width=0, pages=None, start=0, threads=2, **arguments):
    """One op on one span. An array is an input, and a Matrix, or a list of them with None for no memory, a weight."""
    plan, weights, tables = [], {}, []
    for name, given in arguments.items():
        if isinstance(given, np.ndarray):
            tables.append(np.pad(given.astype(np.float32), ((0, 1), (0, 0))))
            weights[name], rows = Stored("float32", given.shape[1], [(tables[-1].ctypes.data, 0)]), len(given)
            lookup = {"table": Weight(name, given.shape), "by": "tokens", "scale": 1.0, "offset": 0}
            arguments[name] = Value(len(plan), "tokens", given.shape[1])
            plan.append(Step("lookup", lookup, arguments[name]))
        elif isinstance(given, Matrix | list):
            matrices = given if isinstance(given, list) else [given]
            shape, stored = next((each.decoded.shape, each.stored) for each in matrices if each)
            weights[name] = Stored(stored, shape[1], [each.addresses if each else (0, 0) for each in matrices])
            arguments[name] = Weight(name, (len(matrices), *shape))
    plan.append(Step(op, arguments, Value(len(plan), "tokens", width) if width else None))
    bundle = SimpleNamespace(precision=precision, stored=lambda step, name: weights[step.arguments[name].name])
    pages, cpu = pages or Pool("float32"), target.host()
    pages.reserve(count := pages_for(start + rows))
    program = Program(Lowering(plan, bundle, pages, Pool("float32"), cpu), team(cpu, threads))
    return program.run(Batch([Span(range(rows), range(rows), start, range(count))])).copy()


def q8(x):
    return formats.Q8.round(torch.tensor(x, dtype=torch.float32)).double().numpy()


def inputs(rows, width, seed=1):
    """With tails so heavy that rounding leaves some numbers subnormal."""
    return (np.random.default_rng(seed).normal(size=(rows, width)) ** 5).astype(np.float32)


@pytest.mark.parametrize(
    ("stored", "precision", "width", "outputs", "groups"),
    [
        *(("fp4", "bfloat16", width, 70, 1) for width in (32, 512, 864)),
        ("fp4", "float32", 288, 37, 1),
        ("fp8", "bfloat16", 544, 300, 1),
        ("fp8", "bfloat16", 64, 270, 3),
        ("fp8", "float32", 96, 21, 4),
        ("bfloat16", "bfloat16", 320, 1, 1),
        ("float16", "bfloat16", 50, 33, 2),
        ("float32", "float32", 7, 24, 1),
    ],
)
def test_a_product_is_right_and_the_same_in_any_batch(stored, precision, width, outputs, groups):
    weight, x = Matrix(stored, groups * outputs, width), inputs(53, groups * width)
    seen = (q8(x) if stored.startswith("fp") and precision != "float32" else x).reshape(53, groups, width)
    expected, sizes = (
        np.einsum("tgi,goi->tgo", each(seen), each(weight.decoded.reshape(groups, outputs, -1))).reshape(53, -1)
        for each in (np.positive, np.abs)
    )
    whole = run("project", precision, groups * outputs, x=x, weight=weight, groups=groups)
    assert (abs(whole - expected) <= 1e-6 * sizes).all()
    for rows in (1, 2, 7):
        alone = run("project", precision, groups * outputs, threads=1, x=x[-rows:], weight=weight, groups=groups)
        np.testing.assert_array_equal(alone, whole[-rows:])


@pytest.mark.parametrize("rows", [1, 6])
def test_integer_sums_are_exact_at_the_extremes(rows):
    """2 and -2 make the low limb -128, and 2**-9 needs the last."""
    weight = Matrix("fp4", 4, 256, codes=np.uint8([[0x77], [0xFF], [0x7F], [0x11]]).repeat(128, 1))
    for value in (448, -448, 2, -2, 1.875, -(2**-9)):
        x = np.zeros((rows, 256))
        x[:, :32] = [448, -448, *[value] * 30]
        exact = (x @ weight.decoded.T).astype(np.float32)
        np.testing.assert_array_equal(run("project", width=4, x=x, weight=weight, groups=1), exact)


@pytest.mark.parametrize("stored", ["fp4", "fp8"])
def test_an_input_that_is_not_finite_spoils_its_own_row_only(stored):
    x = inputs(3, 64)
    x[0, 5], x[2, 40] = np.nan, np.inf
    finite = np.isfinite(run("project", width=8, x=x, weight=Matrix(stored, 8, 64), groups=1))
    assert finite.sum(1).tolist() == [0, 8, 0]


def test_experts_that_no_token_chose_are_never_read():
    """They have no memory here. Expert 3 has more tokens than one job takes, and -1 names no expert."""
    random, x = np.random.default_rng(0), inputs(40, 64).clip(-3, 3)
    chosen, shares = np.stack([random.choice([-1, 0, 2], 40), np.full(40, 3)], 1), random.random((40, 2))
    gate, up, down = (
        [None if expert in (1, 4) else Matrix("fp4", *shape, seed + expert) for expert in range(5)]
        for seed, shape in ((0, (96, 64)), (10, (96, 64)), (20, (64, 96)))
    )
    expected = np.zeros((40, 64))
    for token, place in np.argwhere(chosen >= 0):
        opening, passed = (each[chosen[token, place]].decoded @ x[token] for each in (gate, up))
        inner = opening.clip(max=2) / (1 + np.exp(-opening.clip(max=2))) * passed.clip(-2, 2) * shares[token, place]
        expected[token] += down[chosen[token, place]].decoded @ inner
    weights = {"gate": gate, "up": up, "down": down, "activation": "silu", "limit": 2.0}
    found = run("experts", "float32", 64, x=x, routes=np.hstack([chosen, shares]), **weights)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def stored_rows(x, keys, kv):
    pool = Pool(kv, {"cache": keys})
    run("store_entries", pages=pool, x=x, owner="cache", entries=keys)
    return pool


@pytest.mark.parametrize("name", formats.FORMATS)
def test_caches_hold_exactly_the_published_roundings(name):
    random = np.random.default_rng(0)
    ties = random.integers(-96, 97, (32, 64)) / 16 * 2.0 ** random.integers(-12, 9, (32, 1))
    sizes = inputs(62, 64) * np.logspace(-38, 30, 62)[:, None]
    x = np.vstack([ties, sizes, np.zeros((1, 64)), np.full((1, 64), 448)]).astype(np.float32) + 0.0
    found = stored_rows(x, RoundedEntries.of(64, name), "fp4").read(range(6)).reshape(96, -1)
    np.testing.assert_array_equal(found, formats.FORMATS[name].encode(torch.tensor(x)))


def best(scores, count):
    chosen = sorted(sorted(scores, key=lambda number: (-scores[number], number))[:count])
    return chosen + [-1] * (count - len(chosen))


@pytest.mark.parametrize(("kv", "threads", "rows"), [("fp4", 2, 3), ("fp4", 1, 9), ("float32", 2, 1)])
def test_a_long_context_full_of_ties_selects_as_a_sort_does(kv, threads, rows):
    """Small whole numbers make every score exact, and most of them equal to others."""
    random, keys, heads, length = np.random.default_rng(0), RoundedEntries.of(64, "q4idx", ratio=3), 25, 4003
    x = random.integers(-1, 2, (40, 64))[random.integers(40, size=length)] * 4.0
    q, weights = random.integers(-3, 4, (rows, heads, 64)), random.integers(-2, 3, (rows, heads))
    scores = np.einsum("th,thk->tk", weights, (q @ x[2::3].T).clip(0))
    pool, candidates, start = stored_rows(x, keys, kv), Candidates(30, 7), length - rows
    given = {"q": q.reshape(rows, -1), "head_weights": weights * 40.0, "owner": "cache", "entries": keys, "count": 50}

    def selected(width, within):
        return run("select_entries", "", width, pool, start, threads, pool=within, candidates=candidates, **given)

    built = selected(80, None)
    restricted = selected(50, built[:, 50:])
    for row in range(rows):
        seen = dict(enumerate(scores[row, : (start + row + 1) // 3]))
        ratings = {block: scores[row, : len(seen)][7 * block :][:7].max() for block in range(-(-len(seen) // 7))}
        blocks = best(ratings | {len(ratings) - 1: np.inf}, 30)
        assert built[row].tolist() == best(seen, 50) + blocks
        assert restricted[row].tolist() == best({n: score for n, score in seen.items() if n // 7 in blocks}, 50)
