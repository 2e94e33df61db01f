"""Random checkpoints of many shapes, against an oracle that takes one token at a time."""

import numpy as np
import pytest
import random_checkpoint
import torch
from stepping import Steps, assert_close, load
from token_oracle import Oracle

from fourfold.model import formats, projection
from fourfold.model.deepseek import attention, indexer

BARE = dict(engram_layer_ids=[], num_nextn_predict_layers=0, candidate_source_layer_id=-1)


def pattern(ratios, writers, choosers, **others):
    layers = dict(num_hidden_layers=len(ratios), dspark_target_layer_ids=[len(ratios) - 1])
    return layers | dict(compress_ratios=ratios, kv_source_layer_ids=writers, index_source_layer_ids=choosers, **others)


PATTERNS = {
    "every mechanism": {},
    "ratios that do not divide a page": pattern(
        [3, 3, 0, 7, 7], [0, 3], [0, 3, 4], candidate_topk_blocks=2, candidate_block_size=1, index_topk=2
    ),
    "groups longer than a page and a window": pattern([0, 18, 18], [1], [1], **BARE, sliding_window=2),
    "windows alone": pattern(
        [0, 0], [], [], **BARE, scoring_func="softmax", sliding_window=1, tie_word_embeddings=True
    ),
    "one cache, at the bottom": pattern(
        [1, 1], [0], [0, 1], candidate_source_layer_id=0, engram_layer_ids=[0], scoring_func="sigmoid", hc_mult=1
    ),
    "a pool that outlives its cache": pattern([2, 2, 2], [0, 2], [0, 1, 2], candidate_source_layer_id=0),
    "Engram at the boundary and above it": pattern(
        [0, 2, 2, 2], [1], [1, 3], candidate_source_layer_id=1, engram_layer_ids=[3, 1], engram_max_ngram_size=5
    )
    | {"dspark_target_layer_ids": [2, 0]},
    "odd widths": pattern([0, 1], [1], [1], candidate_source_layer_id=1, engram_layer_ids=[0])
    | dict(hidden_size=96, num_attention_heads=6, o_groups=2, o_lora_rank=16, qk_rope_head_dim=32, index_n_heads=3)
    | dict(num_experts_per_tok=1, swiglu_limit=0, rope_scaling=None, hc_sinkhorn_iters=1, vocab_size=301)
    | dict(expert_dtype="fp8", dspark_block_size=1, norm_topk_prob=False),
}
IDS = np.random.default_rng(0).integers(5, 300, 44).tolist()


@pytest.mark.parametrize("name", PATTERNS)
def test_a_pattern_equals_the_oracle(tmp_path, name):
    folder = random_checkpoint.write(tmp_path, **PATTERNS[name])
    model, oracle = load(folder), Oracle(folder)
    wanted, steps = oracle.logits(IDS), Steps.of(model, [IDS])
    assert_close(model.logits(IDS), wanted)
    # Chunks that cut groups, with the decoder run only where the last four positions need it.
    program = "verify" if steps.spec.drafter else "tokens"
    for start, stop, read in [(0, 7, 0), (7, 8, 0), (8, 25, 0), (25, 41, 1), (41, 42, 1), (42, 44, 2)]:
        assert_close(steps.run(start, stop, read, program, needed=40)[0], wanted[stop - read : stop])
    if steps.spec.drafter:
        for found, each in zip(steps.draft(len(IDS), [9]), oracle.draft(9), strict=True):
            assert_close(found[0], each)


def test_bounding_memory_changes_nothing(small, monkeypatch):
    wanted, largest, score = Oracle(small).logits(IDS), [], indexer.index_scores

    def watched(q, weights, keys):
        largest.append(q.shape[0] * q.shape[1] * len(keys))
        return score(q, weights, keys)

    monkeypatch.setattr(indexer, "index_scores", watched)
    monkeypatch.setattr(indexer, "SCORES_AT_ONCE", 500)
    monkeypatch.setattr(attention, "VALUES_AT_ONCE", 2000)
    monkeypatch.setattr(projection, "_VALUES_AT_ONCE", 1500)
    assert_close(load(small).logits(IDS), wanted)
    assert max(largest) <= 500


def test_the_earlier_of_equal_scores_wins():
    scores = torch.tensor([[0.0, 1, -0.0, 0, 1], [2, 2, 2, 2, 2], [-torch.inf, 3, -torch.inf, -torch.inf, -1]])
    assert indexer.best(scores, 3).tolist() == [[0, 1, 4], [0, 1, 2], [1, 4, -1]]
    assert indexer.best(scores[:, :2], 3).tolist() == [[0, 1, -1], [0, 1, -1], [1, -1, -1]]


@pytest.mark.parametrize("name", formats.FORMATS)
def test_rounding_finds_the_nearest_value_and_storing_loses_no_more(name):
    blocks, generator = formats.FORMATS[name], torch.Generator().manual_seed(0)
    x = torch.randn(40, 64, generator=generator) * torch.logspace(-9, 3, 40)[:, None]
    x[0], x[20, 5] = 0, 1000 * x[20].abs().max()
    scales = blocks.scales.decode(blocks.split(x)[1]).repeat_interleave(blocks.size, dim=1)
    grid = blocks.values.decode(torch.arange(256, dtype=torch.uint8)).nan_to_num(0).unique()
    nearest = (x[:, :, None] - scales[:, :, None] * grid).abs().amin(2)
    assert torch.equal((blocks.round(x) - x).abs(), nearest)
    assert torch.equal(blocks.decode(blocks.encode(x)), blocks.round(x))


def test_four_bit_ties_go_to_the_even_code():
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 100])
    assert formats.from_e2m1(formats.to_e2m1(-ties)).tolist() == [0, -1, -1, -2, -2, -4, -4, -6]
