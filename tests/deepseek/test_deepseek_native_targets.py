"""DeepSeek-V4.1's kernels for processors other than this one."""

from dataclasses import replace

import pytest
import test_deepseek_native_ops as ops_tests
from stepping import load

from fourfold.backends.cpu import compiler, target
from fourfold.backends.cpu.kernels import dots
from fourfold.backends.cpu.kernels.stored import floats, integers
from fourfold.backends.cpu.language.values import I8, I16, I32


def bytes_dot(name, kind, total, unsigned, signed):
    """`vpdpbusd`, in plain arithmetic."""
    assert "vpdpbusd" in name
    products = (unsigned.view(I8).to(I16, signed=False) * signed.view(I8).to(I16)).to(I32)
    return sum((products.shuffle(range(first, products.lanes, 4)) for first in range(4)), total)


@pytest.mark.skipif(target.host().machine != "x86_64", reason="stands AVX2 in for AVX-512")
def test_the_avx512_kernels_are_right(monkeypatch):
    emulated = replace(target.TARGETS["avx512"], features=target.TARGETS["avx2"].features)
    monkeypatch.setattr(target, "host", lambda: emulated)
    monkeypatch.setattr(dots, "call", bytes_dot)
    for module in (dots, floats, integers):
        monkeypatch.setattr(module, "pinned", lambda vector: vector)  # it names a register, which these outgrow
    ops_tests.test_a_product_is_right_and_the_same_in_any_batch("fp4", "bfloat16", 512, 70, 1)
    ops_tests.test_a_product_is_right_and_the_same_in_any_batch("fp8", "bfloat16", 64, 270, 3)
    ops_tests.test_a_long_context_full_of_ties_selects_as_a_sort_does("fp4", 2, 3)


@pytest.mark.parametrize("name", ["avx512-bf16", "avx2-vnni", "neon-dot", "neon"])
def test_every_kernel_compiles(small, name):
    """The targets of one machine differ in how they multiply bytes, so one of them does for the other kernels."""
    backend = load(small, "full", "native").engine.backend
    calls = [call for program in ("verify", "draft") for call in backend.program(program).calls]
    for kernel, options in {(call.kernel, tuple(call.options.items())) for call in calls}:
        if name == "neon-dot" or ("integer", True) in options:
            assert compiler.object_code(kernel, target.TARGETS[name], **dict(options))
