"""What a run leaves: a model that this engine, transformers and PEFT all load, and that has learnt its data."""

import json
import shutil
import xml.etree.ElementTree

import numpy as np
import peft
import pytest
import torch
import transformers
from lessons import DEVICES, rows, sentences
from safetensors.torch import load_file
from tiny import CONTEXT, auto_class

import fourfold
from fourfold.families import open_checkpoint
from fourfold.model import Transformer
from fourfold.training.scratch import causal_encoder_decoder

IDS, DECODER_IDS = [5, 40, 41, 17, 90, 2], [2, 30, 31]
NEW = {"width": 64, "layers": 2, "vocabulary": 400}


def assert_same_logits(ours, theirs):
    has_source = ours.architecture == "encoder-decoder"
    extra = {"decoder_input_ids": torch.tensor([DECODER_IDS])} if has_source else {}
    expected = theirs(input_ids=torch.tensor([IDS]), **extra).logits[0].detach().numpy()
    np.testing.assert_allclose(ours.logits(IDS, DECODER_IDS if has_source else None), expected, atol=2e-4)
    return expected


@pytest.mark.parametrize(
    ("family", "objective", "config"),
    [
        ("bert", "mlm", {"tie_word_embeddings": False}),
        ("deberta-v2", "mlm", {"legacy": False}),
        ("gpt2", "next-token", {}),
        ("gemma3", "next-token", {}),
        ("t5", "seq2seq", {"feed_forward_proj": "gated-gelu"}),
        ("marian", "seq2seq", {"share_encoder_decoder_embeddings": False}),
    ],
)
def test_transformers_loads_a_fine_tuned_model(tiny, train, load, family, objective, config):
    source = tiny(family, **config)
    trained = train(objective, rows(objective), source=source, learning_rate=0.01)
    theirs, report = auto_class(family).from_pretrained(trained.folder, output_loading_info=True)
    assert not any(report.values())
    logits = assert_same_logits(ours := load(trained.folder), theirs)
    before = load(source).logits(IDS, DECODER_IDS if ours.architecture == "encoder-decoder" else None)
    assert np.abs(logits - before).max() > 0.1


@pytest.mark.parametrize(
    ("family", "objective"), [("gpt2", "next-token"), ("gemma3", "next-token"), ("bart", "seq2seq"), ("bert", "mlm")]
)
def test_peft_loads_an_adapter(tiny, train, load, family, objective):
    trained = train(objective, rows(objective), source=tiny(family), lora=2, learning_rate=0.02)
    assert trained.base == str(tiny(family)) and not (trained.folder / "config.json").exists()
    theirs = peft.PeftModel.from_pretrained(
        auto_class(family).from_pretrained(trained.base), trained.folder, torch_device="cpu"
    )
    logits = assert_same_logits(load(trained.base, adapter=trained.folder), theirs)
    with theirs.disable_adapter():
        assert np.abs(logits - assert_same_logits(load(trained.base), theirs)).max() > 0.1


@pytest.mark.parametrize("family", ["bert", "roberta", "llama", "t5"])
def test_lora_with_a_new_head_is_saved_merged_and_for_peft(tiny, train, load, family):
    trained = train("classify", rows("classify"), source=tiny(family), lora=2, learning_rate=0.02)
    assert trained.base is None
    ours = sorted(load(trained.folder).classify("the cat"), key=lambda each: each.label)
    inputs = transformers.AutoTokenizer.from_pretrained(trained.folder)("the cat", return_tensors="pt")
    base = auto_class(family, "classes").from_pretrained(tiny(family), num_labels=3)
    if family == "t5":  # which transformers cannot make from a language model's checkpoint
        base.transformer.load_state_dict(auto_class(family).from_pretrained(tiny(family)).state_dict(), strict=False)
    adapted = peft.PeftModel.from_pretrained(base, trained.folder / "adapter", torch_device="cpu")
    for theirs in (auto_class(family, "classes").from_pretrained(trained.folder), adapted):
        assert [each.score for each in ours] == pytest.approx(theirs(**inputs).logits[0].softmax(0).tolist(), abs=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ["encoder", "decoder", "encoder-decoder", "causal-encoder-decoder"])
