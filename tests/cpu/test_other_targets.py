"""Other processors' kernels on this one, with each instruction made of AVX2's."""

from dataclasses import replace

import pytest
import test_packed_cache as packed
from llvmlite import ir
from random_models import RandomCheckpoint, random_sequences, random_spec, run
from test_native_backend import TOLERANCES, assert_identical, backend, error

from fourfold.backends import Settings
from fourfold.backends.cpu import target
from fourfold.backends.cpu.backend import CpuBackend
from fourfold.backends.cpu.kernels import codes, dots
from fourfold.backends.cpu.kernels.functions import bfloat16_bits
from fourfold.backends.cpu.kernels.stored import formats
from fourfold.backends.cpu.language.values import F32, I8, I16, I32, Value, call, constant, current
from fourfold.backends.reference import ReferenceBackend


def by_halves(name, element, *operands):
    """An AVX2 instruction on each half of 512-bit vectors."""
    size = operands[0].lanes // 2
    parts = ([each.shuffle(range(start, start + size)) for each in operands] for start in (0, size))
    low, high = (call(f"llvm.x86.avx2.{name}", ir.VectorType(element, 256 // element.width), *part) for part in parts)
    return low.shuffle(range(2 * low.lanes), high)


def words(total, a, b):
    return total + by_halves("pmadd.wd", I32, a.view(I16), b.view(I16))


def octets(total, unsigned, signed):
    for bits in (127, -128):  # apart, neither can saturate
        pairs = by_halves("pmadd.ub.sw", I16, unsigned.view(I8) & bits, signed.view(I8))
        total = words(total, pairs, constant(I16, [1] * 32))
    return total


def bfloat16_pairs(total, *pairs):
    a, b = (Value(current.builder.bitcast(each.raw, ir.VectorType(I32, 16))) for each in pairs)
    return total + (a & -65536).view(F32) * (b & -65536).view(F32) + (a << 16).view(F32) * (b << 16).view(F32)


INSTRUCTIONS = {
    "vpdpbusd": octets,
    "vpdpwssd": words,
    "dpbf16ps": bfloat16_pairs,
    "cvtneps2bf16": lambda x: bfloat16_bits(x).to(I16),
    "pshuf": lambda table, codes: by_halves("pshuf.b", I8, table, codes),
    "pmaddubs": lambda unsigned, signed: by_halves("pmadd.ub.sw", I16, unsigned, signed),
}

pytestmark = pytest.mark.skipif(target.host().machine != "x86_64", reason="stands AVX2 in for other instructions")


def emulate(name, monkeypatch):
    def stand_in(intrinsic, kind, *operands):
        wide = ".avx512" in intrinsic
        return INSTRUCTIONS[intrinsic.split(".")[3]](*operands) if wide else call(intrinsic, kind, *operands)

    emulated = replace(target.TARGETS[name], machine="x86_64", features=target.TARGETS["avx2"].features)
    monkeypatch.setattr(target, "host", lambda: emulated)
    for module in (codes, dots, formats):
        monkeypatch.setattr(module, "call", stand_in)
    for module in (codes, dots):
        monkeypatch.setattr(module, "pinned", lambda vector: vector)  # it names a register, which these may outgrow


@pytest.mark.parametrize(
    ("name", "precision", "kv"),
    [
        ("avx512", "int8", "int16"),
        ("avx512", "bfloat16", "bfloat16"),
        ("avx512-bf16", "int4", "bfloat16"),
        ("avx512-bf16", "bfloat16", "bfloat16"),
    ],
)
def test_avx512_kernels_are_right(name, precision, kv, monkeypatch):
    emulate(name, monkeypatch)
    spec = random_spec("causal-encoder-decoder", 0)
    sequences = random_sequences(spec, [290, 1, 8])
    native = CpuBackend(RandomCheckpoint(spec), Settings(precision, kv, "cpu", 2))
    whole = run(native, spec, sequences)
    assert error(whole, run(backend(spec, kind=ReferenceBackend), spec, sequences)) < TOLERANCES[precision]
    for chunk in (1, 5):
        assert_identical(run(native, spec, sequences, chunk), whole)


@pytest.mark.parametrize(("name", "kv"), [("avx512", "fp8"), ("neon", "fp8")])
def test_packed_caches_are_right_at_other_widths(name, kv, monkeypatch):
    """FP8 takes every instruction that the other formats do."""
    emulate(name, monkeypatch)
    spec = packed.spec_for("decoder", kv)
    packed.check(replace(spec, decoder=replace(spec.decoder, layers=spec.decoder.layers[1:])), kv)
