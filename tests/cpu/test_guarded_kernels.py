"""Every kernel with guard pages round its memory, on models of random odd sizes, against the PyTorch model.

FOURFOLD_SEEDS=100 tries that many seeds, and new head sizes with each, which takes minutes to compile. A few of
those models magnify rounding past the tolerance: the reference moves as far when its weights are nudged.
"""

import os
import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import random_checkpoint
import tiny_gemma
import torch
import transformers
from guards import Guards, fenced_copy
from random_models import ARCHITECTURES, RandomAdapter, RandomCheckpoint, random_spec
from test_native_backend import TOLERANCES
from test_packed_cache import SHAPES

from fourfold import spec as s
from fourfold.backends import Settings, default_kv
from fourfold.backends.cpu import target
from fourfold.backends.cpu.backend import CpuBackend
from fourfold.backends.cpu.reductions import CpuReductions
from fourfold.backends.reference import ReferenceBackend
from fourfold.batch import Batch, Span, pages_for
from fourfold.conversion.saving import converted_spec
from fourfold.engine import reductions
from fourfold.families import open_checkpoint, read_spec

THOROUGH = "FOURFOLD_SEEDS" in os.environ
each_seed = pytest.mark.parametrize("seed", range(int(os.environ.get("FOURFOLD_SEEDS", 1))))


def head_dims(chance, usual):
    return [(chance.randint(1, 140), chance.randint(1, 140))] if THOROUGH else [usual]


def dtype(chance):
    return chance.choice([torch.float32, torch.float16, torch.bfloat16]) if THOROUGH else torch.float32


def steps(spec, program, chance, longest):
    """Some sequences in random chunks on scattered pages: each step's program and batch, and the pages in no use."""

    def words(length):
        return [chance.randrange(5, spec.vocabulary) for _ in range(length)]

    lengths = [chance.randint(1, chance.choice([3, 40, longest])) for _ in range(chance.randint(1, 4))]
    texts = list(map(words, lengths))
    sources = [chance.randint(1, longest) if "source" in spec.programs else 0 for _ in texts]
    used = sum(pages_for(length + 16) for length in lengths + sources)
    count = -(-(used + 1) // 16) * 16
    free = [*chance.sample(range(1, count - 1), count - 2), 0, count - 1]  # those at the two ends are taken first
    pages, source_pages = ([[free.pop() for _ in range(pages_for(n + 16))] for n in ns] for ns in (lengths, sources))
    batches, done = [], [0] * len(texts)
    if any(sources):
        spans = [Span(words(n), range(0), pages=own) for n, own in zip(sources, source_pages, strict=True)]
        batches.append(("source", Batch(spans)))
    in_chunks = spec.decoder and program != "embedding"
    needed = [chance.choice([0, length - 1, chance.randrange(length)]) if in_chunks else 0 for length in lengths]
    while done != lengths:
        spans = []
        for index, (text, start, own) in enumerate(zip(texts, done, pages, strict=True)):
            done[index] = min(len(text), start + chance.choice([1, 2, 7, 33, longest])) if in_chunks else len(text)
            tokens, before = text[start : done[index]], text[max(0, start - spec.lookback) : start]
            read = range(min(len(tokens), max(0, needed[index] - start)), len(tokens))
            source = sources[index], source_pages[index]
            spans.append(Span(tokens, read, start, own, None, *source, own, before, needed=needed[index]))
        batches.append((program, Batch([span for span in spans if span.tokens])))
    if program == "verify":
        block = [9, *[spec.drafter.filler] * (spec.drafter.block - 1)]
        spans = [Span(block, range(len(block)), n, own, windows=own) for n, own in zip(lengths, pages, strict=True)]
        batches.append(("draft", Batch(spans)))
    return batches, count, free


def outputs(backend, batches, count, unused, adapter):
    for pool in (backend.pages, backend.windows):
        pool.reserve(count)
    before = [pool.read(unused) for pool in (backend.pages, backend.windows)]
    found = [backend.run(program, batch, adapter).copy() for program, batch in batches]
    for pool, contents in zip((backend.pages, backend.windows), before, strict=True):
        assert (pool.read(unused) == contents).all(), "a kernel wrote to a page that it was not given"
    return [row for rows in found for row in rows]


def check(checkpoint, chance, precision="float32", kv="float32", *, tolerance=1e-4, adapter=None, longest=300):
    """Where numbers are rounded, a tie may fall either way and change a row or two, so the median is held."""
    spec, settings = checkpoint.spec, Settings(precision, kv, "cpu", 1)
    plain = replace(settings, precision="float32", kv="float32" if kv in ("int16", "bfloat16") else kv)
    reference = ReferenceBackend(checkpoint, settings if checkpoint.in_place else plain)
    work = [steps(spec, name, chance, longest) for name in spec.programs if name not in ("source", "draft")]
    expected = [row for each in work for row in outputs(reference, *each, adapter)]
    found = []
    for side, threads in (("end", 1), ("start", 3)) if chance.random() < 0.5 else (("end", 2), ("start", 1)):
        with pytest.MonkeyPatch.context() as patch:
            Guards(patch, side)
            native = CpuBackend(checkpoint, replace(settings, threads=threads))
            found.append([row for each in work for row in outputs(native, *each, adapter)])
    np.testing.assert_array_equal(*map(np.concatenate, found))
    errors = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(found[0], expected, strict=True)]
    assert np.isfinite(errors).all()
    error = (max if precision == kv == "float32" else np.median)(errors)
    assert error < tolerance, f"the error is {error:.2g} of a row"


