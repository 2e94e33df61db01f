"""Text as it comes: whole characters, stop strings, JSON, and readers who leave."""

import json
import random
from dataclasses import replace

import pytest
import tokenizers
from engines import engine_of, script
from tiny import TEXT

from fourfold.engine.text import Speller, Transcript
from fourfold.errors import InputError, TaskError
from fourfold.families import open_checkpoint
from fourfold.families.tokenizer import Tokenizer
from fourfold.tasks.generate import generate, stream

LONG = {"max_tokens": 60, "min_tokens": 60}


def byte_fallback_tokenizer():
    """As Llama 2's: a space is part of the next word, and a rare character is spelled in bytes."""
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a", "b", "▁b"]
    model = tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, [("▁", "a"), ("▁", "b")], byte_fallback=True)
    backend, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return Tokenizer(backend, {}, None, False)


def pieces_of(speller, tokens, stops=(), continues=False):
    transcript = Transcript(speller, stops, continues)
    return [*map(transcript.add, tokens), transcript.close()]


def test_p14_a_character_split_over_tokens_is_streamed_whole(tiny):
    """GPT-2 spells the fox emoji as three tokens."""
    speller = Speller(open_checkpoint("openai-community/gpt2").tokenizer)
    assert pieces_of(speller, [8582, 99, 232]) == ["", "", "🦊", ""]
    assert "".join(pieces_of(speller, [8582, 99])) == speller.whole([8582, 99], (), False) == "\ufffd"

    engine = engine_of(tiny("gpt2"))
    tokens = engine.checkpoint.tokenizer.encode("a🦊b")
    script(engine, tokens)
    assert list(stream(engine, "x", max_tokens=len(tokens))) == ["a", "🦊", "b"]
    assert "".join(stream(engine, "x", max_tokens=3)) == generate(engine, ["x"], max_tokens=3)[0].text == "a\ufffd"


def test_a_special_tokens_name_is_a_stop_string(tiny):
    engine = engine_of(tiny("gpt2"))
    script(engine, engine.checkpoint.tokenizer.encode("a<unk>b <<s>c"))
    pieces = stream(engine, "x", stop="<s>")
    assert "".join(pieces) == "ab <"
    for result in (pieces.result, *generate(engine, ["x"], stop="<s>", beams=2)):
        assert (result.text, result.finish_reason) == ("ab <", "stop")

    engine = engine_of(tiny("bart"), generation={"forced_bos_token_id": 0})
    script(engine, engine.checkpoint.tokenizer.encode("a", special_tokens=False))
    assert "".join(stream(engine, "x", stop="<s>", max_tokens=4)) == "aa"


@pytest.mark.parametrize("stop", ["END OF LIST", ["never", "END OF LIST", "OF LIST c"]])
def test_p15_no_part_of_a_stop_string_is_sent(tiny, stop):
    engine = engine_of(tiny("gpt2"))
    script(engine, engine.checkpoint.tokenizer.encode("a, END OF, b END OF LIST c"))
    pieces = stream(engine, "x", stop=stop)
    assert "".join(pieces) == "a, END OF, b "
    for result in (pieces.result, *generate(engine, ["x"], stop=stop), *generate(engine, ["x"], stop=stop, beams=2)):
        assert (result.text, result.finish_reason) == ("a, END OF, b ", "stop")
    assert "".join(stream(engine, "x", stop=stop, max_tokens=5)) == generate(engine, ["x"], max_tokens=5)[0].text


@pytest.mark.parametrize("kind", ["gpt2", "t5", "t5 with clean-up", "marian", "byte fallback"])
def test_pieces_join_to_the_whole_text_however_tokens_fall(tiny, kind):
    tokenizer = (
        byte_fallback_tokenizer() if kind == "byte fallback" else open_checkpoint(tiny(kind.split()[0])).tokenizer
    )
    tokenizer = replace(tokenizer, cleans_spaces=True) if "clean-up" in kind else tokenizer
    speller, rng = Speller(tokenizer), random.Random(0)
    words = [*TEXT[3].split(), "n't", "'s", "'", "'ve", ".", ",", "!", "🦊", "日本", "a", "b"]
    for trial in range(150):
        tokens = tokenizer.encode(" ".join(rng.choices(words, k=10)), special_tokens=False)
        for _ in range(trial % 3):
            tokens.insert(rng.randrange(len(tokens)), rng.randrange(340))
        text = tokenizer.decode(tokens)
        if "\ufffd" not in text:
            assert "".join(pieces_of(speller, tokens)) == text
            start = rng.randrange(len(text))
            stop = text[start : start + 6]
            assert "".join(pieces_of(speller, tokens, [stop])) == text[: text.index(stop)]
        assert "".join(pieces_of(speller, tokens, continues=True)) == speller.whole(tokens, (), continues=True)


