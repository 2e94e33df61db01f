"""Rows become the right examples, nothing is lost on the way, and bad input is refused with its place."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lessons import job_for, rows, sentences
from tiny import CONTEXT

import fourfold
from fourfold.cli import main
from fourfold.families import open_checkpoint
from fourfold.tasks.chat import chat_prompt
from fourfold.training.examples import Dataset, Example, ids, passes
from fourfold.training.objectives.text import _spans

LONG = " ".join(sentences(60))
quick = settings(max_examples=60, deadline=None, derandomize=True)


def text_of(job, tokens):
    return job.student.checkpoint.tokenizer.backend.decode(list(tokens), skip_special_tokens=False)


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def with_template(source, folder, template):
    (shutil.copytree(source, folder) / "chat_template.jinja").write_text(template)
    return folder


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_every_token_of_a_text_file_is_predicted_once(tiny, tmp_path, family):
    (path := tmp_path / "book.txt").write_text(text := LONG.replace(" and ", "\n\n"))
    job = job_for("next-token", path, source=tiny(family), max_length=20)
    assert max(map(len, job.training.examples)) <= 20
    tokens = job.student.checkpoint.tokenizer.encode(text)
    assert np.concatenate([example.targets for example in job.training.examples]).tolist() == [*tokens[1:], 2]


def test_only_the_answers_of_a_chat_are_scored(tiny, tmp_path):
    template = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    source = with_template(tiny("llama"), tmp_path / "a", template + "{{ '<s>assistant\n' * add_generation_prompt }}")
    job = job_for("next-token", [{"messages": turns("Tea?", "Ready.", "Cat?", "Asleep.", "Bye")}], source=source)
    (example,) = job.training.examples
    assert text_of(job, example.targets) == "Ready.</s>Asleep.</s>"
    assert example.tokens[: example.scored[0] + 1].tolist() == chat_prompt(job.student.checkpoint, turns("Tea?"))
    for row in (
        {"instruction": "Tea?", "context": "", "response": "Ready."},
        {"prompt": turns("Tea?"), "completion": "Ready."},
    ):
        assert text_of(job, job_for("next-token", [row], source=source).training.examples[0].targets) == "Ready.</s>"


def test_a_template_that_rewrites_earlier_turns_gives_an_example_for_each(tiny, tmp_path):
    template = (
        "{{ tools[0].name }}{% for m in messages %}<s>{{ m.content if loop.last else m.content.split('|')[-1] }}</s>"
        "{% endfor %}{{ '<s>' * add_generation_prompt }}"
    )
    row = {"messages": turns("a", "hm|b", "c", "so|d"), "tools": [{"name": "T"}]}
    job = job_for("next-token", [row], source=with_template(tiny("llama"), tmp_path / "a", template))
    assert [text_of(job, example.targets) for example in job.training.examples] == ["hm|b</s>", "so|d</s>"]
    assert text_of(job, job.training.examples[1].tokens) == "T<s>a</s><s>b</s><s>c</s><s>so|d"


def test_a_turn_that_ends_with_no_stop_token_is_given_one(tiny, tmp_path):
    """As with Qwen's base models, whose template closes a turn with a token that does not end generation."""
    template = "{% for m in messages %}<s>{{ m.content }}<unk>{% endfor %}{{ '<s>' * add_generation_prompt }}"
    source = with_template(tiny("llama"), tmp_path / "a", template)
    job = job_for("next-token", [{"messages": turns("Tea?", "Ready.")}], source=source)
    assert text_of(job, job.training.examples[0].targets) == "Ready.<unk></s>"


def test_no_token_joins_a_prompt_to_its_answer(tiny, tmp_path):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    source = with_template(tiny("llama"), tmp_path / "a", template + "{{ 'assistant: ' * add_generation_prompt }}")
    messages = turns("Tea?", "the cat", "Cat?", "the wall")
    job = job_for("next-token", [{"messages": messages}], source=source)
    assert [text_of(job, example.targets) for example in job.training.examples] == ["the cat</s>", "the wall</s>"]
    for example, turn in zip(job.training.examples, (1, 3), strict=True):
        assert example.tokens[: example.scored[0] + 1].tolist() == chat_prompt(job.student.checkpoint, messages[:turn])


def test_a_completion_gains_no_space_from_sentencepiece(tiny):
    options = {"architecture": "decoder", "width": 64, "layers": 2, "tokenizer": tiny("t5")}
    job = job_for("next-token", [{"prompt": "The cat sleep", "completion": "s on the wall"}], **options)
    assert (
        job.student.checkpoint.tokenizer.decode(job.training.examples[0].tokens.tolist())
        == "The cat sleeps on the wall"
    )


