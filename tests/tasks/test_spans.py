"""`tag` and `answer`, and the windows and words under them."""

import unicodedata
from copy import deepcopy
from itertools import pairwise

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_equal
from tiny import CONTEXT, TEXT
from tokenizers import normalizers
from transformers import pipeline

import fourfold
from fourfold.families import open_checkpoint
from fourfold.tasks.tag import entities, parse_tag
from fourfold.tasks.windows import centres, overlapping
from fourfold.tasks.words import split_words

FILLER = "The weather was mild that day. "
PIECES = [
    "cat",
    "Lisbon",
    " ",
    "  ",
    "\r\n",
    ".",
    "東京",
    "🦊",
    "👩🏽‍🚀",
    "é",
    "e\u0301",
    "\0",
    "\u200b",
    "İ",
    "ﬁ",
    "[SEP]",
]
quick = settings(max_examples=40, deadline=None, derandomize=True)


@quick
@given(st.integers(1, 3000), st.integers(1, 600))
def test_every_token_is_read_once_and_away_from_the_edges(length, room):
    windows = overlapping(length, room)
    kept = centres(windows)
    assert [token for centre in kept for token in centre] == list(range(length))
    assert sum(map(len, windows)) <= length * 3 / 2
    for window, centre in zip(windows, kept, strict=True):
        assert centre and len(window) <= room and window.start <= centre.start and centre.stop <= window.stop
        assert window.start == 0 or centre.start - window.start >= min(64, room // 6)
        assert window.stop == length or window.stop - centre.stop >= min(64, room // 6)


@pytest.mark.parametrize("family", ["roberta", "t5"])
def test_words_are_split_from_spaces_and_punctuation_but_not_inside_a_character(tiny, family):
    text = "  Then Lisbon,\n(Jose\u0301) 🦊 👩🏽‍🚀 हिन्दी ready"
    words = split_words(open_checkpoint(tiny(family)).tokenizer, text)
    found = [text[start:end] for start, end in zip(words.starts, words.ends, strict=True)]
    assert found == ["Then", "Lisbon", ",", "(", "Jose\u0301", ")", "🦊", "👩🏽‍🚀", "हिन्दी", "ready"]


@pytest.mark.parametrize("family", ["bert", "roberta", "t5"])
def test_tokenizing_a_long_text_in_stretches_changes_nothing(tiny, load, monkeypatch, family):
    model, text = load(tiny(family, None)), "  ".join(TEXT) + "\n🦊 東京 "
    vectors, words = model.embed(["Tea", text, "cat"]), split_words(model.checkpoint.tokenizer, text)
    monkeypatch.setattr("fourfold.tasks.windows.STRETCH", 11)
    monkeypatch.setattr("fourfold.tasks.reader.STRETCH", 11)
    assert_equal(vars(split_words(model.checkpoint.tokenizer, text)), vars(words))
    assert_equal(model.embed(["Tea", text, "cat"]), vectors)


def test_a_normaliser_that_drops_or_joins_characters_moves_no_word(tiny):
    def found(tokenizer, text):
        words = split_words(tokenizer, text)
        return [text[start:end] for start, end in zip(words.starts, words.ends, strict=True)]

    sentencepiece = open_checkpoint("google-t5/t5-small").tokenizer
    assert found(sentencepiece, "\x1b\x01Angela Merkel of Ber\xadlin") == ["Angela", "Merkel", "of", "Ber\xadlin"]
    composing, seoul = deepcopy(open_checkpoint(tiny("roberta")).tokenizer), unicodedata.normalize("NFD", "서울")
    composing.backend.normalizer = normalizers.NFC()
    assert found(composing, f"{seoul} Bonn") == [seoul, "Bonn"]


def test_text_without_spaces_is_not_one_word(tiny):
    words = split_words(open_checkpoint(tiny("roberta")).tokenizer, "東京へBob")
    assert list(zip(words.starts, words.ends, strict=True)) == [(0, 1), (1, 2), (2, 3), (3, 6)]


@pytest.mark.parametrize("family", ["bert", "roberta"])
@quick
@given(text=st.lists(st.sampled_from(PIECES), max_size=150).map("".join))
@example(text="")
@example(text=" \n ")
def test_offsets_are_exact_in_any_text(tiny, load, family, text):
    tagged, answers = load(tiny(family, "tags")).tag(text), load(tiny(family, "spans")).answer("Where?", text, 3)
    for span in tagged + answers:
        assert span.text == text[span.start : span.end] == span.text.strip() != ""
        assert 0 < span.score <= 1
    assert all(earlier.end <= later.start for earlier, later in pairwise(tagged))
    assert answers or "cat" not in text


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ("B-PER I-PER B-PER O I-LOC I-PER", [(0, 1, "PER"), (2, 2, "PER"), (4, 4, "LOC"), (5, 5, "PER")]),
        ("S-A B-A E-A I-A U-A B-A L-A", [(0, 0, "A"), (1, 2, "A"), (3, 3, "A"), (4, 4, "A"), (5, 6, "A")]),
        ("NOUN NOUN B-WORK-OF-ART I-WORK-OF-ART", [(0, 1, "NOUN"), (2, 3, "WORK-OF-ART")]),
    ],
)
def test_tagging_schemes(labels, expected):
    assert list(entities([parse_tag(label) for label in labels.split()])) == expected


