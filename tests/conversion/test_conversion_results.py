"""What `convert` leaves behind, and what the other commands make of it."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import TEXT

import fourfold
from fourfold.cli import main
from fourfold.conversion import corpus, run
from fourfold.families import open_checkpoint

SAMPLES = Path(__file__).parent / "samples"
TOKENS = np.random.default_rng(0).integers(5, 300, 120).tolist()
CHAT = [{"role": "user", "content": "Is the tea ready?"}]


def interrupt(*_):
    raise KeyboardInterrupt


def load(folder, **options):
    return fourfold.load(folder, threads=1, **options)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_each_family_is_unchanged_within_the_window_and_served_as_written(converted, family):
    source, result = converted(family)
    model = load(result.folder)
    logits = model.logits(TOKENS)
    with torch.no_grad():
        original = transformers.AutoModelForCausalLM.from_pretrained(source)(torch.tensor([TOKENS])).logits[0].numpy()
    assert model.architecture == "causal-encoder-decoder"
    np.testing.assert_allclose(logits[: result.window], original[: result.window], atol=1e-4)
    assert np.abs(logits - original)[result.window :].max() > 1e-2
    np.testing.assert_allclose(logits, load(result.folder, backend="reference").logits(TOKENS), atol=1e-4)

    for length in (3, 97, 100):  # the last finds the one before in the prefix cache
        new = model.generate(TOKENS[:length], max_tokens=12, min_tokens=12, temperature=0, logprobs=0)
        scored = model.score(TOKENS[:length] + new.token_ids).logprobs[length - 1 :]
        np.testing.assert_allclose([each.logprob for each in new.logprobs], scored, atol=1e-4)
    assert new.cached_tokens


def test_the_tokenizer_template_and_generation_settings_are_carried_over(converted):
    source, result = converted("qwen2")
    before, after = load(source), load(result.folder)
    text = " ".join(TEXT) + " </s> 1234 🦊"
    assert after.checkpoint.tokenizer.encode(text) == before.checkpoint.tokenizer.encode(text)
    assert after.checkpoint.tokenizer.special_tokens == before.checkpoint.tokenizer.special_tokens
    assert after.checkpoint.generation == before.checkpoint.generation
    assert after.chat(CHAT, max_tokens=2).prompt_tokens == before.chat(CHAT, max_tokens=2).prompt_tokens
    assert after.embed("Tea is ready.").shape == (48,)


def test_the_report_is_saved_and_counts_what_the_engine_holds(converted):
    _, result = converted("llama")
    saved, cache = json.loads((result.folder / "conversion.json").read_text()), result.report.cache_bytes
    assert saved["format_version"] == 1
    assert saved["report"]["perplexity"]["converted"] == result.report.perplexity.converted > 1
    assert (saved["encoder_layers"], saved["decoder_layers"], saved["text"]) == (1, 3, "given")
    assert (cache.original, cache.converted) == (4 * 2 * 24 * 2, (2 * 24 + 32 + 48) * 2)
    assert load(result.folder).engine.backend.pages.page_bytes < load(result.source).engine.backend.pages.page_bytes
    assert all(band.nearest > result.window for band in result.report.retrieval)


@pytest.mark.parametrize("minutes", [4, 8])
def test_a_conversion_keeps_to_its_time_and_uses_it(tiny, prose, tmp_path, minutes):
    result = fourfold.convert(tiny("llama"), tmp_path / "out", text=[prose], minutes=minutes, threads=1)
    assert 0.6 * 60 * minutes < result.seconds < 60 * minutes
    assert result.distilled_tokens > 0


def test_held_out_text_is_never_fitted(tiny, prose):
    checkpoint, text = open_checkpoint(tiny("llama")), prose.read_text(encoding="utf-8")
    sources = [corpus.passages([each]) for each in (text, text, "Tea. " * 5000)]
    fitted, held = corpus.divide(checkpoint, sources, run.Random(0))
    assert set(sources[2]) & set(fitted.passages)  # however small beside the others
    assert held.passages and not set(held.passages) & set(fitted.passages)
    assert set(held.passages) | set(fitted.passages) == {passage for source in sources for passage in source}


@pytest.mark.parametrize("lengths", [[260_001], [150] * 600])
def test_enough_is_held_out_of_a_ragged_file_or_of_short_ones(tiny, lengths):
    chance = run.Random(0)
    sources = [corpus.passages(["".join(chance.choices("abc ", k=length))]) for length in lengths]
    _, held = corpus.divide(open_checkpoint(tiny("llama")), sources, run.Random(0))
    assert 1 / 16 <= sum(map(len, held.passages)) / sum(lengths) <= 1 / 8


def test_an_empty_file_among_others_is_passed_over(tiny, tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "full").write_text("Tea.")
    assert corpus.given(open_checkpoint(tiny("llama")), list(tmp_path.iterdir()), 100, "utf-8") == [["Tea."]]


def test_tables_and_chats_are_read_as_text(tiny, tmp_path):
    rows = [{"id": "7", "text": "One."}, {"question": "Two?", "answer": "Three.", "score": 1}, {"messages": CHAT}]
    (path := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    text = corpus.read(open_checkpoint(tiny("llama")), path, 1000)
    assert text == "One.\n\nTwo?\nThree.\n\n<s>user: Is the tea ready?\nassistant:\n\n"


@pytest.mark.parametrize("rank", [None, 2])
def test_a_converted_model_can_be_trained(converted, tmp_path, rank):
    folder, text = converted("llama")[1].folder, " ".join(TEXT[:2])
    rows, before = [{"text": text}, {"text": "Tea."}], load(folder).score(text)
    options = {"objective": "next-token", "validation": False, "threads": 1, "learning_rate": 1e-2, "lora": rank}
    trained = fourfold.train(tmp_path / "out", data=rows, source=folder, steps=8, batch_size=1, **options)
    after = load(folder, adapter=trained.folder) if rank else load(trained.folder)
    assert after.score(text).perplexity < 0.7 * before.perplexity


def test_training_computes_what_is_served(converted, tmp_path):
    folder, text = converted("mistral")[1].folder, " ".join(TEXT[:2])
    model, options = load(folder), {"objective": "next-token", "validation": False, "threads": 1}
    trained = fourfold.train(tmp_path / "out", data=[{"text": text}], source=folder, steps=1, **options)
    tokens = [*model.checkpoint.tokenizer.encode(text), model.checkpoint.generation["eos_token_id"]]
    assert trained.losses[0] == pytest.approx(-np.mean(model.score(tokens).logprobs), abs=1e-4)


def test_the_command_takes_several_files_or_none(tiny, tmp_path, capsys):
    for name in "ab":
        (tmp_path / name).write_text(TEXT[name == "a"])
    command = ["convert", str(tiny("llama")), str(tmp_path / "out"), "--minutes", "0.001", "--threads", "1"]
    assert main([*command, "--text", str(tmp_path / "a"), str(tmp_path / "b")]) == 0
    printed = capsys.readouterr()
    assert all(word in printed.out for word in ("given and generated", "Perplexity", "window replay", "Cache for"))
    assert "needed more than was given" in printed.err
    assert main([*command, "--json", "--overwrite"]) == 0
    assert json.loads(capsys.readouterr().out)["text"] == "generated"
    assert main(["check", str(tmp_path / "out")]) == 1
    assert "conversion.json" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("gpt2", {}, "Only Llama, Mistral, Qwen2 and Qwen3"),
        ("ced", {}, "its architecture is causal-encoder-decoder"),
        ("llama", {"boundary": 2}, "boundary must be from 1 to 1"),
        ("mistral", {"window": 8}, "window must be from 1 to 7"),
        ("llama", {"key_dim": 4}, "key_dim must be from 8 to 96"),
        ("llama", {"minutes": float("nan")}, "minutes must be a number above 0"),
        ("llama", {"minutes": 1e308}, "up to a million"),
        ("llama", {"threads": 10**6}, "threads must be a whole number from 1"),
        ("llama", {"text": "absent.txt"}, "is not a file"),
        ("llama", {"text": "/dev/null"}, "holds no text"),
        ("llama", {"text": __file__, "encoding": "runes"}, "not a text encoding"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tiny, tmp_path, family, options, message):
    with pytest.raises(fourfold.Error, match=message):
        fourfold.convert(tiny(family), tmp_path / "new" / "out", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("factor", [0, 1e30])
def test_a_broken_model_is_named(tiny, prose, tmp_path, factor):
    weights = shutil.copytree(tiny("llama"), tmp_path / "source") / "model.safetensors"
    save_file({name: weight * factor for name, weight in load_file(weights).items()}, weights)
    with pytest.raises(fourfold.CheckpointError, match=r"Layer 0 of .*source gives only zeros"):
        fourfold.convert(weights.parent, tmp_path / "out", text=prose, threads=1)


def test_too_small_a_disk_is_found_before_the_fit(converted, prose, tmp_path, monkeypatch):
    source, result = converted("llama")
    size = sum(path.stat().st_size for path in result.folder.iterdir())
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=size - 1))
    monkeypatch.setattr(run, "_learn", None)
    with pytest.raises(fourfold.TrainingError, match=r"the model needs .* is free"):
        fourfold.convert(source, tmp_path / "out", text=prose)
    assert not list(tmp_path.iterdir())


def test_a_stop_during_the_report_leaves_the_model_and_says_so(tiny, prose, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(run, "measure", interrupt)
    options = ["--text", str(prose), "--minutes", "0.1", "--threads", "1", "--quiet"]
    assert main(["convert", str(tiny("llama")), str(tmp_path), *options]) == 130
    assert f"model in {tmp_path} is whole" in capsys.readouterr().err
    assert np.isfinite(load(tmp_path).logits(TOKENS)).all()


def test_no_model_is_overwritten_unasked_and_an_interruption_leaves_it(tiny, prose, tmp_path, monkeypatch):
    out = shutil.copytree(tiny("llama"), tmp_path / "out")
    before = {path.name: path.read_bytes() for path in out.iterdir()}
    with pytest.raises(fourfold.InputError, match="already holds"):
        fourfold.convert(tiny("llama"), out, text=prose)
    with pytest.raises(fourfold.InputError, match="is the model that is to be converted"):
        fourfold.convert(out, out, text=prose, overwrite=True)

    monkeypatch.setattr(run, "distil", interrupt)
    for folder in (out, tmp_path / "new"):
        with pytest.raises(KeyboardInterrupt):
            fourfold.convert(tiny("llama"), folder, text=prose, minutes=0.1, threads=1, overwrite=True)
    assert {path.name: path.read_bytes() for path in out.iterdir()} == before
    assert list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize(
    ("field", "value"), [("readers", [0, 4]), ("readers", []), ("readers", [1, 1]), ("sources", [])]
)
def test_a_config_that_would_mislead_the_kernels_is_refused(tmp_path, field, value):
    folder = shutil.copytree(SAMPLES / "converted-1", tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["spec"]["decoder"]["layers"][0]["attention"][field] = value
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(fourfold.CheckpointError, match="impossible model"):
        load(folder)


def test_the_first_stored_format_still_opens():
    expected = json.loads((SAMPLES / "expected-1.json").read_text())
    scored = load(SAMPLES / "converted-1", precision="float32").score(expected["text"])
    np.testing.assert_allclose(scored.logprobs, expected["logprobs"], atol=1e-3)


def test_a_bfloat16_model_keeps_its_precision_and_gets_maps_as_narrow(tiny, prose, tmp_path):
    source = shutil.copytree(tiny("llama"), tmp_path / "source")
    transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16).save_pretrained(source)
    result = fourfold.convert(source, tmp_path / "out", text=prose, minutes=0.5, key_dim=20, threads=1)
    stored = load_file(result.folder / "model.safetensors")
    assert result.report.precision == load(result.folder).precision == "bfloat16"
    assert stored["decoder.layers.0.attention.query_map"].dtype == stored["tokens"].dtype == torch.bfloat16
    native, reference = (load(result.folder, precision="float32", backend=each) for each in ("native", "reference"))
    np.testing.assert_allclose(native.logits(TOKENS), reference.logits(TOKENS), atol=1e-4)
    assert np.abs(load(result.folder, precision="int8").logits(TOKENS) - reference.logits(TOKENS)).mean() < 0.05
