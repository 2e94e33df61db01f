"""`compare`: equal budgets, marks checked against other implementations, and advice that follows the figures."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import fourfold
from fourfold.analysis.comparison import budget, contests, verdict
from fourfold.analysis.comparison.results import Gap, Result
from fourfold.cli import main
from fourfold.training.records import Record

SMALL = {"width": 64, "layers": 2, "vocabulary": 400, "threads": 1, "device": "cpu"}
WORDS = {"the": "le", "cat": "chat", "sleeps": "dort", "on": "sur", "warm": "chaud", "wall": "mur", "tea": "thé"}


def sentences(count, seed=0):
    generator = random.Random(seed)
    return [" ".join(generator.choices(list(WORDS), k=generator.randint(3, 7))) for _ in range(count)]


@pytest.fixture(autouse=True)
def plain_backend(monkeypatch):
    """Compiling kernels for each new shape would take longer than all the rest."""
    from fourfold.analysis.comparison import run

    monkeypatch.setattr(run, "load", lambda *args, **options: fourfold.load(*args, **options, backend="reference"))
    monkeypatch.setattr(run, "_ROUNDS", 2)
    monkeypatch.setattr(contests, "_TIMED_TOKENS", 32)
    monkeypatch.setattr(contests, "_TIMED_REPLIES", 1)


def test_all_four_classify_at_one_size_and_the_page_shows_it(tmp_path, capsys, visit):
    moods = ["</script>joy", "gloom"]
    rows = [{"text": f"{text} {moods[i % 2]}", "label": moods[i % 2]} for i, text in enumerate(sentences(120))]
    (tmp_path / "moods.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = {"data": tmp_path / "moods.jsonl", "output": tmp_path / "page.html", "keep": tmp_path / "kept", **SMALL}
    flags |= {"task": "classify", "seeds": 2, "tokens": 1200, "batch-size": 8}
    assert main(["compare", "--json", *(f"--{name}={value}" for name, value in flags.items())]) == 0
    found = json.loads(capsys.readouterr().out)

    results = {result["architecture"]: result for result in found["results"]}
    assert list(results) == ["encoder", "decoder", "encoder-decoder", "causal-encoder-decoder"]
    for name, result in results.items():
        stored = safetensors.numpy.load_file(tmp_path / "kept" / f"{name}-1" / "model.safetensors")
        assert result["parameters"] == sum(tensor.size for tensor in stored.values())
        assert result["parameters"] == pytest.approx(results["decoder"]["parameters"], rel=0.02)
        assert len(result["losses"]) == found["conditions"]["steps"]
        assert result["quality"]["mean"] > 90 > found["baseline"]
    assert results["decoder"]["tokens"] == results["causal-encoder-decoder"]["tokens"]
    assert results["encoder-decoder"]["tokens"] == 2 * results["decoder"]["tokens"]  # it reads each text twice
    assert results["encoder"]["cache_bytes"] == 0
    assert results["decoder"]["cache_bytes"] == found["conditions"]["prompt_tokens"] * 2 * (64 + 64) * 4

    page = visit(tmp_path / "page.html")
    assert page.locator(".verdict p").text_content() == found["recommendation"]["text"]
    assert page.locator("tbody tr").count() == 4
    assert page.locator("section", has_text="Quality, by seed").locator("circle").count() == 8


def test_a_language_models_loss_is_what_transformers_finds(tmp_path):
    held, steps = [{"text": text} for text in sentences(5, seed=1)], []
    data = [{"text": ". ".join(sentences(6, seed))} for seed in range(2, 12)]
    options = {"validation": held, "seeds": 1, "tokens": 600, "keep": tmp_path, "on_step": steps.append, **SMALL}
    found = fourfold.compare("language-model", data, **options)
    decoder, causal = found.results
    assert decoder.tokens == causal.tokens
    assert [step.step for step in steps] == list(range(1, 2 * found.conditions.steps + 1))
    assert set(found.left_out) == {"encoder", "encoder-decoder"}
    assert "may be chance" in str(found).replace("\n", " ")

    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "decoder-0")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "decoder-0")
    texts = [torch.tensor([tokenizer.encode(row["text"])]) for row in held]
    losses = [model(ids, labels=ids).loss.item() for ids in texts]
    assert decoder.quality.mean == pytest.approx(np.average(losses, weights=[len(t[0]) - 1 for t in texts]), rel=1e-4)

    assert fourfold.compare("language-model", data, **options).results[0].quality == decoder.quality
    assert len(steps) == 2 * found.conditions.steps  # what was kept is not trained again


def test_translators_read_the_same_tokens_and_a_full_disk_loses_no_result(command, tmp_path, full_disk):
    rows = [{"en": text, "fr": " ".join(map(WORDS.get, text.split()))} for text in sentences(40)]
    (data := tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = {"task": "translate", "data": data, "column": "en", "target-column": "fr", "seeds": 1, "tokens": 600}
    flags |= {"output": tmp_path / "page.html", **SMALL}
    full_disk(tmp_path)
    status, (found,), err = command("compare", "--json", *(f"--{name}={value}" for name, value in flags.items()))
    assert (status, "No space left" in err, list(tmp_path.iterdir())) == (1, True, [data])
    results = {result["architecture"]: result for result in found["results"]}
    assert list(results) == ["decoder", "encoder-decoder", "causal-encoder-decoder"]
    assert len({result["tokens"] for result in results.values()}) == 1
    sizes = [result["parameters"] for result in results.values()]
    assert max(sizes) / min(sizes) < 1.02


@pytest.mark.parametrize(
    ("labels", "metric", "baseline"),
    [([0.5, 2.5], "squared error", 1.0), ([["warm"], ["warm", "wet"], ["warm"], ["warm"]], "exact match", 75.0)],
)
def test_pairs_and_long_texts_with_other_kinds_of_label(labels, metric, baseline):
    rows = [{"text": text, "label": labels[index % len(labels)]} for index, text in enumerate(sentences(16))]
    options = {"max_length": 8} if metric == "exact match" else {}  # read in windows
    rows = [row | {"text": row["text"] * 3} if options else row | {"text_pair": "the cat"} for row in rows]
    options |= {"architectures": ["encoder", "decoder"], "seeds": 1, "tokens": 100, **SMALL}
    found = fourfold.compare("classify", rows, validation=rows, **options)
    assert (found.metric, found.baseline) == (metric, pytest.approx(baseline))
    best = (max if found.higher_is_better else min)(found.results, key=lambda result: result.quality.mean)
    assert found.recommendation.architecture == best.architecture
    encoder, decoder = found.results
    assert encoder.tokens - decoder.tokens == found.conditions.steps * found.conditions.batch_size  # its end token


LABELLED = [{"text": text, "label": index % 2} for index, text in enumerate(sentences(30))]


@pytest.mark.parametrize(
    ("task", "data", "options", "phrase"),
    [
        ("summarize", LABELLED, {}, "task must be one of"),
        ("classify", LABELLED[:5], {}, "too few"),
        ("classify", [*LABELLED, {"text": "", "label": 1}], {}, "Row 30 of the data"),
        ("classify", LABELLED, {"seeds": 0}, "seeds"),
        ("classify", LABELLED, {"seeds": 10**30}, "seeds can be at most"),
        ("classify", LABELLED, {"tokens": 10**400}, "tokens can be at most"),
        ("classify", LABELLED, {"batch_size": 2**20}, "Lower --batch-size"),
        ("classify", LABELLED, {"output": "result.json"}, "should end in .html"),
        ("classify", LABELLED, {"token": 5}, "Did you mean tokens"),
        ("classify", LABELLED, {"architectures": ["decoder"]}, "two architectures"),
        ("classify", LABELLED, {"output": "absent/page.html"}, "Cannot write"),
        ("translate", LABELLED, {"architectures": ["encoder", "decoder"]}, "writes no text"),
        ("translate", [{"en": "a", "fr": "b"}], {"column": "en"}, "--target-column"),
        ("translate", [{"source": t, "target": t} for t in sentences(20)], {"max_length": 8}, "Row .* --max-length"),
    ],
)
def test_bad_input_is_refused_before_any_training(task, data, options, phrase):
    with pytest.raises(fourfold.Error, match=phrase):
        fourfold.compare(task, data, on_step=pytest.fail, **SMALL, **options)


def test_a_repeated_text_is_never_on_both_sides():
    records = [Record(str(index), f"text {index % 50}") for index in range(400)]
    kept, held = budget.held_out(records, 1000)
    assert (len(kept), len(held)) == (360, 40)
    assert not {each.input for each in kept} & {each.input for each in held}


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.text("abé ", max_size=20), st.text("abé ", min_size=1, max_size=20))
def test_chrf_is_sacrebleus(written, reference):
    sacrebleu = pytest.importorskip("sacrebleu")
    assert contests.chrf(written, reference) == pytest.approx(sacrebleu.sentence_chrf(written, [reference]).score)


@pytest.mark.parametrize("seeds", [2, 3, 8])
def test_the_margin_is_welchs_interval(seeds):
    stats = pytest.importorskip("scipy.stats")
    one, other = np.random.default_rng(seeds).normal(size=(2, seeds))
    low, high = stats.ttest_ind(one, other, equal_var=False).confidence_interval()
    found = verdict.gap(np.tile(one[:, None], 5), np.tile(other[:, None], 5), np.ones(5))
    assert (found.size, found.margin) == pytest.approx(((high + low) / 2, (high - low) / 2), rel=0.04)


def test_equal_models_are_seldom_told_apart():
    """Though each seed agrees with the next, and all the difference comes from which rows were held out."""
    generator = np.random.default_rng(0)
    marks = (generator.random((400, 2, 1, 200)) < 0.8).repeat(3, axis=2).astype(float)
    gaps = [verdict.gap(one, other, np.ones(200)) for one, other in marks]
    assert 0.02 < np.mean([abs(gap.size) > gap.margin for gap in gaps]) < 0.08


def result(architecture, behind, speed, cache):
    quality, speeds = verdict.spread([80 - behind] * 3), verdict.spread([speed] * 9)
    return Result(architecture, 1, 1, 1, quality, Gap(behind, 2.0), speeds, 1.0, cache, ())


@pytest.mark.parametrize(
    ("rival", "chosen", "decided_by", "phrase"),
    [
        ((5, 300, 1), "decoder", "quality", "The encoder is 3.0x as fast"),
        ((1, 300, 99), "encoder", "speed", "within the spread"),
        ((1, 50, 1), "decoder", "speed", "2.00x as fast"),
        ((1, 99, 1), "encoder", "cache", "smallest cache"),
        ((1, 101, 10), "decoder", "nothing", "Neither speed nor cache"),
    ],
)
def test_the_advice_follows_the_figures(rival, chosen, decided_by, phrase):
    results = [result("encoder", *rival), result("decoder", 0, 100, 10)]
    advice = verdict.recommend(results, "accuracy", Gap(30, 3), "guessing")
    assert (advice.architecture, advice.decided_by) == (chosen, decided_by)
    assert phrase in advice.text
    assert "guessing" not in advice.text
    warned = verdict.recommend(results, "accuracy", Gap(2, 3), "guessing")
    assert warned == replace(advice, text=warned.text)
    assert "None did clearly better than guessing" in warned.text
