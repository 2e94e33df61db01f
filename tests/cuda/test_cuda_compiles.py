"""Compiles the kernels to machine code with no GPU, at the head sizes of real models.

FOURFOLD_COMPILE_FOR=90 pytest tests/cuda/test_cuda_compiles.py
"""

import os
from dataclasses import replace

import pytest
import random_checkpoint
import stand_ins
from odd_models import BEFORE, RMS, SPECS, RandomCheckpoint
from test_cuda_mechanisms import CONVERTED, DEEPSEEK, GEMMAS

from fourfold import spec
from fourfold.backends import Settings, open_backend
from fourfold.batch import Batch, Span
from fourfold.families import open_checkpoint

CAPABILITY = int(os.environ.get("FOURFOLD_COMPILE_FOR", 0))
# The shared memory that a program may have on the smallest supported GPUs, and on an A100.
LEAST_SHARED, A100_SHARED = 99 * 1024, 163 * 1024

pytestmark = pytest.mark.skipif(not CAPABILITY, reason="FOURFOLD_COMPILE_FOR does not name a compute capability")


@pytest.fixture
def compiles(monkeypatch):
    compiled = stand_ins.only_compile(monkeypatch, CAPABILITY)

    def run(checkpoint, precision, kv, counts, program="tokens", shared=LEAST_SHARED):
        """The names of the kernels of a step for each count of tokens, after 300 if the model has a cache."""
        backend = open_backend("triton", checkpoint, Settings(precision, kv, "cuda", 1))
        table, start = range(32), 300 if checkpoint.spec.decoder else 0
        for store in (backend.pages, backend.windows):
            store.reserve(len(table))
            store.copy(0, 1)
        for count in counts:
            span = Span([5] * count, range(count - 1, count), start, table, None, 40, table, table, [5] * 8)
            backend.run(program, Batch([replace(span, needed=span.stop - 1)]))
        assert all(kernel.asm["cubin"] for kernel in compiled)
        assert not {(k.name, k.metadata.shared) for k in compiled if k.metadata.shared > shared}
        return {kernel.name for kernel in compiled}

    return run


def decoder(head_dim):
    keys = spec.Keys(2, head_dim, head_dim, spec.Rotary(tuple(0.8**i for i in range(head_dim // 2))))
    attention = spec.Attention(8, (spec.Source(keys, spec.CAUSAL),), 0.1, BEFORE)
    layer = spec.Layer(attention, spec.FeedForward(2048, "silu", BEFORE, gated=True))
    stack, heads = (
        spec.Stack(spec.Embedding(), (layer,) * 2, RMS),
        {"tokens": spec.Head("decoder", (spec.Dense(1024),))},
    )
    return RandomCheckpoint(spec.ModelSpec(1024, 1024, 4096, decoder=stack, heads=heads))


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8", "int4"])
def test_every_precision(compiles, precision):
    names = compiles(decoder(128), precision, "float32" if precision == "float32" else "bfloat16", (1, 8, 100))
    assert names >= {"matvec", "matmul", "_attend", "join_splits", "_store", "_copy_page"}


@pytest.mark.parametrize(("kv", "head_dim"), [("int8", 64), ("fp8", 128), ("fp4", 256), ("bfloat16", 512)])
def test_every_cache_format(compiles, kv, head_dim):
    assert "_attend" in compiles(decoder(head_dim), "bfloat16", kv, (1, 100))


@pytest.mark.parametrize("architecture", ["encoder-decoder", "causal-encoder-decoder", "disentangled"])
def test_every_other_attention(compiles, architecture):
    program = "embedding" if architecture == "disentangled" else "tokens"
    assert "_attend" in compiles(RandomCheckpoint(SPECS[architecture]), "bfloat16", "bfloat16", (1,), program)


def test_a_converted_model(compiles):
    assert compiles(open_checkpoint(CONVERTED), "bfloat16", "fp8", (1,)) >= {"_blend", "_map_heads", "_write"}


def test_gemma(compiles, tmp_path):
    import tiny_gemma

    checkpoint = open_checkpoint(tiny_gemma.save(tmp_path, "gemma3n_text", **GEMMAS["gemma3n_text"]))
    assert compiles(checkpoint, "bfloat16", "bfloat16", (1,)) >= {"_mix_streams", "_sparse_gate", "_rescale"}


def test_deepseek(compiles, tmp_path):
    sizes = dict(hidden_size=256, head_dim=512, qk_rope_head_dim=64, index_head_dim=128, moe_intermediate_size=128)
    checkpoint = open_checkpoint(random_checkpoint.write(tmp_path, **DEEPSEEK | sizes))
    names = compiles(checkpoint, "bfloat16", "fp4", (1, 100), shared=A100_SHARED)
    assert names >= {"_attend_sparse", "_store_entries", "_products"}
