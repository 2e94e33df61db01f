"""The kernels for numbers of eight and four bits, against the definitions in `model/`."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pairs import Pair

from fourfold.backends.cuda.weights import Stored
from fourfold.batch import Batch, Span
from fourfold.model import KVCache, formats, ops
from fourfold.spec import Source, Visibility
from fourfold.spec.deepseek import RoundedEntries


def error(got, expected):
    return float((got.cpu().double() - expected).norm() / expected.norm())


@pytest.mark.parametrize("kv", ["int8", "fp8", "fp4"])
def test_packed_caches_hold_the_same_codes_and_attend_alike(triton_runs, kv):
    """Both pools, two sources in one softmax, and pages that are finished in a later step. A code may tip."""
    pair = Pair("causal-encoder-decoder", kv=kv, tolerance=0.01)
    pair.replay()
    for pool in ("pages", "windows"):
        got, expected = (getattr(backend, pool).read(range(256)) for backend in (pair.gpu, pair.reference))
        assert (got != expected).sum() < 0.01 * np.count_nonzero(expected)


def test_a_packed_source_is_read_in_splits(triton_runs):
    pair = Pair("encoder-decoder", "bfloat16", "int8")
    pair.extend(pair.begin([16], source_length=130), [2])


@pytest.fixture
def pass_of(triton_runs):
    from fourfold.backends.cuda.step import Pass
    from fourfold.backends.cuda.tables import tabulate

    def make(batch, cache=None, dtype=torch.float32):
        shape, tables = tabulate(batch, ())
        return Pass(shape, torch.tensor(tables, dtype=torch.int32, device=triton_runs), cache, dtype)

    return make


def with_ties(rows, width):
    """Random values of many sizes, then multiples of an eighth, which lie on the formats' midpoints, then zeros."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(rows, width, generator=generator) * torch.logspace(-6, 3, rows)[:, None]
    x[::2] = torch.randint(-48, 49, x[::2].shape, generator=generator) / 8
    x[-1] = 0
    return x


@pytest.mark.parametrize("far_format", ["q4kv", "q4idx"])
def test_entries_are_stored_bit_for_bit_and_read_in_one_softmax(triton_runs, pass_of, far_format):
    from fourfold.backends.cuda.kernels.sparse import attend_sparse, store_entries

    near, far = RoundedEntries.of(96, "q8"), RoundedEntries.of(96, far_format, ratio=3)
    roles = {"window": {"near": near}, "own": {"far": far}, "source": {}}
    ours, theirs = (
        KVCache(SimpleNamespace(caches=roles.get), device=d, packs_entries=True) for d in (triton_runs, "cpu")
    )
    batch, x = Batch([Span([0] * 64, range(60, 64), 0, [3, 1, 0, 2], windows=[1, 2, 3, 0])]), with_ties(64, 96)
    step = pass_of(batch, ours)
    for owner, entries, pool in (("near", near, "windows"), ("far", far, "pages")):
        for cache in (ours, theirs):
            getattr(cache, pool).reserve(4)
        store_entries(step, torch.float32, x.to(triton_runs), "tokens", owner, entries)
        ops.OPS["store_entries"](x, batch, theirs, "tokens", owner, entries)
        np.testing.assert_array_equal(getattr(ours, pool).read(range(4)), getattr(theirs, pool).read(range(4)))

    generator = torch.Generator().manual_seed(1)
    q, sinks = torch.randn(4, 18 * 96, generator=generator) / 100, torch.randn(18, generator=generator)
    selected = torch.tensor([[*range(row, 20), *[-1] * row] for row in range(4)], dtype=torch.float32)
    sources = Source(near, Visibility(20, 0), "near"), Source(far, Visibility(None, 0), "far")
    got = attend_sparse(step, torch.float32, *(t.to(triton_runs) for t in (q, sinks, selected)), "read", sources, 0.1)
    assert error(got, ops.OPS["attend_sparse"](q, sinks, selected, batch, theirs, "read", sources, 0.1)) < 1e-5


def random_matrices(generator, count, outputs, inputs, format, rounds, device):
    """As stored, and as the floats that they stand for. Every code but NaN appears."""
    codes = torch.randint(256, (count, outputs, inputs // 2 if format == "fp4" else inputs), generator=generator)
    codes = (codes if format == "fp4" else codes.masked_fill(codes & 127 == 127, 0)).to(torch.uint8)
    sharing, least = (1, 122) if format == "fp4" else (32, 115)
    scales = torch.randint(least, least + 3, (count, -(-outputs // sharing), inputs // 32), generator=generator).byte()
    blocks = formats.Q4_INDEX if format == "fp4" else formats.Q8
    floats = blocks.join(codes, scales.repeat_interleave(sharing, 1)[:, :outputs])
    return Stored(codes.to(device), inputs, format, scales.to(device), rounds), floats.double()


@pytest.mark.parametrize("rounds", [False, True])
@pytest.mark.parametrize(("format", "rows", "groups"), [("fp8", 1, 1), ("fp8", 70, 2), ("fp4", 5, 1)])
def test_products_with_stored_weights(triton_runs, pass_of, format, rows, groups, rounds):
    from fourfold.backends.cuda.kernels.stored import project

    weight, floats = random_matrices(torch.Generator().manual_seed(0), 1, 80, 160, format, rounds, triton_runs)
    x, step = with_ties(rows + 1, 160 * groups)[:rows], pass_of(Batch([Span([0], range(1))]))
    parts = zip((formats.Q8.round(x) if rounds else x).double().chunk(groups, 1), floats[0].chunk(groups), strict=True)
    expected = torch.cat([part @ matrix.T for part, matrix in parts], dim=1)
    assert error(project(step, torch.float32, x.to(triton_runs), weight, groups), expected) < 1e-5


@pytest.mark.parametrize("rows", [3, 40])
def test_fp4_experts(triton_runs, pass_of, rows):
    """Many choices are sorted. One expert then has several tiles, one has none, and a negative number is no expert."""
    from fourfold.backends.cuda.kernels.stored import experts

    generator = torch.Generator().manual_seed(0)
    shapes = (32, 96), (32, 96), (96, 32)
    weights, floats = zip(*(random_matrices(generator, 5, *s, "fp4", False, triton_runs) for s in shapes), strict=True)
    chosen = torch.tensor([[1, (-1, 0, 3, 4)[row % 4]] for row in range(rows)])
    x, routes = (
        torch.randn(rows, 96, generator=generator),
        torch.cat([chosen, torch.rand(rows, 2, generator=generator)], 1),
    )
    step = pass_of(Batch([Span([0], range(1))]))
    got = experts(step, torch.float32, x.to(triton_runs), routes.to(triton_runs), *weights, "silu", 1.5)
    assert error(got, ops.OPS["experts"](x, routes, *(each.float() for each in floats), "silu", 1.5)) < 1e-5
