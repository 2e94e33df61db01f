"""AVX-512's kernels on a processor that may lack it, with each instruction spelled out as Intel's manual defines it."""

from dataclasses import replace
from functools import reduce
from operator import add

import pytest
from llvmlite import ir
from random_models import RandomCheckpoint, random_sequences, random_spec, run
from test_native_backend import TOLERANCES, assert_identical, backend, error

from fourfold.backends import Settings
from fourfold.backends.cpu import target
from fourfold.backends.cpu.backend import CpuBackend
from fourfold.backends.cpu.kernels import dots
from fourfold.backends.cpu.kernels.functions import bfloat16_bits, widen_bfloat16
from fourfold.backends.cpu.language import I8, I16, I32, Value, call, current
from fourfold.backends.reference import ReferenceBackend


def grouped(total, products):
    size = products.lanes // total.lanes
    return reduce(add, (products.shuffle(range(first, products.lanes, size)) for first in range(size)), total)


def halves(pairs):
    return widen_bfloat16(Value(current.builder.bitcast(pairs.raw, ir.VectorType(I16, 32))))


def shuffled(table, codes):
    def half(start):
        parts = (each.shuffle(range(start, start + 32)) for each in (table, codes))
        return call("llvm.x86.avx2.pshuf.b", ir.VectorType(I8, 32), *parts)

    return half(0).shuffle(range(64), half(32))


INSTRUCTIONS = {
    "vpdpbusd": lambda total, a, b: grouped(total, a.view(I8).to(I32, signed=False) * b.view(I8).to(I32)),
    "vpdpwssd": lambda total, a, b: grouped(total, a.view(I16).to(I32) * b.view(I16).to(I32)),
    "dpbf16ps": lambda total, a, b: grouped(total, halves(a) * halves(b)),
    "cvtneps2bf16": lambda x: bfloat16_bits(x).to(I16),
    "pshuf": shuffled,
}


@pytest.mark.skipif(target.host().machine != "x86_64", reason="stands AVX2 in for AVX-512")
@pytest.mark.parametrize(
    ("name", "precision", "kv"),
    [("avx512", "int8", "int16"), ("avx512-bf16", "int4", "bfloat16"), ("avx512-bf16", "bfloat16", "bfloat16")],
)
def test_avx512_kernels_are_right(name, precision, kv, monkeypatch):
    emulated = replace(target.TARGETS[name], features=target.TARGETS["avx2"].features)
    monkeypatch.setattr(target, "host", lambda: emulated)
    monkeypatch.setattr(dots, "call", lambda intrinsic, _, *operands: INSTRUCTIONS[intrinsic.split(".")[3]](*operands))
    monkeypatch.setattr(dots, "pinned", lambda vector: vector)  # it names a register, which these vectors outgrow
    spec = random_spec("causal-encoder-decoder", 0)
    sequences = random_sequences(spec, [290, 1, 8])
    native = CpuBackend(RandomCheckpoint(spec), Settings(precision, kv, "cpu", 2))
    whole = run(native, spec, sequences)
    assert error(whole, run(backend(spec, kind=ReferenceBackend), spec, sequences)) < TOLERANCES[precision]
    for chunk in (1, 5):
        assert_identical(run(native, spec, sequences, chunk), whole)
