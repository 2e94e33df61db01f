"""Ids and text beside transformers', whichever files a tokenizer ships."""

import functools
import json

import pytest
from beside_transformers import copied, edit_json
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tiny import TEXT, spm_model
from transformers import AutoTokenizer

from fourfold.errors import CheckpointError, InputError
from fourfold.families import open_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:.*sacremoses")

PIECES = [
    *" ".join(TEXT).split(),
    " ",
    " ",
    " ",
    "\n",
    " ,",
    "Z",
    "é",
    "ﬁ",
    "🦊",
    "猫",
    "</s>",
    "[MASK]",
    "<mask>",
    ">>fra<<",
]


@functools.cache
def both(folder):
    return open_checkpoint(folder).tokenizer, AutoTokenizer.from_pretrained(folder)


def assert_same(folder, text):
    ours, theirs = both(folder)
    ids = theirs(text).input_ids
    assert ours.encode(text) == ids
    assert (
        ours.encode_batch([text, "a"], special_tokens=False) == theirs([text, "a"], add_special_tokens=False).input_ids
    )
    assert ours.encode_target(text) == theirs(text_target=text).input_ids
    assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    assert ours.uses_segments == ("token_type_ids" in theirs(text))


@pytest.mark.parametrize("family", ["bert", "roberta", "gpt2", "llama", "qwen2", "t5", "marian"])
@settings(max_examples=40, deadline=None, derandomize=True)
@given(text=st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
@example(text=">>fra<< The cat sleeps")
def test_ids_and_text_equal_transformers(tiny, family, text):
    assert_same(tiny(family), text)


def bare(folder, tmp_path):
    folder = copied(folder, tmp_path)
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    for path in folder.glob("tokenizer*"):
        path.unlink()
    return folder, model


def test_only_a_vocab_txt(tiny, tmp_path):
    folder, model = bare(tiny("bert"), tmp_path)
    (folder / "vocab.txt").write_text("\n".join(sorted(model["vocab"], key=model["vocab"].get)))
    assert_same(folder, TEXT[0])
    assert both(folder)[0].encode(TEXT[0]) == both(tiny("bert"))[0].encode(TEXT[0])


def test_only_a_sentencepiece_model(tiny, tmp_path):
    folder, _ = bare(tiny("t5"), tmp_path)
    (folder / "spiece.model").write_bytes(spm_model())
    assert_same(folder, TEXT[3])
    assert both(folder)[0].decode(both(folder)[0].encode(TEXT[3])) == TEXT[3]


def test_no_tokenizer_is_invented(tiny, tmp_path):
    folder, _ = bare(tiny("bert"), tmp_path)
    edit_json(folder / "tokenizer_config.json", do_lower_case=True)
    assert open_checkpoint(folder).tokenizer is None
    (folder / "merges.txt").write_text("a b")
    with pytest.raises(CheckpointError, match="none of its files is the vocabulary"):
        open_checkpoint(folder)


@pytest.mark.parametrize("family", ["t5", "llama"])
def test_the_tokenizers_own_settings(tiny, tmp_path, family):
    folder = copied(tiny(family), tmp_path)
    edit_json(folder / "tokenizer_config.json", clean_up_tokenization_spaces=True, split_special_tokens=True)
    assert_same(folder, "It is n't , is it ? </s>")


def test_marians_backend_gives_offsets_for_the_same_ids(tiny):
    tokenizer = both(tiny("marian"))[0]
    assert tokenizer.backend.encode(TEXT[0]).ids == tokenizer.encode(TEXT[0])


@pytest.mark.parametrize("family", ["bert", "marian"])
@pytest.mark.parametrize("text", ["a\ud800", None])
def test_what_is_not_text(tiny, family, text):
    with pytest.raises(InputError, match="valid Unicode"):
        both(tiny(family))[0].encode(text)
