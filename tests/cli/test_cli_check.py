"""`check` passes what is right and catches what is wrong."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import fourfold
from fourfold.analysis import check as checking
from fourfold.analysis.check import check

TEXT = "The ferry leaves the island at noon."


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    monkeypatch.setattr(checking, "_TIMED_SECONDS", 1e-9)


@pytest.mark.parametrize(
    ("family", "head"),
    [
        ("bert", "tokens"),
        ("bert", "tags"),
        ("bert", "spans"),
        ("bart", "classes"),
        ("llama", "tokens"),
        ("t5", "tokens"),
    ],
)
def test_every_kind_of_head_agrees_in_float32(tiny, loaded, family, head):
    model = loaded(str(tiny(family, head=head)))
    report = check(model, [TEXT, "Tea is ready! " * 50])
    assert report.agrees and report.same_token_ids
    assert [each.head for each in report.heads] == list(model.checkpoint.spec.heads)
    assert all(each.max_error < 1e-4 and each.top1 in (None, 1) for each in report.heads)
    generates = family in ("llama", "t5")
    assert (report.greedy.same_tokens == report.greedy.tokens > 0) if generates else report.greedy is None


def test_int8_differs_but_by_no_more_than_it_should(cli, tiny):
    [report] = cli("check", tiny("bert"), "--threads=1", "--precision", "int8", "--json").objects
    assert report["agrees"] and report["precision"] == "int8"
    assert all(head["max_error"] > 1e-4 and head["speed"]["transformers"] > 0 for head in report["heads"])


@pytest.mark.parametrize("fault", [lambda rows: rows * 1.001, lambda rows: rows * np.nan])
def test_a_wrong_output_fails(cli, tiny, monkeypatch, fault):
    forward = fourfold.engine.Engine.forward
    assert "They agree" in cli("check", tiny("bert"), "--threads=1", TEXT).out
    monkeypatch.setattr(fourfold.engine.Engine, "forward", lambda *args: [fault(rows) for rows in forward(*args)])
    outcome = cli("check", tiny("bert"), "--threads=1", TEXT)
    assert outcome.status == 4 and "They disagree" in outcome.out


def test_wrong_generation_fails_although_the_logits_agree(tiny, loaded, monkeypatch):
    model = loaded(str(tiny("llama")))
    generate = model.generate

    def wrong_at_the_fourth(*args, **options):
        right = generate(*args, **options)
        return replace(right, token_ids=[*right.token_ids[:3], right.token_ids[3] ^ 1, *right.token_ids[4:]])

    monkeypatch.setattr(model, "generate", wrong_at_the_fourth)
    report = check(model, TEXT)
    assert all(head.agrees for head in report.heads)
    assert (report.greedy.same_tokens, report.agrees) == (3, False)


def test_a_checkpoint_without_a_tokenizer_runs_on_ids_and_its_own_code_never_runs(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model", ignore=shutil.ignore_patterns("token*", "chat*"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoModelForCausalLM": "own.Model"}}))
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    report = check(folder, threads=1)
    assert report.agrees and report.same_token_ids is None
    assert not (tmp_path / "ran").exists()


def test_a_model_that_transformers_lacks_is_a_message(cli, tiny):
    cli("check", tiny("ced")).fails("transformers cannot load")


@pytest.mark.parametrize("text", [" ", "\u200b"])
def test_a_text_with_no_tokens_is_a_message(tiny, loaded, text):
    with pytest.raises(fourfold.InputError, match="no text to compare on"):
        check(loaded(str(tiny("bert"))), text)


def test_a_narrow_cache_is_named_as_the_cause_and_no_timing_is_helped_by_the_prefix_cache(tiny):
    model = fourfold.load(tiny("llama"), kv="fp8", backend="reference", threads=1)
    report = check(model, TEXT * 3)
    assert str(report).endswith("Try a wider --kv.")
    assert model.engine.usage().cached_tokens == 0
