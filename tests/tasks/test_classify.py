import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sentence_transformers import CrossEncoder
from tiny import CONTEXT, TEXT
from transformers import pipeline

import fourfold

NLI = {"id2label": {0: "ENTAILMENT", 1: "CONTRADICTION", 2: "NEUTRAL"}}
BART_NLI = {"id2label": {0: "contradiction", 1: "neutral", 2: "entailment"}}
TOPICS = ["tea", "a cat", "the weather in summer"]


def assert_same(labels, expected):
    assert [label.label for label in labels] == list(expected)
    assert_allclose([label.score for label in labels], list(expected.values()), atol=1e-5)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("bert", {}),
        ("bert", {"problem_type": "multi_label_classification"}),
        ("bert", {"problem_type": "regression", "num_labels": 1}),
        ("bert", {"num_labels": 1}),
        ("roberta", {}),
        ("distilbert", {}),
        ("llama", {}),
        ("bart", BART_NLI),
    ],
)
def test_texts_and_pairs_match_the_pipeline(tiny, load, family, config):
    folder = tiny(family, "classes", **config)
    theirs = pipeline("text-classification", str(folder), top_k=None, device="cpu")
    expected = theirs([TEXT[0], {"text": TEXT[1], "text_pair": "Tea is ready!"}, TEXT[3]])
    found = load(folder).classify([TEXT[0], (TEXT[1], "Tea is ready!"), TEXT[3]])
    for labels, reference in zip(found, expected, strict=True):
        assert_same(labels, {entry["label"]: entry["score"] for entry in reference})
    assert load(folder).classify((TEXT[1], "Tea is ready!")) == found[1]


def test_a_long_text_gets_the_mean_of_its_windows_by_tokens(tiny, load):
    model, room = load(tiny("bert", "classes")), CONTEXT - 2
    first, second = model.classify(["cat " * room, "ferry " * 20])
    rest = {label.label: label.score for label in second}
    expected = {label.label: (room * label.score + 20 * rest[label.label]) / (room + 20) for label in first}
    text = "cat " * room + "ferry " * 20
    assert {label.label: label.score for label in model.classify(text)} == pytest.approx(expected)
    assert model.classify(text, truncate=True) == first


@pytest.mark.parametrize(("first", "second"), [(10, 200), (200, 10), (100, 100), (160, 90), (74, 75), (200, 300)])
def test_truncated_pairs_are_cut_as_transformers_cuts_them(tiny, load, oracle, first, second):
    tokenizer, model = oracle("bert", "classes")
    pair = "cat " * first, "ferry " * second
    logits = model(**tokenizer(*pair, truncation=True, max_length=CONTEXT, return_tensors="pt")).logits[0]
    scores = [label.score for label in load(tiny("bert", "classes")).classify(pair, truncate=True)]
    assert_allclose(scores, logits.softmax(0).sort(descending=True).values, atol=1e-5)


def test_two_long_texts_are_refused_rather_than_cut(tiny, load):
    with pytest.raises(fourfold.InputError, match=r"Item 1: .* 200 tokens.*truncate=True"):
        load(tiny("bert", "classes")).classify(["tea", ("cat " * 200, "ferry " * 300)])


@pytest.mark.parametrize(
    ("labels", "options"),
    [(TOPICS, {}), (TOPICS, {"multi_label": True, "hypothesis_template": "It is about {}!"}), (["tea"], {})],
)
def test_zero_shot_matches_the_pipeline(tiny, load, labels, options):
    folder = tiny("bart", "classes", **BART_NLI)
    expected = pipeline("zero-shot-classification", str(folder), device="cpu")(TEXT[:2], labels, **options)
    for found, reference in zip(load(folder).classify(TEXT[:2], labels, **options), expected, strict=True):
        assert_same(found, dict(zip(reference["labels"], reference["scores"], strict=True)))