def test_a_reply_in_its_own_column_is_learnt(tiny):
    row = {"messages": turns("Tea?", "Ready.", "Cat?"), "response": "Asleep."}
    job = job_for("next-token", [row], source=tiny("llama"))
    assert text_of(job, job.training.examples[-1].targets).endswith("Asleep.</s>")


@pytest.mark.parametrize("arguments", ["(c.function.arguments | tojson)", "c.function.arguments"])
def test_tools_and_calls_are_read_as_openai_writes_them(tiny, tmp_path, arguments):
    template = (
        "{{ tools | map(attribute='name') | join }}{% for m in messages %}<s>{{ m.content or '' }}"
        "{% if 'tool_calls' in m %}{% for c in m.tool_calls %}{{ c.function.name + ARGUMENTS }}{% endfor %}{% endif %}"
        "</s>{% endfor %}{{ '<s>' * add_generation_prompt }}"
    )
    call = {"type": "function", "function": {"name": "brew", "arguments": '{"cups": 2}'}}
    messages = [{"role": "user", "content": "Tea?", "tool_calls": None}, {"role": "assistant", "tool_calls": [call]}]
    row = {"messages": messages, "input": "Tea?", "tools": '[{"name": "brew"}]'}
    source = with_template(tiny("llama"), tmp_path / "a", template.replace("ARGUMENTS", arguments))
    job = job_for("next-token", [row], source=source)
    assert text_of(job, job.training.examples[0].tokens) == 'brew<s>Tea?</s><s>brew{"cups": 2}'
    for lost in (row, {"messages": messages}, {"messages": turns("Tea?", "No."), "tools": row["tools"]}):
        with pytest.raises(fourfold.Error, match="template would leave out"):
            job_for("next-token", [lost], source=tiny("llama"))


def test_a_context_that_the_first_row_lacks_is_still_read(tiny):
    data = [{"prompt": "a", "completion": "b"}, {"prompt": "c", "context": "the cat", "completion": "d"}]
    job = job_for("next-token", data, source=tiny("gpt2"))
    assert text_of(job, job.training.examples[1].tokens) == "c\n\nthe catd"


def test_masking_follows_berts_shares_and_changes_each_epoch(tiny):
    job = job_for("mlm", [{"text": LONG}], source=tiny("bert"))
    size, kinds = len(job.training), Counter()
    for example in (example for epoch in range(60) for example in job.training.batch(epoch, size, 0)):
        shown = example.tokens[example.scored]
        kinds.update(all=len(example) - 2, chosen=len(shown), mask=sum(shown == 4), same=sum(shown == example.targets))
        assert example.scored[0] > 0 and example.scored[-1] < len(example) - 1
    assert kinds["chosen"] / kinds["all"] == pytest.approx(0.15, abs=0.005)
    assert [kinds[name] / kinds["chosen"] for name in ("mask", "same")] == pytest.approx([0.8, 0.1], abs=0.025)
    assert len({job.training.batch(epoch, size, 0)[0].tokens.tobytes() for epoch in range(9)}) == 9


def test_corrupted_spans_restore_the_text():
    job = job_for("seq2seq", [{"text": LONG}], architecture="encoder-decoder", width=64, layers=2, max_length=64)
    backend, restored = job.student.checkpoint.tokenizer.backend, []
    sentinels = {backend.token_to_id(f"<extra_id_{index}>") for index in range(100)}
    for example in job.training.fixed():
        spans = {}
        for token in example.targets[:-1].tolist():
            spans.setdefault(token, []) if token in sentinels else spans[next(reversed(spans))].append(token)
        assert len(spans) > 1 and all(spans.values()) and len(example.source) <= 64
        restored += [each for token in example.source[:-1].tolist() for each in spans.get(token, [token])]
    assert text_of(job, restored) == LONG


@quick
@given(st.integers(1, 600), st.integers(1, 100), st.integers(0, 99))
def test_spans_lie_apart_inside_the_text(length, most, seed):
    spans = list(_spans(length, most, np.random.default_rng(seed)))
    edges = [edge for span in spans for edge in (span.start, span.stop)]
    assert edges == sorted(set(edges)) and edges[0] >= 0 and edges[-1] <= length and len(spans) <= most
    assert sum(span.stop - span.start for span in spans) == max(1, round(0.15 * length))


@quick
@given(st.lists(st.integers(1, 50), min_size=1, max_size=30), st.integers(1, 200), st.integers(1, 4))
def test_passes_hold_each_example_once_within_the_limit(lengths, most, processes):
    examples = [Example(ids(range(length)), ids([0])) for length in lengths]
    rounds = list(passes(examples, most, processes))
    assert all(len(groups) == processes and groups[0] for groups in rounds)
    assert sorted(id(example) for groups in rounds for group in groups for example in group) == sorted(
        map(id, examples)
    )
    assert all(len(group) == 1 or sum(map(len, group)) <= most for groups in rounds for group in groups)


