import json
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from engines import engine_of, theirs, watch
from tiny import CONTEXT, TEXT

from fourfold.engine import Generation
from fourfold.errors import CheckpointError, InputError, TaskError
from fourfold.families import open_checkpoint
from fourfold.tasks.abilities import require
from fourfold.tasks.answer_freely import answer_freely
from fourfold.tasks.chat import chat, chat_prompt, stream_chat
from fourfold.tasks.generate import generate
from fourfold.tasks.pieces import split
from fourfold.tasks.score import logits, score
from fourfold.tasks.summarize import summarize
from fourfold.tasks.translate import translate

HELLO = [{"role": "user", "content": "Hello"}]
T5_SMALL = "google-t5/t5-small"


def with_template(tiny, template):
    checkpoint = open_checkpoint(tiny("llama"))
    return replace(checkpoint, tokenizer=replace(checkpoint.tokenizer, chat_template=template))


def test_p16_a_template_and_a_tokenizer_that_both_write_bos_give_one(tiny):
    engine = engine_of(tiny("llama"))
    assert engine.checkpoint.tokenizer.encode("a")[0] == 0
    seen = watch(engine)
    (reply,) = chat(engine, [HELLO], max_tokens=8)
    prompt = seen[0][1]
    assert prompt[0] == 0 and prompt.count(0) == 1 and reply.prompt_tokens == len(prompt)
    assert "".join(stream_chat(engine, HELLO, max_tokens=8)) == reply.text and seen[8][1] == prompt


def test_templates_render_as_in_transformers(tiny):
    template = """{{ bos_token }}{% set state = namespace(turns=0) %}
    {% if tools is not none %}{{ tools | tojson(indent=1) }}{% endif %}
    {% for message in messages %}
        {% if message.role == 'skip' %}{% continue %}{% endif %}
        {% set state.turns = state.turns + 1 %}
        {% generation %}{{ message.reasoning_content }}{{ message.content }}{% endgeneration %}
        {{ message.tool_calls | tojson if message.tool_calls }}{{ eos_token }}
    {% endfor %}{{ state.turns }} {{ mood }} {{ strftime_now('%Y') }}{{ 'go' if add_generation_prompt }}\n"""
    messages = [
        {"role": "user", "content": "<b>é</b> {{ 1 + 1 }}"},
        {"role": "skip", "content": "no"},
        {"role": "assistant", "thinking": "Hm. ", "tool_calls": [{"z": "<é>", "a": 1}]},
    ]
    variables = {"tools": [{"name": "f", "about": "ü'"}], "mood": "calm"}
    expected = transformers.AutoTokenizer.from_pretrained(tiny("llama")).apply_chat_template(
        messages, chat_template=template, add_generation_prompt=True, return_dict=False, **variables
    )
    assert chat_prompt(with_template(tiny, template), messages, variables) == expected


@pytest.mark.parametrize("in_files", [True, False])
def test_tools_choose_the_template_that_is_named_for_them(tiny, tmp_path, in_files):
    shutil.copytree(tiny("llama"), tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.jinja"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.chat_template = {
        "default": "\n{{ messages[0].content }}\n  ",
        "tool_use": "  {% macro show(tool) %}{{ tool.name }}{% endmacro %}\n{{ show(tools[0]) }}\n\n",
    }
    tokenizer.save_pretrained(tmp_path, save_jinja_files=in_files)
    for variables in ({}, {"tools": [{"name": "weather"}]}):
        expected = tokenizer.apply_chat_template(HELLO, return_dict=False, **variables)
        assert chat_prompt(open_checkpoint(tmp_path), HELLO, variables) == expected


@pytest.mark.parametrize("template", ["{{ messages.__class__.__mro__ }}", "{{ messages.append(1) }}", "{% if %}"])
def test_a_template_is_sandboxed(tiny, template):
    with pytest.raises(CheckpointError, match="unsafe or damaged"):
        chat_prompt(with_template(tiny, template), HELLO)


def test_a_bad_conversation_is_a_clear_error(tiny):
    with pytest.raises(InputError, match="Roles must alternate"):
        chat_prompt(with_template(tiny, "{{ raise_exception('Roles must alternate') }}"), HELLO)
    for messages in ("Hello", [], ["Hello"], [{"content": "a"}], [{"role": "user"}], [{"role": "user", "content": 1}]):
        with pytest.raises(InputError, match="essage"):
            chat(engine_of(tiny("llama")), [messages])