def test_tag_matches_the_pipeline(tiny, load):
    texts = [*TEXT, "Zebras gallop, unbothered."]
    theirs = pipeline("token-classification", str(tiny("bert", "tags")), aggregation_strategy="first", device="cpu")
    found = [span for spans in load(tiny("bert", "tags")).tag(texts) for span in spans]
    expected = [entity for entities in theirs(texts) for entity in entities]
    assert len(found) > 10
    assert [(s.start, s.end, s.label) for s in found] == [(e["start"], e["end"], e["entity_group"]) for e in expected]
    assert [span.score for span in found] == pytest.approx([entity["score"] for entity in expected], abs=1e-5)


def test_p7_an_entity_past_the_limit_is_found():
    """708 tokens, of which the model reads 512 at once."""
    model = fourfold.load("dslim/bert-base-NER", device="cpu")
    long, odd = model.tag([FILLER * 100 + "Then the train reached Lisbon.", "🦊 東 Angela Merkel flew to São Paulo."])
    assert [(span.text, span.start, span.label) for span in long] == [("Lisbon", 3123, "LOC")]
    assert [(span.text, span.start, span.label) for span in odd] == [
        ("Angela Merkel", 4, "PER"),
        ("São Paulo", 26, "LOC"),
    ]


def test_p7_an_answer_is_found_anywhere_in_a_long_context():
    model = fourfold.load("distilbert/distilbert-base-cased-distilled-squad", device="cpu")
    # At the end, and astride the first window's edge.
    contexts = [FILLER * before + "Then the train reached Lisbon. " + FILLER * (100 - before) for before in (100, 71)]
    found = model.answer("Which city did the train reach?", contexts)
    assert [(span.text, span.start) for (span,) in found] == [("Lisbon", 3123), ("Lisbon", 2224)]


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_answers_are_the_likeliest_spans_in_transformers(tiny, load, oracle, family):
    tokenizer, model = oracle(family, "spans")
    question, context = "Where is the ferry?", "The ferry leaves the island at noon and the train reaches Lisbon"
    inputs = tokenizer(question, context, return_tensors="pt")
    inside = [token for token, part in enumerate(inputs.sequence_ids()) if part == 1]
    output = model(**inputs)
    starts, ends = (logits[0, [0, *inside]].softmax(0)[1:] for logits in (output.start_logits, output.end_logits))
    chances = torch.outer(starts, ends)
    words = [inputs.word_to_chars(inputs.token_to_word(token), sequence_index=1) for token in inside]
    expected = {}
    for first, start in enumerate(words):
        for last, end in enumerate(words):
            if start.start <= end.start:
                place = (start.start + (context[start.start] == " "), end.end)
                expected[place] = max(expected.get(place, 0), float(chances[first, last]))
    found = load(tiny(family, "spans")).answer(question, context, top_k=5, max_tokens=100)
    assert [(span.start, span.end) for span in found] == sorted(expected, key=expected.get, reverse=True)[:5]
    assert [span.score for span in found] == pytest.approx(sorted(expected.values(), reverse=True)[:5], rel=1e-3)


def test_answer_limits(tiny, load):
    model = load(tiny("bert", "spans"))
    assert {len(span.text.split()) for span in model.answer("Where?", "cat tea " * 200, 10**4, max_tokens=2)} == {1, 2}
    with pytest.raises(fourfold.InputError, match=f"Item 1: The question has {CONTEXT} tokens"):
        model.answer(["Where?", "cat " * CONTEXT], "tea")
    with pytest.raises(fourfold.InputError, match="2 questions and 3 contexts"):
        model.answer(["a", "b"], ["a", "b", "c"])
    with pytest.raises(fourfold.InputError, match="temperature"):
        model.answer("Where?", "tea", temperature=0)
