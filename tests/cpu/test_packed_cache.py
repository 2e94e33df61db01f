"""Caches of eight and four bits: the kernels against the PyTorch definition, and both against a float cache."""

from dataclasses import dataclass, fields, is_dataclass, replace
from itertools import product

import numpy as np
import pytest
import torch
from random_models import RandomCheckpoint, random_sequences, random_spec, run
from test_native_backend import TARGETS, assert_identical, error

import fourfold
from fourfold.backends import Settings, page_bytes
from fourfold.backends.cpu.backend import CpuBackend
from fourfold.backends.reference import ReferenceBackend
from fourfold.batch import PAGE_TOKENS
from fourfold.model import packed
from fourfold.spec import Keys, Rotary, Stack

GENERATING = ["decoder", "encoder-decoder", "causal-encoder-decoder"]
# The most that rounding may move normal vectors, as a share of their length.
ROUNDING = {"int8": 0.0068, "fp8": 0.027, "fp4": 0.112}
SHAPES = {"int8": (9, 80), "fp8": (16, 16), "fp4": (40, 9)}  # one for each format, since each compiles its own kernels


def spec_for(architecture, kv):
    def reshaped(part):
        if isinstance(part, tuple):
            return tuple(map(reshaped, part))
        if not is_dataclass(part):
            return part
        changes = {field.name: reshaped(getattr(part, field.name)) for field in fields(part)}
        if isinstance(part, Keys):
            changes["key_dim"], changes["value_dim"] = SHAPES[kv]
        if isinstance(part, Rotary):
            changes["frequencies"] = part.frequencies[:4]
        if isinstance(part, Stack):
            changes["relative_bias"] = None
        return replace(part, **changes)

    return reshaped(random_spec(architecture, 0))


def backend(spec, kv, kind=CpuBackend, threads=2, checkpoint=RandomCheckpoint):
    return kind(checkpoint(spec), Settings("float32", kv, "cpu", threads))


def round_trip(x, kv, predicted, chunk=None):
    rows = packed.encode(packed.rotate(x[:1]), kv)
    pages = torch.zeros(len(x) // PAGE_TOKENS, PAGE_TOKENS + predicted, *rows.shape[1:], dtype=torch.uint8)
    for start in range(0, len(x), chunk or len(x)):
        part = x[start : start + (chunk or len(x))]
        packed.write(pages[start // PAGE_TOKENS :], start % PAGE_TOKENS, part, kv)
    return packed.read(pages, 0, len(x), x.shape[-1], kv)


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("kv", ROUNDING)
def test_rounding_costs_what_its_bits_allow(kv):
    x = noise(256, 2, 64)
    assert ROUNDING[kv] / 2 < (round_trip(x, kv, predicted=False) - x).norm() / x.norm() < ROUNDING[kv]


@pytest.mark.parametrize("kv", ROUNDING)
def test_what_keys_have_in_common_costs_them_little(kv):
    x, common = noise(64, 2, 64), torch.zeros(64).index_fill(0, torch.tensor([3, 40, 41]), 30)
    back = round_trip(x + common, kv, predicted=True)
    assert (back - common - x).norm() / x.norm() < 1.3 * ROUNDING[kv]
    torch.testing.assert_close(round_trip(x + common, kv, predicted=True, chunk=7), back)


@pytest.mark.parametrize("predicted", [False, True])
@pytest.mark.parametrize("kv", ROUNDING)
def test_p22_zeros_and_outliers_come_back(kv, predicted):
    assert not round_trip(torch.zeros(16, 1, 20), kv, predicted).any()
    for size in (1e-20, 1, 1e20):
        x = noise(16, 1, 64).index_fill(2, torch.tensor([5]), 1000)
        assert (round_trip(x * size, kv, predicted) / size - x).norm() / x.norm() < ROUNDING[kv]


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize(("kv", "architecture"), [*product(["fp8", "fp4"], GENERATING), ("int8", "encoder-decoder")])
def test_p22_every_architecture_is_near_its_float_cache_and_has_one_result(kv, architecture, name, monkeypatch):
    monkeypatch.setenv("FOURFOLD_CPU", name)
    check(spec_for(architecture, kv), kv)


def check(spec, kv):
    sequences, native = random_sequences(spec, [290, 1, 35]), backend(spec, kv)
    whole = run(native, spec, sequences)
    defined, exact = (run(backend(spec, each, ReferenceBackend), spec, sequences) for each in (kv, "float32"))
    assert ROUNDING[kv] / 100 < error(whole, exact) < 2 * ROUNDING[kv]
    assert error(whole, defined) < error(whole, exact) / 2  # a hair's difference in one layer flips codes in the next
    assert_identical(run(native, spec, sequences[2:], chunk=1), whole[2:])
    assert_identical(run(native, spec, sequences, chunk=7), whole)
    assert_identical(run(backend(spec, kv, threads=1), spec, sequences, chunk=100), whole)


@dataclass
class _Silent(RandomCheckpoint):
    """Every query, key and value is zero."""

    @property
    def fingerprint(self):
        return super().fingerprint + type(self).__name__

    def change(self, projection):
        projection.zero_()

    def weights(self, shapes, join=None):
        found = super().weights(shapes)
        for name, tensor in found.items():
            if "attention.input." in name:
                self.change(tensor)
        return found


class _Loud(_Silent):
    """One channel in sixteen is a thousand times the others."""

    def change(self, projection):
        projection[::16] *= 1000


@pytest.mark.parametrize("checkpoint", [_Silent, _Loud])
@pytest.mark.parametrize("kv", ["fp8", "fp4"])
def test_p22_the_kernels_take_zeros_and_outliers(kv, checkpoint):
    spec = spec_for("decoder", kv)
    sequences = random_sequences(spec, [40])
    ours, theirs = (
        run(backend(spec, kv, kind, checkpoint=checkpoint), spec, sequences) for kind in (CpuBackend, ReferenceBackend)
    )
    assert np.isfinite(ours).all() and np.isfinite(theirs).all()
    assert np.median(np.abs(ours[0] - theirs[0])) < 0.05 * np.median(np.abs(theirs[0]))


@pytest.mark.parametrize("kind", [CpuBackend, ReferenceBackend])
@pytest.mark.parametrize("kv", ["fp8", "fp4"])
def test_pages_take_the_bytes_that_are_stated(kv, kind):
    spec = spec_for("causal-encoder-decoder", kv)
    opened = backend(spec, kv, kind)
    for role, store in (("own", opened.pages), ("window", opened.windows)):
        store.reserve(1)
        assert store.read([0]).nbytes == sum(page_bytes(keys, kv, role) for keys in spec.caches(role).values())


def test_fp4_takes_under_four_and_a_half_bits_a_value():
    assert 4 < 8 * page_bytes(Keys(3, 64, 64), "fp4") / (PAGE_TOKENS * 3 * 128) < 4.5


def test_load_packs_a_decoders_cache_and_refuses_an_encoder(tiny):
    ids = list(range(5, 45))
    exact, fp8 = (
        fourfold.load(tiny("gpt2"), backend="reference", device="cpu", kv=kv).logits(ids) for kv in ("float32", "fp8")
    )
    assert 0 < error([fp8], [exact]) < 2 * ROUNDING["fp8"]
    with pytest.raises(fourfold.Error, match="keeps no KV cache"):
        fourfold.load(tiny("bert"), kv="fp4")
