"""DeepSeek-V4.1 on the native CPU backend, as a whole model."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import random_checkpoint
from stepping import MODES, Steps, assert_close, load
from test_deepseek_patterns import IDS, PATTERNS
from token_oracle import Oracle

from fourfold.backends import open_backend
from fourfold.backends.cpu.lowering import Fallback

# Several panels of heads, several runs of rows for each token, and whole groups of FP4 blocks.
WIDE = dict(num_attention_heads=18, index_n_heads=17, sliding_window=30, index_topk=40, candidate_topk_blocks=15)
WIDE |= dict(hidden_size=256, num_hidden_layers=4, index_source_layer_ids=[1, 3], dspark_target_layer_ids=[3])
TEXTS = np.random.default_rng(1).integers(5, 300, (3, 70))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return random_checkpoint.write(tmp_path_factory.mktemp("wide"), **WIDE)


@pytest.mark.parametrize("mode", MODES)
def test_the_published_logits_and_drafts(published, expected, mode):
    model, texts = load(published / "tiny", mode, "native"), expected[f"{mode}.input_ids"]
    for ids, logits in zip(texts, expected[f"{mode}.logits"], strict=True):
        assert_close(model.logits(ids), logits)
    steps, (prompt,) = Steps.of(model, texts), expected["setup.decode_prefill_length"].tolist()
    for done, stop in enumerate(range(prompt, texts.shape[1] + 1)):
        logits = steps.run(stop - 1 if done else 0, stop, program="verify", needed=stop - 1)[:, 0]
        assert_close(logits, expected[f"{mode}.decode_logits"][:, done])
        if mode != "full":
            proposals, _, confidence = steps.draft(stop, logits.argmax(1))
            assert (proposals == expected[f"{mode}.draft.ids"][:, done, 1:]).all()
            assert_close(confidence, expected[f"{mode}.draft.confidence"][:, done])


def test_the_published_replays(published, expected):
    steps = Steps.of(load(published / "tiny", backend="native"), expected["plain.input_ids"])
    (prompt,), (hit,) = expected["setup.decoder_replay_prompt_length"], expected["setup.encoder_replay_hit_length"]
    prompt, hit, length = int(prompt), int(hit), len(steps.texts[0])
    floors = 0, prompt - 8
    logits = [steps.run(0, prompt, needed=prompt - 1, floors=floors), steps.one_by_one(prompt, floors=floors)]
    assert_close(np.concatenate(logits, 1), expected["plain.decoder_replay.logits"])
    replayed = steps.run(hit - 8, length, read=length - hit, kept=hit, floors=(hit - 8, hit - 8))
    assert_close(replayed, expected["plain.encoder_replay.logits"])


@pytest.mark.parametrize("settings", [*PATTERNS.values(), WIDE], ids=[*PATTERNS, "wide"])
def test_a_pattern_equals_the_oracle_with_no_help_from_pytorch(tmp_path, settings):
    folder = random_checkpoint.write(tmp_path, **settings)
    oracle, steps = Oracle(folder), Steps.of(load(folder, backend="native"), [IDS])
    wanted, program = oracle.logits(IDS), "verify" if steps.spec.drafter else "tokens"
    for start, stop, read in [(0, 7, 0), (7, 8, 0), (8, 25, 0), (25, 41, 1), (41, 42, 1), (42, 44, 2)]:
        assert_close(steps.run(start, stop, read, program, needed=40)[0], wanted[stop - read : stop])
    if steps.spec.drafter:
        (proposals, _, confidence), (its_proposals, _, its_confidence) = steps.draft(len(IDS), [9]), oracle.draft(9)
        assert_close([proposals[0], confidence[0]], [its_proposals, its_confidence])
    for name in steps.spec.programs:
        assert not [call for call in steps.backend.program(name).calls if isinstance(call, Fallback)]


@pytest.mark.parametrize("mode", ["plain", "full"])
def test_batch_chunks_and_threads_change_no_bit(wide, mode):
    model, length = load(wide, mode, "native"), TEXTS.shape[1]
    whole = Steps.of(model, TEXTS).run(0, length, read=length)
    backend = open_backend("native", model.checkpoint, replace(model.settings, threads=3))
    steps = Steps(backend, model.checkpoint.spec, TEXTS[1:2])
    pieces = [steps.run(start, stop, stop - start) for start, stop in [(0, 1), (1, 4), (4, 59), (59, 65)]]
    np.testing.assert_array_equal(np.concatenate([*pieces, steps.one_by_one(65)], 1), whole[1:2])


WARM_START = """
import json, sys, fourfold
model = fourfold.load(sys.argv[1], device="cpu", threads=1, speculate="self")
print(json.dumps([model.generate([5, 6, 7], max_tokens=6, temperature=0).token_ids, "torch" in sys.modules]))
"""


def test_a_warm_start_imports_no_pytorch(small):
    wanted = load(small, "full", "native", speculate="self").generate([5, 6, 7], max_tokens=6, temperature=0)
    output = subprocess.run([sys.executable, "-c", WARM_START, small], capture_output=True, check=True).stdout
    assert json.loads(output) == [list(wanted.token_ids), False]


def test_no_matrix_is_copied_and_tables_are_not_read_ahead(small):
    model = load(small, "full", "native")
    model.logits(IDS)
    assert {name.split()[0] for name in model.engine.backend.bundle.arrays} == {"floats"}
    if (maps := Path("/proc/self/smaps")).exists():
        (table,) = model.checkpoint.mapped["encoder.layers.1.engram.table"].values
        assert "rr" in flags_at(maps, table.ctypes.data)


def flags_at(maps, address):
    for line in maps.read_text().splitlines():
        first, *rest = line.split()
        if not first.endswith(":"):
            start, stop = (int(end, 16) for end in first.split("-"))
        elif first == "VmFlags:" and start <= address < stop:
            return rest