@each_seed
@pytest.mark.parametrize(("architecture", "precision"), [*zip(ARCHITECTURES, TOLERANCES, strict=True)])
def test_the_four_architectures_with_an_adapter(architecture, precision, seed):
    chance = random.Random(f"{architecture} {seed}")
    precision = chance.choice(list(TOLERANCES)) if THOROUGH else precision
    spec, kv = random_spec(architecture, seed, True, head_dims(chance, (9, 20))), default_kv(precision, "cpu")
    adapter = RandomAdapter(spec, chance.randint(1, 70)) if seed % 2 == 0 else None
    tolerance = max(1e-4, TOLERANCES[precision])
    check(RandomCheckpoint(spec, dtype(chance)), chance, precision, kv, tolerance=tolerance, adapter=adapter)


@each_seed
@pytest.mark.parametrize("kv", SHAPES)
def test_packed_caches(kv, seed):
    chance = random.Random(f"{kv} {seed}")
    spec = random_spec(chance.choice(ARCHITECTURES[1:]), seed, True, head_dims(chance, SHAPES[kv]))
    if not THOROUGH:
        spec = replace(spec, **{name: replace(stack, relative_bias=None) for name, stack in spec.stacks.items()})
    check(RandomCheckpoint(spec), chance, kv=kv, tolerance=0.02)


def spec_of(folder, family, **settings):
    transformers.AutoConfig.for_model(family, **settings).save_pretrained(folder)
    return read_spec(folder)


@each_seed
@pytest.mark.parametrize("family", ["gemma3n_text", "gemma4_text"])
def test_gemma(family, seed, tmp_path):
    chance = random.Random(f"{family} {seed}")
    size = chance.randint
    sizes = dict(hidden_size=4 * size(2, 40), intermediate_size=size(3, 150), hidden_size_per_layer_input=size(2, 70))
    sizes |= dict(vocab_size_per_layer_input=size(200, 331), sliding_window=size(2, 60), max_position_embeddings=400)
    sizes |= dict(architectures=[f"Gemma{family[5:-5]}ForCausalLM"])
    if family == "gemma3n_text":
        sizes |= dict(laurel_rank=size(1, 70), altup_num_inputs=size(2, 5) if THOROUGH else 4)
    else:
        sizes |= dict(vocab_size_per_layer_input=331, enable_moe_block=True, num_experts=(experts := size(1, 70)))
        sizes |= dict(top_k_experts=size(1, min(experts, 9)), moe_intermediate_size=size(1, 70))
    spec = spec_of(tmp_path, family, **tiny_gemma.CONFIGS[family] | sizes)
    for name, stack in spec.stacks.items():  # its scores have no scale, so random weights would magnify every rounding
        layers = tuple(replace(layer, attention=replace(layer.attention, scale=0.25)) for layer in stack.layers)
        spec = replace(spec, **{name: replace(stack, layers=layers)})
    check(RandomCheckpoint(spec, dtype(chance)), chance)