@torch.no_grad()
def their_logprobs(model, ids, **inputs):
    rows = model(**inputs).logits[0].log_softmax(1)[-len(ids) :]
    return pytest.approx(rows[range(len(ids)), ids].tolist(), abs=1e-4)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_decoders_score_is_the_chain_rule(tiny, family):
    engine, model = engine_of(tiny(family), limits={"step_tokens": 7}), theirs(tiny(family), family)
    ids = engine.checkpoint.tokenizer.encode(TEXT[0])
    (whole,) = score(engine, [TEXT[0]])
    assert whole.token_ids == ids[1:]
    assert whole.logprobs == their_logprobs(model, ids[1:], input_ids=torch.tensor([ids[:-1]]))
    loss = model(torch.tensor([ids]), labels=torch.tensor([ids])).loss
    assert whole.perplexity == pytest.approx(loss.exp().item(), rel=1e-4)
    (rest,) = score(engine, [TEXT[0][9:]], given=TEXT[0][:9])
    assert engine.checkpoint.tokenizer.decode(rest.token_ids) == TEXT[0][9:]
    assert rest.logprobs == whole.logprobs[-len(rest.logprobs) :]


@pytest.mark.parametrize("adds_end", [False, True])
def test_nothing_comes_between_a_text_and_what_is_given(tiny, tmp_path, adds_end):
    """SentencePiece puts a space before a text, and some tokenizers an end token after it."""
    folder = shutil.copytree(tiny("llama"), tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    pieces = ["<unk>", "<s>", "</s>", "<0x0A>", "▁", "a", "b", "▁a", "▁ab"]
    vocabulary, merges = {piece: index for index, piece in enumerate(pieces)}, [("▁", "a"), ("▁a", "b")]
    transformers.LlamaTokenizer(vocabulary, merges, add_bos_token=True, add_eos_token=adds_end).save_pretrained(folder)
    engine = engine_of(folder)
    for given, text, ids in [("a", " ab", [1, 7, 8]), ("a", "b", [1, 7, 6]), ("ab ", "a", [1, 8, 4, 5])]:
        assert score(engine, [text], given=given) == score(engine, [ids[-1:]], given=ids[:-1])
        assert score(engine, [text], given=ids[:-1])[0].token_ids == ids[-1:]


def test_a_text_past_the_context_is_scored_whole_in_windows(tiny):
    engine, model = engine_of(tiny("gpt2")), theirs(tiny("gpt2"), "gpt2")
    ids = random.Random(0).choices(range(5, 300), k=400)
    (result,) = score(engine, [ids])
    assert result.token_ids == ids[1:] and len(result.logprobs) == 399
    assert result.logprobs[:CONTEXT] == score(engine, [ids[: CONTEXT + 1]])[0].logprobs
    assert result.logprobs[-20:] == their_logprobs(model, ids[-20:], input_ids=torch.tensor([ids[-1 - CONTEXT : -1]]))
    with pytest.raises(InputError, match="Item 1: There is nothing to score"):
        score(engine, [ids, [5]])


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_an_encoder_decoder_scores_a_text_given_its_source(tiny, family):
    engine, tokenizer = engine_of(tiny(family)), transformers.AutoTokenizer.from_pretrained(tiny(family))
    sources, targets = ["The cat sleeps", "Tea"], ["Le chat dort", "is ready"]
    for source, target, result in zip(sources, targets, score(engine, targets, given=sources), strict=True):
        inputs = tokenizer(source, text_target=target, return_tensors="pt")
        assert result.logprobs == their_logprobs(theirs(tiny(family), family), inputs.labels[0].tolist(), **inputs)
    for given, message in ((None, "Pass the source"), (sources * 2, "one for each"), (TEXT[0] * 20, "reads at most")):
        with pytest.raises(InputError, match=message):
            score(engine, targets, given=given)


@pytest.mark.parametrize("family", ["bert", "llama", "t5"])
def test_logits_equal_transformers(tiny, family):
    engine, ids, decoder_ids = engine_of(tiny(family), tokenizer=None), [5, 6, 7], [0, 9] if family == "t5" else None
    extra = {"decoder_input_ids": torch.tensor([decoder_ids])} if decoder_ids else {}
    expected = theirs(tiny(family), family)(torch.tensor([ids]), **extra).logits[0].detach()
    np.testing.assert_allclose(logits(engine, ids, decoder_ids), expected, atol=1e-4)
    with pytest.raises(InputError, match="decoder_ids"):
        logits(engine, ids, None if decoder_ids else [0])


@pytest.mark.parametrize(
    ("family", "task", "message"),
    [
        ("bert", "generate", "is an encoder and cannot do `generate`: every token sees .* Use a decoder"),
        ("bert", "tag", "no head that labels tokens"),
        ("gpt2", "chat", "is a decoder .* no chat template"),
        ("gpt2", "translate", "Use an encoder-decoder"),
        ("t5", "fill", "is an encoder-decoder .* Use an encoder with a masked-token head"),
        ("marian", "summarize", "only to translate"),
    ],
)
def test_a_task_that_a_model_cannot_do_says_why_and_what_can(tiny, family, task, message):
    with pytest.raises(TaskError, match=message):
        require(open_checkpoint(tiny(family)), task)


@pytest.mark.parametrize("by_sentence", [False, True])
def test_pieces_fit_and_join_to_the_text(by_sentence):
    rng = random.Random(0)
    atoms = ["word", "Word", "Dr. No", ". ", "! ", "。", ", ", " ", " ", "\n", "\n\n", "x" * 70]
    for _ in range(200):
        text, limit = "".join(rng.choices(atoms, k=rng.randint(1, 80))), rng.randint(8, 120)
        pieces = split(text, lambda texts: [len(text) for text in texts], limit, by_sentence)
        assert "".join(pieces) == text and all(0 < len(piece) <= limit for piece in pieces)


def test_pieces_end_where_sentences_do():
    def words(texts):
        return [len(text.split()) for text in texts]

    text = 'Dr. Watson met J. Doe, e.g. at 3.5 km.\n\n"Stop!" he said. "Why?" She left\nat once.'
    sentences = ["Dr. Watson met J. Doe, e.g. at 3.5 km.\n\n", '"Stop!" he said. ', '"Why?" ', "She left\nat once."]
    assert split(text, words, 99, by_sentence=True) == sentences
    assert words(split("One two three. " * 11, words, 30)) == [18, 15]


@pytest.mark.parametrize(
    "marked",
    [
        "He was 45. |She paid $3.50. |They met on Jan. 3. |It rained.",
        "Am 3. Oktober kam er. |Berlin, 9. Mai. |Im frühen 19. Jahrhundert.",
        "he left. |are you there? |yes, approx. five. |20 people stayed.",
        "Steps:\n|1. Mix it\n|2. Bake it\r\n  |- Eat it\nat once",
    ],
)
def test_numbers_lower_case_and_lists_hide_no_sentence(marked):
    """An encoder-decoder that is given two sentences often translates only one."""
    assert split(marked.replace("|", ""), lambda texts: [1] * len(texts), 99, by_sentence=True) == marked.split("|")


@pytest.mark.parametrize("family", ["t5", "bart", "llama"])
@pytest.mark.parametrize("task", [summarize, lambda *given, **options: translate(*given, target="fr", **options)])
def test_every_word_of_a_long_document_is_read(tiny, family, task):
    spec, unchunked = longer(tiny(family), family), {"step_tokens": 9999}
    engine = engine_of(tiny(family), limits=unchunked, generation={"max_new_tokens": 3}, spec=spec)
    seen = watch(engine)
    document = " ".join(f"The bee {index} sleeps." for index in range(100, 170))
    long, short, blank = task(engine, [document, "Tea", " "])
    read = " ".join(engine.checkpoint.tokenizer.decode(ids) for _, ids in seen if len(ids) > 1)
    assert all(f"The bee {index} sleeps." in read for index in range(100, 170))
    assert len(long.token_ids) > 3 and [short] == task(engine, ["Tea"]) and blank.text == ""
    (limited,) = task(engine, [document], max_tokens=5)
    assert len(limited.token_ids) <= 5
    with pytest.raises(InputError, match=r"Item 1: .* cannot span pieces"):
        task(engine, ["Tea", document], stop=".")


def longer(folder, family):
    """The tiny tokenizer spends most of a decoder's context on the instruction, and rotary positions have no table."""
    spec = open_checkpoint(folder).spec
    return replace(spec, context=400) if family == "llama" else spec


def test_a_source_past_the_models_input_is_refused_not_cut(tiny):
    with pytest.raises(InputError, match=r"Item 1: The source has \d+ tokens, but this model reads at most 150"):
        generate(engine_of(tiny("t5")), ["Tea", TEXT[0] * 20])
    huge = TEXT[0] * 10**5
    with pytest.raises(InputError, match="its first 4800 are already"):
        generate(engine_of(tiny("llama")), [huge])
    with pytest.raises(InputError, match="its first 4800 are already"):
        chat(engine_of(tiny("llama")), [[{"role": "user", "content": huge}]])


def test_a_marian_model_translates_its_own_pair(tiny):
    engine = engine_of(tiny("marian"))
    expected = generate(engine, ["The cat"], max_tokens=5)
    assert translate(engine, ["The cat"], max_tokens=5) == expected
    assert translate(engine, ["The cat"], source="en", target="French", max_tokens=5) == expected
    with pytest.raises(TaskError, match="cannot translate to de: it was trained on en to fr"):
        translate(engine, ["The cat"], target="de")


def test_a_marian_model_may_state_its_languages_in_three_letters(tiny, tmp_path):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"source_lang": "zho", "target_lang": "eng"}))
    engine = engine_of(tiny("marian"), folder=tmp_path)
    expected = generate(engine, ["The cat"], max_tokens=3)
    for source, target in [("zh", "English"), ("zho", "eng"), ("yue", None)]:
        assert translate(engine, ["The cat"], source=source, target=target, max_tokens=3) == expected
    for source, target in [("zh", "fr"), ("en", "zh"), ("ja", None), (None, "deu")]:
        with pytest.raises(TaskError, match="it was trained on zho to eng"):
            translate(engine, ["The cat"], source=source, target=target)


