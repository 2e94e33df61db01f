"""Gemma 3n and 4, converted models and DeepSeek-V4.1 on the GPU backend, beside the reference one."""

from pathlib import Path

import pytest
import random_checkpoint
from pairs import Pair

from fourfold.batch import Span
from fourfold.families import open_checkpoint

pytestmark = pytest.mark.usefixtures("triton_runs")

CONVERTED = Path(__file__).parents[1] / "conversion" / "samples" / "converted-1"
GEMMAS = {
    "gemma3n_text": {"vocab_size_per_layer_input": 200},
    "gemma4_text": {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 12},
}
# An encoder layer with every cache that pairs tokens, and two decoder layers: one builds the pool that the next uses.
DEEPSEEK = dict(num_hidden_layers=3, compress_ratios=[2, 1, 1], kv_source_layer_ids=[0, 1], engram_layer_ids=[0])
DEEPSEEK |= dict(index_source_layer_ids=[0, 1, 2], candidate_source_layer_id=1, hc_sinkhorn_iters=2)
DEEPSEEK |= dict(num_nextn_predict_layers=1, dspark_target_layer_ids=[1, 2])


def is_all_recorded(pair):
    return all(program.replayable for program in pair.gpu._programs.values())


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_converted_model(precision):
    pair = Pair(open_checkpoint(CONVERTED), precision)
    pair.replay()
    assert is_all_recorded(pair)


@pytest.mark.parametrize("family", GEMMAS)
def test_gemma(tmp_path, family):
    import tiny_gemma

    pair = Pair(open_checkpoint(tiny_gemma.save(tmp_path, family, **GEMMAS[family])), tolerance=1e-4)
    spans = pair.begin([32, 16])
    spans[0].needed = 11
    pair.extend(spans, [12, 2])
    pair.extend(spans, [1, 1])
    assert is_all_recorded(pair)


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return open_checkpoint(random_checkpoint.write(tmp_path_factory.mktemp("deepseek"), **DEEPSEEK))


@pytest.mark.parametrize(("precision", "kv"), [("float32", "float32"), ("bfloat16", "fp4")])
def test_deepseek_with_its_drafter(deepseek, precision, kv):
    """Where values are rounded to four or eight bits, a difference in the last place can tip one."""
    pair = Pair(deepseek, precision, kv, tolerance=1e-4 if kv == "float32" else 0.02)
    spans, block = pair.replay("verify"), [9, *[deepseek.spec.drafter.filler] * 2]
    pair.check("draft", [Span(block, range(3), s.stop, s.pages, windows=s.windows, floors=s.floors) for s in spans])


def test_experts_that_do_not_fit_stay_in_their_files(deepseek, monkeypatch, caplog):
    monkeypatch.setattr("fourfold.backends.cuda.backend.RESIDENT_SHARE", 0)
    pair = Pair(deepseek, tolerance=1e-4)
    pair.extend(pair.begin([16]), [3])
    assert "experts" in pair.gpu._programs["tokens"].plain and "do not fit" in caplog.text


def test_plain_pytorch_on_the_gpu(gpu, deepseek, tmp_path):
    import tiny_gemma

    gemmas = (open_checkpoint(tiny_gemma.save(tmp_path / family, family, **GEMMAS[family])) for family in GEMMAS)
    for checkpoint in (open_checkpoint(CONVERTED), deepseek, *gemmas):
        for kv, tolerance in (("float32", 1e-4), ("fp4", 0.05)):
            pair = Pair(checkpoint, kv=kv, tolerance=tolerance, backend="native")
            pair.converse()