@each_seed
def test_a_converted_decoder(seed, tmp_path):
    chance = random.Random(seed)
    size, heads = chance.randint, 2 * chance.randint(1, 5)
    sizes = dict(hidden_size=heads * size(2, 20), intermediate_size=size(1, 99), vocab_size=size(9, 99))
    sizes |= dict(num_attention_heads=heads, num_key_value_heads=2, head_dim=2 * size(1, 40) if THOROUGH else 12)
    original = spec_of(tmp_path, "llama", num_hidden_layers=3, architectures=["LlamaForCausalLM"], **sizes)
    readers = {layer: tuple(sorted(chance.sample(range(heads), size(1, heads)))) for layer in (1, 2)}
    design = SimpleNamespace(boundary=1, readers=readers, keys=s.Keys(1, *head_dims(chance, (9, 20))[0]))
    check(RandomCheckpoint(converted_spec(original, design, size(2, 40)), dtype(chance)), chance)


@each_seed
def test_disentangled_attention(seed):
    chance = random.Random(seed)
    dim = chance.randint(1, 70) if THOROUGH else 12
    spec = random_spec("encoder", seed, True, [(dim, dim)])
    heads, layer = chance.randint(1, 5), spec.encoder.layers[1]
    attention = replace(layer.attention, heads=heads, sources=(s.Source(s.Keys(heads, dim, dim), s.FULL),))
    reach = 2 * chance.randint(2, 20) + 1 - seed % 2  # an odd one goes on to new rows past the greatest distance
    positions = s.RelativePositions(reach, chance.randint(42, 60), s.Norm("layer", 1e-5))
    stack = replace(spec.encoder, layers=(replace(layer, attention=attention),), relative_bias=None)
    check(RandomCheckpoint(replace(spec, encoder=replace(stack, relative_positions=positions))), chance)


@each_seed
@pytest.mark.parametrize(("precision", "kv"), [("float32", "float32"), ("bfloat16", "fp4")])
def test_deepseek(precision, kv, seed, tmp_path):
    chance = random.Random(f"{kv} {seed}")
    size, groups = chance.randint, chance.randint(1, 3)

    def blocks(most):
        return 32 * size(1, most)

    pooled, block = size(1, 20), size(1, 9)
    sizes = dict(
        hidden_size=blocks(9), vocab_size=size(262, 400), num_hidden_layers=4, hc_mult=size(1, 5),
        num_attention_heads=groups * size(1, 7), head_dim=blocks(3), qk_rope_head_dim=2 * size(1, 16),
        q_lora_rank=blocks(3), o_groups=groups, o_lora_rank=blocks(2), sliding_window=size(1, 60),
        compress_ratios=[0, *[size(2, 19)] * 2, 1], index_source_layer_ids=[1, 3], index_n_heads=size(8, 20),
        index_head_dim=blocks(3), index_topk=size(1, (pooled - 1) * block + 1),
        candidate_topk_blocks=pooled, candidate_block_size=block,
        moe_intermediate_size=blocks(9), n_routed_experts=size(3, 9), num_experts_per_tok=size(1, 3),
        engram_head_dim=blocks(2), engram_n_heads=size(1, 3), engram_max_ngram_size=size(2, 4),
        num_nextn_predict_layers=1, dspark_target_layer_ids=[3], dspark_block_size=size(1, 6),
        dspark_markov_rank=size(1, 40), dspark_n_routed_experts=size(2, 5),
    )  # fmt: skip
    experts = chance.choice(["fp4", "fp8"]) if THOROUGH else "fp4"
    checkpoint = open_checkpoint(random_checkpoint.write(tmp_path, seed, expert_dtype=experts, **sizes))
    check(checkpoint, chance, precision, kv, tolerance=1e-4 if kv == "float32" else 0.1, longest=70)


@pytest.mark.parametrize("side", ["start", "end"])
def test_reductions(side):
    random, native = np.random.default_rng(0), CpuReductions(target.host())
    for width in range(1, 140):
        logits, count = random.normal(size=(random.integers(1, 4), width)).astype(np.float32), random.integers(1, 9)
        fenced, offsets = fenced_copy(logits, side).view(np.float32).reshape(logits.shape), [0.0] * len(logits)
        np.testing.assert_allclose(native.log_sum_exp(fenced), reductions.log_sum_exp(logits), atol=1e-5)
        assert native.top(fenced, count, offsets) == reductions.top(logits, count, offsets)
        np.testing.assert_allclose(native.weights(fenced[-1], 0.5), np.exp(2 * (logits[-1] - logits[-1].max())), 1e-4)