@pytest.mark.parametrize(
    ("written", "context", "expected"),
    [
        ("no", "It is not at noon.", ("no", None, None)),
        ("3", "In 2023, 3.5 or 1,3 became 3.", ("3", 27, 28)),
        ("the island", "To the\r\nisland", ("the\r\nisland", 3, 14)),
        ("Tea", "喝Tea了", ("Tea", 1, 4)),
    ],
)
def test_a_written_answer_is_placed_only_at_whole_words(tiny, monkeypatch, written, context, expected):
    engine = engine_of(tiny("t5"))
    monkeypatch.setattr(engine, "generate", lambda *_, **__: [[Generation(written, [], "stop", 0, 0, [])]])
    ((span,),) = answer_freely(engine, ["What?"], [context])
    assert (span.text, span.start, span.end) == expected


def test_an_instruction_tuned_t5_is_told_any_pair_that_it_can_spell(tiny):
    engine = engine_of(tiny("mt5"), task_settings={"translation_en_to_de": {"prefix": "unused"}})
    seen = watch(engine)
    translate(engine, ["Le chat"], source="fr", target="en", max_tokens=1)
    assert engine.checkpoint.tokenizer.decode(seen[0][1]) == "translate French to English: Le chat"
    with pytest.raises(TaskError, match="lacks the letters of Japanese"):
        translate(engine, ["The cat"], target="ja")
    for target in (None, "xx", 3):
        with pytest.raises(InputError, match="language"):
            translate(engine, ["Le chat"], source="fr", target=target)