def test_a_continuation_keeps_its_first_space_and_a_reply_does_not():
    speller = Speller(byte_fallback_tokenizer())
    tokens = speller.tokenizer.encode("b a")
    assert (speller.whole(tokens, (), continues=True), speller.whole(tokens, (), continues=False)) == (" b a", "b a")


def test_decoding_work_is_linear_in_length(tiny, monkeypatch):
    tokenizer, decoded, decode = open_checkpoint(tiny("gpt2")).tokenizer, [], Tokenizer.decode
    monkeypatch.setattr(Tokenizer, "decode", lambda self, ids: decoded.append(len(ids)) or decode(self, ids))
    for tokens in (tokenizer.encode(TEXT[0]) * 100, tokenizer.encode("🦊")[:1] * 2000, [1] * 2000):
        pieces_of(Speller(tokenizer), tokens, ["stop"])
    assert max(decoded) <= 128
    decoded.clear()
    generate(script(engine_of(tiny("gpt2")), tokenizer.encode(TEXT[0])), ["x"], **LONG)
    assert len(decoded) <= 2  # with no stream and no stop string, only at the end


@pytest.mark.parametrize("search", [{}, {"temperature": 1, "seed": 1}, {"beams": 2}], ids=str)
@pytest.mark.parametrize("family", ["llama", "t5", "ced"])
def test_a_stream_equals_generate(tiny, family, search):
    engine = engine_of(tiny(family))
    (whole,) = generate(engine, ["The cat"], **LONG, **search)
    pieces = stream(engine, "The cat", **LONG, **search)
    assert "".join(pieces) == whole.text and pieces.result == whole


def test_a_slow_or_abandoned_stream_blocks_nobody_and_frees_its_pages(tiny):
    engine = engine_of(tiny("llama"), limits={"page_limit": 6})
    (whole,) = generate(engine, ["The cat"], **LONG)
    slow = stream(engine, "The cat", **LONG)
    first = next(slow)
    assert generate(engine, ["The cat"] * 2, **LONG) == [whole] * 2
    assert first + "".join(slow) == whole.text

    closed, dropped = stream(engine, "The cat", **LONG), stream(engine, "A bee", **LONG)
    next(closed), next(dropped)
    assert engine.cache.pool.used == 2
    closed.close()
    del dropped
    assert engine.cache.pool.used == 0 and not engine.driver.step()


def test_a_stream_is_checked_before_it_is_read(tiny):
    for options in ({"n": 2}, {"top_p": 2}, {"max_tokens": 500}):
        with pytest.raises(InputError):
            stream(engine_of(tiny("llama")), "The cat", **options)


def test_ids_need_no_tokenizer(tiny):
    (with_text,) = generate(engine_of(tiny("llama")), [[5, 6]], max_tokens=5)
    engine = engine_of(tiny("llama"), tokenizer=None)
    assert generate(engine, [[5, 6]], max_tokens=5) == [replace(with_text, text="")]
    for prompt, options in (("text", {}), ([5], {"stop": "a"}), ([5], {"json_schema": {}})):
        with pytest.raises(TaskError, match="no tokenizer"):
            generate(engine, [prompt], **options)


SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 5}, "size": {"enum": [1, 20]}, "ok": {"type": "boolean"}},
    "required": ["name", "size", "ok"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("search", [{"temperature": 1, "top_k": 50, "seed": 0, "n": 4}, {"beams": 3, "n": 2}], ids=str)
@pytest.mark.parametrize("family", ["llama", "bart"])
def test_even_a_random_model_follows_a_json_schema(tiny, family, search):
    engine = engine_of(tiny(family), generation={"forced_bos_token_id": 0})
    (results,) = generate(engine, ["The cat"], json_schema=SCHEMA, **search)
    for result in results:
        value = json.loads(result.text)
        assert list(value) == ["name", "size", "ok"] and result.finish_reason == "stop"
        assert len(value["name"]) <= 5 and value["size"] in (1, 20) and isinstance(value["ok"], bool)


@pytest.mark.parametrize("schema", ["{not json", {"type": "dog"}, {"enum": {1, 2}}, {"$ref": "#/nowhere"}, 5])
def test_a_bad_schema_is_a_clear_error(tiny, schema):
    with pytest.raises(InputError, match="json_schema"):
        generate(engine_of(tiny("llama")), ["The cat"], json_schema=schema)