def test_a_new_model_learns_its_data(train, load, architecture, device):
    text = "The ferry leaves the island at noon."
    objective, data = {
        "encoder": ("mlm", {"text": text}),
        "encoder-decoder": ("seq2seq", {"source": "Die Fähre", "target": text}),
    }.get(architecture, ("next-token", {"text": text}))
    options = {"steps": 60 if objective == "mlm" else 30, "learning_rate": 0.005, "device": device, "precision": None}
    trained = train(objective, [data] * 16, architecture=architecture, **NEW, **options)
    model = load(trained.folder)
    assert model.architecture == architecture
    if objective == "mlm":
        assert trained.losses[-1] < trained.losses[0] / 2
    else:
        result = model.generate(data.get("source", "The ferry"), max_tokens=20)
        assert (result.text, result.finish_reason) == (text.removeprefix("The ferry" * ("text" in data)), "stop")
    if architecture != "causal-encoder-decoder":
        family = {"encoder": "modernbert", "decoder": "llama", "encoder-decoder": "bart"}[architecture]
        assert_same_logits(model, auto_class(family).from_pretrained(trained.folder))
    tokenizer = open_checkpoint(trained.folder).tokenizer
    assert tokenizer.decode(tokenizer.encode(other := "Fähre 🦊  x")) == other
    assert transformers.AutoTokenizer.from_pretrained(trained.folder)(other)["input_ids"] == tokenizer.encode(other)


@pytest.mark.parametrize(("width", "layers"), [(256, 4), (512, 8), (192, 5)])
def test_a_new_causal_encoder_decoder_is_the_size_of_its_decoder(width, layers):
    from fourfold.families.description import with_defaults
    from fourfold.families.llama import llama
    from fourfold.training.scratch import _config

    decoder = llama(with_defaults(_config("decoder", width, layers, {}) | {"vocab_size": 10}))
    sizes = [
        sum(p.numel() for p in Transformer.unallocated(s).parameters())
        for s in (decoder, causal_encoder_decoder(decoder))
    ]
    assert sizes[1] == pytest.approx(sizes[0], rel=0.005)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["distilbert", "ced"])
def test_a_classifier_learns_and_keeps_the_rows_it_never_saw(tiny, train, load, family, device):
    data = rows("classify", 12, 3)
    options = {"steps": 25, "learning_rate": 0.004, "validation": data, "device": device, "precision": None}
    trained = train("classify", data, source=tiny(family), **options)
    assert trained.validations[-1].accuracy == 1 > trained.validations[0].accuracy
    assert [best.label for best, *_ in load(trained.folder).classify([row["text"] for row in data])] == [
        row["label"] for row in data
    ]
    before, after = (
        Transformer.pretrained(open_checkpoint(folder)).tokens for folder in (tiny(family), trained.folder)
    )
    seen = {token for row in data for token in open_checkpoint(tiny(family)).tokenizer.encode(row["text"])}
    assert set((before != after).any(1).nonzero().flatten().tolist()) == seen


@pytest.mark.parametrize("device", DEVICES)
def test_a_tagger_learns(tiny, train, load, device):
    options = {"steps": 25, "learning_rate": 0.004, "device": device, "precision": None}
    trained = train("tag", rows("tag", 12, 4), source=tiny("roberta"), **options)
    assert [(span.text, span.label) for span in load(trained.folder).tag("the cat lisbon cat")] == [("lisbon", "CITY")]


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_without_a_template_learns_to_chat(tiny, train, load, device):
    question, answer = {"role": "user", "content": "Tea?"}, {"role": "assistant", "content": "Tea is ready!"}
    options = {"steps": 25, "learning_rate": 0.01, "device": device, "precision": None}
    trained = train("next-token", [{"messages": [question, answer]}], source=tiny("gpt2"), **options)
    reply = load(trained.folder).chat([question], temperature=0, max_tokens=20)
    assert (reply.text, reply.finish_reason) == (answer["content"], "stop")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("teacher", "head", "architecture"),
    [
        ("llama", "tokens", "causal-encoder-decoder"),
        ("bert", "tokens", "encoder"),
        ("bart", "tokens", "encoder-decoder"),
        ("bert", "classes", "encoder"),
        ("bert", "tags", "encoder"),
    ],
)
def test_a_new_student_approaches_its_teacher(tiny, train, teacher, head, architecture, device):
    data = [{"text": text} for text in sentences(8, 5)]
    options = {"width": 64, "layers": 2, "steps": 12, "validation": data, "device": device, "precision": None}
    trained = train("distill", data, architecture=architecture, teacher=tiny(teacher, head), **options)
    assert trained.validations[-1].loss < 0.9 * trained.validations[0].loss
    assert open_checkpoint(trained.folder).labels == open_checkpoint(tiny(teacher, head)).labels