def test_zero_shot_finds_contradiction_by_name_and_reads_every_window(tiny, load, oracle):
    tokenizer, theirs = oracle("bert", "classes", **NLI)
    room = CONTEXT - 3 - 1
    pieces = ["cat " * room, "ferry " * 9]
    chances = [theirs(**tokenizer(piece, "tea", return_tensors="pt")).logits[0, :2].softmax(0)[0] for piece in pieces]
    found = load(tiny("bert", "classes", **NLI)).classify("".join(pieces), ["tea"], hypothesis_template="{}")
    assert_same(found, {"tea": np.average(chances, weights=[room, 9])})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": "tea, cats"}, "list of different names"),
        ({"labels": []}, "list of different names"),
        ({"labels": ["tea", "tea"]}, "list of different names"),
        ({"labels": ["tea", None]}, "^Each label must be a string"),
        ({"labels": TOPICS, "hypothesis_template": "No place."}, "needs one {}"),
        ({"hypothesis_template": "{}"}, "Give labels"),
        ({"labels": ["tea " * 200]}, "longest hypothesis"),
    ],
)
def test_bad_zero_shot_options(tiny, load, options, message):
    with pytest.raises(fourfold.InputError, match=message):
        load(tiny("bert", "classes", **NLI)).classify("A cat sleeps", **options)


def test_zero_shot_needs_an_entailment_model(tiny, load):
    with pytest.raises(fourfold.TaskError, match=r"encoder.*negative, neutral, positive.*bart-large-mnli"):
        load(tiny("bert", "classes")).classify("A cat sleeps", TOPICS)


def test_p6_the_document_has_its_own_segment_id(load):
    """With every segment id 0 this logit would be -5.107. The checkpoint asks for no activation."""
    model = load("cross-encoder/ms-marco-MiniLM-L6-v2")
    query, bees = "how long do bees live", "A worker bee lives about six weeks in summer."
    first, second = model.rerank(query, ["Tea is ready.", bees])
    assert (first.index, second.index) == (1, 0)
    assert (first.score, model.rerank_scale) == (pytest.approx(7.483, abs=1e-3), "logit")


def test_a_long_document_gets_its_best_window(tiny, load):
    model, room = load(tiny("bert", "classes", num_labels=1)), CONTEXT - 4
    for words in (["cat"] * 60 + ["ferry"] * 140, ["ferry"] * 60 + ["cat"] * 140):
        ranked = model.rerank("tea", [" ".join(words[:room]), " ".join(words[room - room // 3 :])])
        assert model.rerank("tea", [" ".join(words)])[0].score == ranked[0].score > ranked[1].score


def test_rerank_matches_a_cross_encoder(tiny, load):
    folder = tiny("bert", "classes", num_labels=1)
    expected = CrossEncoder(str(folder), device="cpu").rank("How long do bees live?", TEXT)
    found = load(folder).rerank("How long do bees live?", TEXT)
    assert [each.index for each in found] == [each["corpus_id"] for each in expected]
    assert_allclose([each.score for each in found], [each["score"] for each in expected], atol=1e-5)
    assert load(folder).rerank_scale == "probability"
    assert load(folder).rerank("How long do bees live?", TEXT, top_k=2) == found[:2]


def test_a_cross_encoders_default_prompt_goes_before_the_first_text(tiny, load, tmp_path):
    plain = str(tiny("bert", "classes", num_labels=1))
    theirs = CrossEncoder(plain, device="cpu", prompts={"ask": "the question: "}, default_prompt_name="ask")
    theirs.save_pretrained(str(tmp_path), create_model_card=False)
    expected = pytest.approx(float(theirs.predict(("tea", TEXT[0]))), abs=1e-5)
    assert load(tmp_path).rerank("tea", [TEXT[0]])[0].score == expected
    assert load(tmp_path).classify(("tea", TEXT[0]))[0].score == expected


def test_rerank_with_two_classes_gives_the_seconds_probability(tiny, load, oracle):
    tokenizer, model = oracle("bert", "classes", num_labels=2)
    expected = torch.softmax(model(**tokenizer("tea", TEXT[0], return_tensors="pt")).logits[0], 0)[1]
    (found,) = load(tiny("bert", "classes", num_labels=2)).rerank("tea", [TEXT[0]])
    assert found.score == pytest.approx(float(expected), abs=1e-5)
    with pytest.raises(fourfold.TaskError, match="cross-encoder"):
        load(tiny("bert", "classes", id2label={0: "NEGATIVE", 1: "POSITIVE"})).rerank("tea", TEXT)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_decoder_looks_past_an_end_token_that_is_also_its_padding(tiny, load, family):
    folder = tiny(family, "classes", pad_token_id=2)
    (expected,) = pipeline("text-classification", str(folder), top_k=None, device="cpu")(["The cat</s>"])
    assert_same(load(folder).classify("The cat</s>"), {entry["label"]: entry["score"] for entry in expected})