def test_each_epoch_meets_every_example_in_a_new_order():
    training, held = Dataset([Example(ids([index]), ids([0])) for index in range(100)]).split()
    met = [example.tokens[0] for step in range(19) for example in training.batch(step, 10, 0)]
    assert met[:95] != met[95:] and sorted(met[:95]) == sorted(met[95:])
    assert sorted(met[:95] + [example.tokens[0] for example in held.examples]) == list(range(100))


def test_long_texts_are_classified_whole_unless_truncated(tiny):
    data = [{"text": LONG, "label": "a"}, {"text": "cat", "label": "b"}]
    whole, cut = (job_for("classify", data, source=tiny("bert"), truncate=flag) for flag in (False, True))
    tokens = whole.student.checkpoint.tokenizer.encode(LONG, False)
    assert [token for example in whole.training.examples[:-1] for token in example.tokens[1:-1]] == tokens
    assert [example.tokens[1:-1].tolist() for example in cut.training.examples[:-1]] == [tokens[: CONTEXT - 2]]


def test_truncation_says_what_it_cut_and_what_it_left_out(tiny, caplog):
    data = [{"messages": turns("a", LONG)}, {"messages": turns(LONG, "a")}]
    (example,) = job_for("next-token", data, source=tiny("llama"), truncate=True).training.examples
    assert len(example) == CONTEXT and "cut: 2. Of those, 1 lost their whole answer" in caplog.text


def test_a_tag_goes_on_the_first_token_of_each_word_that_the_task_will_see(tiny):
    row = {"tokens": ["xyzzy", "U.S", "in", "paris"], "tags": ["O", "B-LOC", "O", "B-PER"]}
    job = job_for("tag", [row], source=tiny("bert", "tags"))
    (example,) = job.training.examples
    found = [
        f"{text_of(job, [example.tokens[at]])}:{job.labels.names[t]}"
        for at, t in zip(example.scored, example.targets, strict=True)
    ]
    assert found == ["x:O", "u:B-LOC", ".:I-LOC", "s:I-LOC", "in:O", "paris:B-PER"] and job.student.keeps_head


@pytest.mark.parametrize(
    ("labels", "options", "names", "targets", "kept"),
    [
        (["positive", "negative"], {}, ("negative", "neutral", "positive"), [2, 0], True),
        ([2, "0", 1.0], {}, ("negative", "neutral", "positive"), [2, 0, 1], True),
        (["10", "9"], {}, ("9", "10"), [1, 0], False),
        (["a", "A"], {"labels": ["a", "A"]}, ("a", "A"), [0, 1], False),
        (["[0-9]", "1.5", "x"], {}, ("1.5", "[0-9]", "x"), [1, 0, 2], False),
        ([1, 0], {"labels": ["bad", "good"]}, ("bad", "good"), [1, 0], False),
        (["0.5", 2], {}, ("score",), [[0.5], [2]], False),
        ([["b", "a"], []], {}, ("a", "b"), [[1, 1], [0, 0]], False),
    ],
)
def test_what_labels_mean(tiny, labels, options, names, targets, kept):
    job = job_for("classify", [{"text": "cat", "label": x} for x in labels], source=tiny("bert", "classes"), **options)
    assert (job.labels.names, job.student.keeps_head) == (names, kept)
    assert [example.targets[0].tolist() for example in job.training.examples] == targets


def labelled(*labels):
    return [{"text": "a", "label": label} for label in labels]


TEXT, TWO = [{"text": "the cat"}], labelled(0, 1)


