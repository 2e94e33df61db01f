"""Each command gives what the method of the same name does."""

import inspect
import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

import fourfold
from fourfold.api import Model, load
from fourfold.cli.app import COMMANDS

TEXTS = ["The ferry leaves at noon.", "Tea is [bold]ready[/bold]!"]
SAMPLING = {"max_tokens": 6, "temperature": 0.9, "top_k": 20, "seed": 3, "logprobs": 1}


def flags(options):
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


def plain(results):
    return json.loads(json.dumps([asdict(result) for result in results]))


@pytest.fixture
def both(tiny, loaded):
    def folder_and_model(*args, **config):
        return (folder := str(tiny(*args, **config))), loaded(folder)

    return folder_and_model


def test_every_python_argument_is_an_option():
    named_otherwise = {"self", "text", "texts", "prompts", "messages", "documents", "token_ids", "options"}
    for name, command in COMMANDS.items():
        if hasattr(Model, name):
            wanted = {
                *inspect.signature(getattr(Model, name)).parameters,
                *list(inspect.signature(load).parameters)[1:],
            }
            names = [option.name for option in command.options]
            assert wanted - named_otherwise <= set(names), name
            assert len(names) == len(set(names))


def test_help_shows_every_option(cli):
    assert all(name in cli("--help").out for name in COMMANDS)
    for name, command in COMMANDS.items():
        shown = cli(name, "--help").out
        assert all(option.usage in shown for option in command.options)
    assert cli("--version").out == f"fourfold {fourfold.__version__}\n"


def test_embed_from_arguments_standard_input_and_a_file(cli, both):
    folder, model = both("bert")
    Path("in.txt").write_text("\n".join(TEXTS))
    expected = model.embed(TEXTS, "query: ")
    for source in (TEXTS, [], ["--input", "in.txt"]):
        found = cli("embed", folder, *source, "--prompt", "query: ", "--json", stdin="\n".join(TEXTS)).objects
        np.testing.assert_array_equal(np.array([each["embedding"] for each in found], np.float32), expected)
    readable = cli("embed", folder, "--prompt", "query: ", *TEXTS).out
    np.testing.assert_array_equal(np.loadtxt(readable.splitlines(), np.float32), expected)


def test_load_arguments_reach_load(cli, both, monkeypatch):
    folder, model = both("bert")
    calls = []
    monkeypatch.setattr(fourfold, "load", lambda *source, **given: calls.append((source, given)) or model)
    cli("embed", folder, "a", "--precision", "int8", "--threads", "1", "--prefix-cache", "false")
    assert calls == [((folder,), {"precision": "int8", "threads": 1, "prefix_cache": False})]


def test_classify_texts_pairs_and_labels_of_ones_own(cli, both):
    folder, model = both("bert", head="classes")
    [found] = cli("classify", folder, TEXTS[0], "--json").objects
    expected = plain(model.classify(TEXTS[0]))
    assert found == expected[0] | {"labels": expected}
    Path("in.tsv").write_text(f"a\tb\n{TEXTS[0]}\t{TEXTS[1]}\n")
    for source in ([TEXTS[0], "--pair", TEXTS[1]], ["-i", "in.tsv", "--column", "a", "--pair-column", "b"]):
        assert cli("classify", folder, *source, "--json").objects[0]["labels"] == plain(model.classify(tuple(TEXTS)))

    folder, model = both("bert", head="classes", id2label=dict(enumerate(["contradiction", "neutral", "entailment"])))
    for given, labels in (
        (["--labels", "tea, a cat"], ["tea", "a cat"]),
        (["--labels=a, b", "--labels=c"], ["a, b", "c"]),
    ):
        [found] = cli("classify", folder, "tea", *given, "--multi-label", "--json").objects
        assert found["labels"] == plain(model.classify("tea", labels, multi_label=True))


def test_fill_and_tag(cli, both):
    folder, model = both("bert")
    expected = model.fill("a [MASK] sleeps", top_k=2)
    assert cli("fill", folder, "a [MASK] sleeps", "--top-k", 2, "--json").objects[0]["labels"] == plain(expected)
    assert cli("fill", folder, "a [MASK] sleeps").out.startswith(f"{expected[0].label} {expected[0].score:.4f}")
    folder, model = both("bert", head="tags")
    assert cli("tag", folder, *TEXTS, "--json").objects == [{"spans": plain(spans)} for spans in model.tag(TEXTS)]


