"""The few facts about a processor that the kernel generator needs."""

import os
from dataclasses import dataclass
from functools import cache
from typing import Literal, TypeVar

from llvmlite import binding

from fourfold.errors import Error

Format = TypeVar("Format", bound=str)


@dataclass(frozen=True)
class Target:
    name: str
    machine: Literal["x86_64", "aarch64"]
    features: tuple[str, ...]
    lanes: int  # float32 values in a vector
    vectors: int  # across a register tile; with six rows, its sums fill three quarters of the registers
    int8: Literal["vpdpbusd", "vpmaddubsw", "sdot", "plain"]  # the instruction that multiplies bytes
    bfloat16: bool = False  # whether an instruction multiplies bfloat16 pairs

    @property
    def panel(self) -> int:
        """Columns of a register tile."""
        return self.lanes * self.vectors

    def format_for(self, asked: Format) -> Format | Literal["int16"]:
        """What is multiplied. With no instruction for bfloat16, scaled int16 is twice as fast on x86, and finer."""
        return "int16" if asked == "bfloat16" and self.machine == "x86_64" and not self.bfloat16 else asked


_AVX2 = ("avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512vl", "avx512bw", "avx512dq", "avx512vnni")

# Best first. AVX-512 without VNNI runs the AVX2 kernels.
TARGETS = {
    target.name: target
    for target in (
        Target("avx512-bf16", "x86_64", (*_AVX512, "avx512bf16"), 16, 4, "vpdpbusd", bfloat16=True),
        Target("avx512", "x86_64", _AVX512, 16, 4, "vpdpbusd"),
        Target("avx2-vnni", "x86_64", (*_AVX2, "avxvnni"), 8, 2, "vpdpbusd"),
        Target("avx2", "x86_64", _AVX2, 8, 2, "vpmaddubsw"),
        Target("neon-dot", "aarch64", ("neon", "dotprod"), 4, 4, "sdot"),
        Target("neon", "aarch64", ("neon",), 4, 4, "plain"),
    )
}


@cache
def supported() -> list[Target]:
    machine = binding.get_process_triple().split("-")[0].replace("arm64", "aarch64")
    features = {name for name, present in binding.get_host_cpu_features().items() if present} | {"neon"}
    if binding.get_host_cpu_name().startswith("apple-"):  # macOS lists no features; every Apple chip has this one
        features.add("dotprod")
    return [target for target in TARGETS.values() if target.machine == machine and features >= set(target.features)]


def host() -> Target:
    """The best target that this processor runs, or the one that FOURFOLD_CPU names."""
    choices = {target.name: target for target in supported()}
    if not choices:
        raise Error('The native backend needs a processor with AVX2 or NEON. Use backend="reference" on this one.')
    name = os.environ.get("FOURFOLD_CPU") or next(iter(choices))
    if name not in choices:
        raise Error(f"FOURFOLD_CPU is {name!r}, but this processor runs only {', '.join(choices)}. Unset it.")
    return choices[name]