@pytest.mark.parametrize(
    ("family", "objective", "data", "options", "message"),
    [
        ("bert", "next-token", TEXT, {}, "encoder architecture cannot learn next-token. Use mlm"),
        ("bert", "sing", TEXT, {}, "objective must be one of"),
        ("bert", "mlm", [], {}, "has no rows"),
        ("bert", "mlm", [{"text": " "}], {}, "No example"),
        ("bert", "mlm", ["the cat"], {}, "not a file"),
        ("bert", "mlm", [*TEXT, {"text": 3}], {}, "Row 1 of the data: .* not text"),
        ("bert", "mlm", [{"text": "\ud800"}], {}, "Row 0 .* surrogate"),
        ("bert", "mlm", [{"a": "x", "b": "y"}], {}, "has 'a', 'b'. Name one with --column"),
        ("bert", "mlm", TEXT, {"max_length": 999}, "the model takes 150"),
        ("bert", "mlm", TEXT, {"learning_rat": 1}, "Did you mean learning_rate"),
        ("bert", "mlm", TEXT, {"learning_rate": float("nan")}, "a number above 0"),
        ("bert", "mlm", TEXT, {"steps": 1, "epochs": 1}, "only one"),
        ("bert", "mlm", TEXT, {"size": "tiny"}, "size is for a new model"),
        ("bert", "mlm", TEXT, {"architecture": "encoder"}, "either"),
        ("bert", "mlm", TEXT, {"on_step": 3}, "must be a function"),
        ("bert", "mlm", TEXT, {"validation": [{"text": " "}]}, "nothing to score"),
        ("bert", "classify", labelled("0,5", "1,5", "2"), {}, "Row 0 .* look like scores, but '0,5'"),
        ("bert", "classify", labelled(0.5, 1, "N/A"), {}, "Row 2 .* look like scores, but 'N/A'"),
        ("bert", "classify", labelled("good", "bad", "Good"), {}, "'Good' and 'good' look like one label"),
        ("bert", "classify", labelled("é", "e\u0301."), {}, "look like one label"),
        ("llama", "next-token", [{"messages": [{"role": "User", "content": "a"}]}], {}, "taken for 'user'"),
        ("bert", "classify", labelled("a", "['a', 'b']"), {}, "Row 1 .* a list that was saved as text"),
        ("bert", "tag", [{"tokens": "[a b]", "tags": "[0 3]"}], {}, "a list that was saved as text"),
        ("llama", "next-token", [{"messages": str(turns("a", "b"))}], {}, "a list that was saved as text"),
        ("bert", "classify", TEXT, {}, "No column holds the labels"),
        ("bert", "classify", TWO[:1], {}, "1 different labels"),
        ("bert", "classify", [*TWO, {"text": "c", "label": None}], {}, "Row 2 .* label is empty"),
        ("bert", "classify", TWO, {"validation": [{"text": "c", "label": 7}]}, "Row 0 of the validation: .*'7'"),
        ("bert", "classify", [row | {"text_pair": LONG} for row in TWO], {}, "The pair has .* --truncate"),
        ("bert", "tag", [{"tokens": ["a"], "tags": ["O", "B-X"]}], {}, "1 words but 2 tags"),
        ("bart", "tag", rows("tag"), {}, "cannot be given a head"),
        ("t5", "seq2seq", [{"text": "a", "de": "b"}], {}, "--target-column, or pass --span-corruption"),
        ("t5", "seq2seq", [{"text": "a"}], {}, "neither <extra_id_0> nor a mask"),
        ("llama", "next-token", [{"prompt": "a", "reply": "b"}], {}, "No column holds the answer"),
        ("llama", "next-token", [{"messages": turns("a")}], {}, "no reply from the assistant"),
        ("llama", "next-token", [{"messages": turns("a", LONG)}], {}, "Row 0 .* the limit is 150"),
        ("gpt2", "next-token", rows("chat"), {"lora": 2}, "no chat template"),
        ("gpt2", "distill", TEXT, {}, "needs a teacher"),
        ("roberta", "distill", TEXT, {"teacher": "bert"}, "different tokenizers"),
        ("gpt2", "distill", TEXT, {"teacher": "bert"}, "Make them alike"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(tiny, train, tmp_path, family, objective, data, options, message):
    options = options | ({"teacher": tiny(options["teacher"])} if "teacher" in options else {})
    with pytest.raises(fourfold.Error, match=message):
        train(objective, data, source=tiny(family), **options)
    assert not list(tmp_path.iterdir())


def test_the_command_trains_from_a_spreadsheet(tiny, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = ["Review;Stars", *(f'"{text}; é";{index % 2}' for index, text in enumerate(sentences(20)))]
    (tmp_path / "in.csv").write_text("\n".join(lines), encoding="cp1252")
    command = ["train", "my model", "--from", str(tiny("bert")), "--objective", "classify", "--data", "in.csv"]
    command += [
        "--column",
        "review",
        "--target-column",
        "Stars",
        "--labels",
        "bad, good",
        "--steps",
        "2",
        "--threads",
        "1",
    ]
    assert main(command) == 1 and "in.csv, line 2: this is not utf-8" in capsys.readouterr().err
    assert main([*command, "--encoding", "cp1252"]) == 0
    printed = capsys.readouterr()
    assert "accuracy" in printed.out and printed.out.endswith("'my model'\n") and "Holding out 1 " in printed.err
    assert open_checkpoint("my model").labels == ("bad", "good")
    assert main([*command, "--encoding", "cp1252", "--json", "--quiet"]) == 0
    assert len(json.loads(capsys.readouterr().out)["losses"]) == 2
    assert main(["train", "in.csv/x", *command[2:], "--encoding", "cp1252"]) == 1
    assert "Cannot write to in.csv/x" in capsys.readouterr().err
    assert main(command[:4]) == 1 and "--objective is missing" in capsys.readouterr().err