def test_rerank_is_best_first_on_the_screen_and_in_order_in_a_file(cli, both):
    folder, model = both("bert", head="classes", num_labels=1)
    documents = [*TEXTS, "bees live", "a cat", "noon"]
    expected = plain(model.rerank("how long", documents))
    assert cli("rerank", folder, "how long", *documents, "--json", "--batch-size", 2).objects == expected
    best = cli(
        "rerank", folder, "--query", "how long", "--top-k=2", "--batch-size=2", "--json", stdin="\n".join(documents)
    )
    assert best.objects == expected[:2]
    assert TEXTS[1] in cli("rerank", folder, "how long", *documents).out
    pairs = [("tea", "a cat"), ("how long", "noon"), ("tea", "noon")]
    Path("in.csv").write_text("query,document\n" + "".join(f"{query},{text}\n" for query, text in pairs))
    cli("rerank", folder, "-i", "in.csv", "-o", "out.jsonl")
    scores = [json.loads(line)["score"] for line in Path("out.jsonl").read_text().splitlines()]
    assert scores == [model.rerank(query, [text])[0].score for query, text in pairs]


def test_answer_in_each_form(cli, both):
    folder, model = both("bert", head="spans")
    question, context = "what leaves?", TEXTS[0]
    Path("context.txt").write_text(context)
    Path("in.jsonl").write_text(json.dumps({"question": question, "context": context, "q": question}))
    for source in (
        [question, context],
        ["--question", question, context],
        ["--context", context, question],
        ["--question", question, "--context", context],
        [question, "-i", "context.txt", "--format", "document"],
        ["-i", "in.jsonl"],
        ["-i", "in.jsonl", "--context", context, "--column", "q"],
    ):
        [found] = cli("answer", folder, *source, "--top-k", 2, "--json").objects
        assert found["spans"] == plain(model.answer(question, context, top_k=2))


def test_generate_and_chat(cli, both):
    folder, model = both("llama")
    assert cli("generate", folder, *TEXTS, *flags(SAMPLING), "--json").objects == plain(
        model.generate(TEXTS, **SAMPLING)
    )
    [found] = cli("generate", folder, "a", *flags(SAMPLING), "-n", 2, "--json").objects
    assert found["generations"] == plain(model.generate("a", n=2, **SAMPLING))
    assert cli("generate", folder, "a", "--max-tokens=5").out == model.generate("a", max_tokens=5).text + "\n"
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    Path("in.jsonl").write_text(json.dumps({"messages": messages}))
    for source in (["Hello", "--system", "Be brief."], ["-i", "in.jsonl"]):
        assert cli("chat", folder, *source, *flags(SAMPLING), "--json").objects == plain(
            [model.chat(messages, **SAMPLING)]
        )


def test_a_seeded_row_does_not_depend_on_its_batch(cli, tiny):
    """So a resumed job samples what an unbroken one would."""
    one, all = (cli("generate", tiny("llama"), *TEXTS, *flags(SAMPLING), "--json", "--batch-size", n) for n in (1, 2))
    assert one.objects == all.objects


def test_translate_summarize_and_score(cli, both):
    folder, model = both("t5")
    options = {"source": "en", "target": "de", "max_tokens": 4, "beams": 2}
    assert cli("translate", folder, *TEXTS, *flags(options), "--json").objects == plain(
        model.translate(TEXTS, **options)
    )
    assert cli("summarize", folder, *TEXTS, "--max-tokens=4", "--json").objects == plain(
        model.summarize(TEXTS, max_tokens=4)
    )
    Path("in.csv").write_text("en;de\nTea;Tee\n")
    for source in (["Tee", "--given", "Tea"], ["-i", "in.csv", "--column", "de", "--given-column", "en"]):
        assert cli("score", folder, *source, "--json").objects == plain([model.score("Tee", given="Tea")])


