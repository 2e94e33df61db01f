import pytest
from tiny import CONTEXT
from transformers import pipeline

import fourfold


@pytest.mark.parametrize(
    ("name", "mask", "expected"),
    [
        ("FacebookAI/roberta-base", "<mask>", {" port": 0.284, " island": 0.141}),
        ("google-bert/bert-base-uncased", "[MASK]", {"island": 0.147, "dock": 0.076}),
    ],
)
def test_p2_p8_real_fills(name, mask, expected):
    """RoBERTa's positions start past its padding id, packed or not. BERT stores old names and no output matrix."""
    texts = [f"A {mask} sleeps.", f"The ferry leaves the {mask} at noon."]
    _, found = fourfold.load(name, device="cpu").fill(texts, top_k=2)
    assert {label.label: label.score for label in found} == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("family", "mask"), [("bert", "[MASK]"), ("roberta", "<mask>")])
def test_fill_matches_the_pipeline(tiny, load, family, mask):
    texts = [f"The ferry leaves the {mask} at noon.", mask]
    expected = pipeline("fill-mask", str(tiny(family)), device="cpu")(texts)
    for found, reference in zip(load(tiny(family)).fill(texts), expected, strict=True):
        assert [label.label for label in found] == [entry["token_str"] for entry in reference]
        assert [label.score for label in found] == pytest.approx([entry["score"] for entry in reference], rel=1e-3)


def test_a_long_text_is_read_round_its_mask(tiny, load):
    model, half = load(tiny("bert")), (CONTEXT - 2) // 2
    near = "cat " * half + "[MASK]" + " tea" * (half - 1)
    assert model.fill("noon " * 500 + near + " noon" * 500) == model.fill(near)
    assert sum(label.score for label in model.fill(near, top_k=10**6)) == pytest.approx(1)


@pytest.mark.parametrize(("text", "masks"), [("A <mask> sleeps", 0), ("[MASK] [MASK]", 2)])
def test_a_text_needs_one_mask(tiny, load, text, masks):
    with pytest.raises(fourfold.InputError, match=rf"Item 1: The text has {masks} mask tokens. Write \[MASK\] once"):
        load(tiny("bert")).fill(["[MASK]", text])