def test_a_model_has_nothing_to_learn_from_itself(tiny, train):
    trained = train("distill", rows("seq2seq"), source=tiny("t5"), teacher=tiny("t5"), steps=1, dropout=0)
    assert trained.losses[0] == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize(
    ("lender", "architecture", "objective"),
    [("bert", "decoder", "next-token"), ("gpt2", "encoder", "mlm"), ("llama", "encoder-decoder", "seq2seq")],
)
def test_a_borrowed_tokenizer_is_fitted_to_the_architecture(tiny, train, lender, architecture, objective):
    trained = train(objective, rows("text"), architecture=architecture, width=64, layers=2, tokenizer=tiny(lender))
    theirs, ours = (open_checkpoint(folder).tokenizer for folder in (tiny(lender), trained.folder))
    bos, eos = (ours.backend.token_to_id(ours.special_tokens[name]) for name in ("bos_token", "eos_token"))
    before, after = [bos] * (architecture != "encoder-decoder"), [eos] * (architecture != "decoder")
    assert ours.encode("Tea is ready") == before + theirs.encode("Tea is ready", False) + after


def test_t5_is_trained_only_on_sources_that_it_will_be_given(tiny, train, load):
    source = " ".join(sentences(12))
    data, length = [{"source": source, "target": "Tea."}], len(open_checkpoint(tiny("t5")).tokenizer.encode(source))
    with pytest.raises(fourfold.Error, match=f"{length} tokens, and the limit is {CONTEXT}"):
        train("seq2seq", data, source=tiny("t5"))
    trained = train("seq2seq", data, source=tiny("t5"), max_length=length, steps=1)
    assert load(trained.folder).generate(source, max_tokens=1).prompt_tokens == length
    assert json.loads((trained.folder / "config.json").read_text())["n_positions"] == length


def test_a_template_for_tools_is_kept_and_a_replaced_models_is_not(tiny, train, tmp_path):
    source = shutil.copytree(tiny("llama"), tmp_path / "source")
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/tool_use.jinja").write_text("Use {{ tools[0].name }}.")
    messages, tools = [{"role": "user", "content": "Tea?"}], [{"name": "brew"}]

    def prompt(trained):
        tokenizer = transformers.AutoTokenizer.from_pretrained(trained.folder)
        return tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)

    assert prompt(train("next-token", rows("next-token"), source=source)) == "Use brew."
    assert "Tea?" in prompt(train("next-token", rows("next-token"), source, source=tiny("llama"), overwrite=True))


def test_the_folder_holds_the_model_the_history_and_a_plot(tiny, train):
    seen = []
    trained = train("next-token", rows("text", 40), source=tiny("llama"), epochs=2, batch_size=19, on_step=seen.append)
    assert [(each.step, each.steps, each.loss) for each in seen] == [
        (n + 1, 4, x) for n, x in enumerate(trained.losses)
    ]
    assert seen[0].tokens_per_second > 0 and seen[0].seconds_left > seen[-1].seconds_left == 0
    record = json.loads((trained.folder / "training.json").read_text())
    assert record["finished"] and tuple(record["losses"]) == trained.losses
    assert [each["step"] for each in record["validations"]] == [0, 1, 2, 3, 4]
    lines = xml.etree.ElementTree.parse(trained.folder / "loss.svg").findall("{*}polyline")
    assert [len(line.get("points").split()) for line in lines] == [4, 5]
    added = {path.name for path in trained.folder.iterdir()} - {path.name for path in tiny("llama").iterdir()}
    assert added == {"training.json", "loss.svg"}
    assert len({path.stat().st_mode for path in trained.folder.iterdir()}) == 1
    assert {tensor.dtype for tensor in load_file(trained.folder / "model.safetensors").values()} == {torch.float32}