def test_logits(cli, both):
    folder, model = both("llama")
    for source in ([5, 6, 7], ["5,6,7"], ["[5, 6, 7]"]):
        [found] = cli("logits", folder, *source, "--json").objects
        np.testing.assert_array_equal(np.array(found["logits"], np.float32), model.logits([5, 6, 7]))
    assert cli("logits", folder, "Tea", "--tokenize", "--json").objects[0][
        "token_ids"
    ] == model.checkpoint.tokenizer.encode("Tea")
    assert cli("logits", folder, 5).out.split()[1] == str(model.logits([5]).argmax())
    cli("logits", folder, "Tea").fails("--tokenize")


def test_a_row_that_the_model_refuses_is_named_but_a_bad_option_is_blamed_on_none(cli, tiny):
    lines = "Tea\n\n" + "word " * 400 + "\nCats\n"
    for command in (["generate", "--max-tokens=2"], ["chat", "--max-tokens=2"]):
        outcome = cli(command[0], tiny("llama"), *command[1:], "--json", stdin="Hot " + lines)
        outcome.fails("standard input, line 3: ", "context")
        assert len(outcome.out.splitlines()) == 1
    outcome = cli("generate", tiny("llama"), "--temperature", "-1", "--keep-going", stdin=lines)
    outcome.fails("temperature")
    assert "line" not in outcome.err and not outcome.out


def test_a_file_given_as_a_text_is_pointed_out(cli, tiny):
    Path("notes.txt").touch()
    assert "pass it as --input" in cli("embed", tiny("bert"), "notes.txt").err


@pytest.mark.parametrize(
    ("arguments", "message", "status"),
    [
        ("generate MODEL a", "is an encoder and cannot do `generate`", 1),
        ("embed MODEL a --precision int3", "int3", 1),
        ("embed MODEL a --threads none", "'none' is not a whole number", 2),
        ("embed MODEL a --beams 2", "No such option", 2),
        ("embed", "Missing argument MODEL", 2),
        ("embed ./nowhere a", "nowhere", 1),
        ("embed MODEL a --adapter ~no-such-user/lora", "no-such-user", 1),
        ("embed MODEL a --delimiter ab", "not a delimiter", 2),
        ("embed MODEL", "standard input has no rows", 1),
        ("embed MODEL -i [red]gone.csv", "Cannot read [red]gone.csv: No such file", 1),
        ("embed MODEL -i in.xlsx", "Save it as", 1),
        ("embed MODEL -i in.jsonl", "line 1: There is no column 'text'. This row has 'id', 'body'", 1),
        ("embed MODEL -i in.jsonl --column id", "line 1: Column 'id' holds 7", 1),
        ("embed MODEL a -i in.jsonl", "one or the other", 1),
        ("embed MODEL a --column body", "no columns", 1),
        ("embed MODEL a --encoding rot13", "not a text encoding", 2),
        ("embed MODEL a -o out.xlsx", ".jsonl, .csv", 1),
        ("embed MODEL a -o no/out.csv", "Cannot write no/out.csv", 1),
        ("fill MODEL a -o out.npy", "only embed", 1),
        ("fill MODEL [MASK] none", "Text 2: ", 1),
        ("embed MODEL -i ~nobody-here/in.csv", "Cannot read ~nobody-here", 1),
        (f"embed MODEL a -o {'a' * 300}.csv", "name too long", 1),
        (f"embed MODEL -i in.jsonl --format csv --header-line {10**30}", "no header here", 1),
        ("embed MODEL caf\udce9", "not text in this terminal's locale", 1),
        ("embed MODEL a -o out.csv --result-prefix caf\udce9", "cannot be printed", 2),
        ("rerank MODEL", "There is no query", 1),
        ("generate MODEL a --json-schema {", "not JSON", 2),
    ],
)
def test_bad_input_is_a_message(cli, tiny, arguments, message, status):
    Path("in.jsonl").write_text('{"id": 7, "body": "a"}')
    cli(*(tiny("bert") if word == "MODEL" else word for word in arguments.split())).fails(message, status=status)
    assert [path.name for path in Path().iterdir()] == ["in.jsonl"]