class TestT5Small:
    def test_it_translates_its_own_pairs_with_its_own_settings(self):
        engine = engine_of(T5_SMALL)
        (result,) = translate(engine, ["The house is wonderful."], source="en", target="de")
        assert (result.text, result.finish_reason) == ("Das Haus ist wunderbar.", "stop")
        prompt = "translate English to German: The house is wonderful."
        assert [result] == generate(engine, [prompt], beams=4, early_stopping=True)
        with pytest.raises(TaskError, match="cannot translate from de to en: it was trained on en to de, en to fr"):
            translate(engine, ["Das Haus"], source="de", target="en")
        with pytest.raises(InputError, match="Give the source and target"):
            translate(engine, ["The house"])

    def test_a_long_translation_keeps_every_sentence_and_paragraph(self):
        document = "\n\n".join(f"I have {n} books. He has {n + 1} cars." for n in range(20, 56, 2))
        (result,) = translate(engine_of(T5_SMALL), [document], target="de", beams=1)
        paragraphs = result.text.split("\n\n")
        assert len(paragraphs) == 18 and result.finish_reason == "stop"
        assert all(f"{20 + 2 * i} " in text and f"{21 + 2 * i} " in text for i, text in enumerate(paragraphs))

    def test_a_short_passage_is_translated_a_sentence_at_a_time(self):
        engine, sentences = engine_of(T5_SMALL), ["A man sleeps.", "Two dogs play in the snow!", "Is it cold?"]
        alone = [result.text for result in translate(engine, sentences, target="de", beams=1)]
        assert translate(engine, [" ".join(sentences)], target="de", beams=1)[0].text == " ".join(alone)
        (limited,) = translate(engine, [" ".join(sentences)], target="de", beams=1, max_tokens=12)
        assert (len(limited.token_ids), limited.finish_reason) == (12, "length")
        assert " ".join(alone).startswith(limited.text) and len(limited.text) > len(alone[0])

    def test_it_answers_from_the_end_of_a_long_context(self):
        context = "The weather was mild that day. " * 12 + "The ferry to Lisbon is captained by Maria Costa."
        (spans,) = answer_freely(engine_of(T5_SMALL, input_limit=64), ["Who captains the ferry?"], [context], top_k=2)
        assert spans[0].text == context[spans[0].start : spans[0].end] == "Maria Costa"
        assert len(spans) == 2 and 1 >= spans[0].score > 0.5
