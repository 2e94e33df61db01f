"""`Model.attention` and its command, beside transformers and beside what the model's own layers compute."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from tiny import ENCODER_DECODERS, ENCODERS, FAMILIES, TEXT, WINDOW, auto_class, ced_spec, randomise

import fourfold
from fourfold.batch import Batch, Span
from fourfold.cli import main
from fourfold.families.own import config_for
from fourfold.model import KVCache, Transformer, ops
from fourfold.spec import Visibility
from fourfold.spec.latent import LatentAttention, PairedMemory
from fourfold.tasks import loading
from fourfold.tasks.attention import MOST_TOKENS, result


def load(folder, **options):
    return fourfold.load(folder, backend="reference", device="cpu", threads=1, **options)


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    """So that a sentence is worked out in several runs of queries, as a long text is."""
    monkeypatch.setattr(result, "_WEIGHTS_AT_ONCE", 1)


def theirs(model, **inputs):
    with torch.no_grad():
        return model(**{name: torch.tensor([ids]) for name, ids in inputs.items()}, output_attentions=True)


def assert_same(ours, expected):
    assert len(ours) == len(expected) > 0
    for weights, (reference,) in zip(ours, expected, strict=True):
        np.testing.assert_allclose(weights, reference.numpy(), atol=2e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_weights_are_transformers(tiny, family):
    oracle = auto_class(family).from_pretrained(tiny(family), attn_implementation="eager")
    found = load(tiny(family)).attention(" ".join(TEXT[:2]), None if family in ENCODERS else TEXT[3])
    if family in ENCODER_DECODERS:
        expected = theirs(oracle, input_ids=found.token_ids, labels=found.written.ids)
        assert_same(found.encoder, expected.encoder_attentions)
        assert_same(found.decoder, expected.decoder_attentions)
        assert_same(found.cross, expected.cross_attentions)
    else:
        assert_same(found.weights, theirs(oracle, input_ids=found.token_ids).attentions)
    for layer in found.layers:
        assert np.array_equal(layer.mask, layer.weights.max(0) > 0)


def test_a_pair_has_its_segments(tiny):
    from transformers import AutoTokenizer

    inputs = AutoTokenizer.from_pretrained(tiny("bert"))("how long do bees live", "six weeks")
    found = load(tiny("bert")).attention(("how long do bees live", "six weeks"))
    assert found.tokens == inputs.tokens()
    oracle = auto_class("bert").from_pretrained(tiny("bert"), attn_implementation="eager")
    assert_same(found.weights, theirs(oracle, **inputs).attentions)


def test_an_adapter_counts(tiny, tmp_path):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    oracle = auto_class("llama").from_pretrained(tiny("llama"), attn_implementation="eager")
    oracle = peft.get_peft_model(oracle, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    oracle.save_pretrained(tmp_path)
    found = load(tiny("llama"), adapter=tmp_path).attention(TEXT[0])
    assert_same(found.weights, theirs(oracle, input_ids=found.token_ids).attentions)


def calls_of(run, *names):
    found = []

    def watch(op, *args, **kwargs):
        output = op(*args, **kwargs)
        found.extend([(args, output)] * (op.__name__ in names))
        return output

    with torch.no_grad(), ops.intercepted(watch):
        run()
    return found


def test_a_window_and_a_global_cache_share_one_softmax(tiny):
    """The weights on each source's values give what the layer hands on."""
    model, cache = load(tiny("ced")), KVCache()
    found = model.attention(TEXT[0])
    batch = Batch([Span(found.token_ids, range(len(found.tokens)))])
    merged = calls_of(lambda: Transformer.pretrained(model.checkpoint)("tokens", batch, cache), "merge")
    for index, (layer, (_, expected)) in enumerate(zip(found.layers[2:], merged, strict=True)):
        parts, outputs = layer.parts(), []
        for name, owner in (("window", f"decoder.layers.{index}.attention"), ("global", "memories.0")):
            values = cache.unpaged[owner][0][1].numpy()
            outputs.append(np.einsum("hqk,khd->qhd", parts[name], values.repeat(4 // values.shape[1], 1)))
        np.testing.assert_allclose(np.hstack([out.reshape(len(out), -1) for out in outputs]), expected, atol=1e-5)
        np.testing.assert_allclose(layer.weights.sum(2), 1, atol=1e-5)
        assert np.flatnonzero(parts["window"][0, 20]).tolist() == list(range(21 - WINDOW, 21))


def test_a_converted_layer_has_a_sink_and_heads_that_read_no_global_cache(tiny, tmp_path):
    """Again the weights on the values give what the layer hands on."""
    spec = ced_spec(decoder_layers=1)
    (layer,), readers = spec.decoder.layers, [1, 3]
    near, far = layer.attention.sources
    sources = near, replace(far, visibility=Visibility(ahead=-WINDOW))
    attention = LatentAttention(4, sources, 0.3, layer.attention.norms, readers=tuple(readers))
    decoder = replace(spec.decoder, layers=(replace(layer, attention=attention),))
    model, cache = Transformer(replace(spec, decoder=decoder, memories=(PairedMemory(far.keys),))), KVCache()
    randomise(model)
    shutil.copytree(tiny("ced"), tmp_path, dirs_exist_ok=True)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config_for(model.spec)))

    found = load(tmp_path).attention(TEXT[0])
    batch = Batch([Span(found.token_ids, range(len(found.tokens)))])
    ((_, expected),) = calls_of(lambda: model("tokens", batch, cache), "blend")
    parts = {name: torch.tensor(part) for name, part in found.layers[2].parts().items()}
    module, values = model.decoder.layers[0].attention, {owner: kept[0][1] for owner, kept in cache.unpaged.items()}
    mixed = parts["window"] @ values["decoder.layers.0.attention"].transpose(0, 1).repeat_interleave(2, 0)
    mixed += parts["sink"] * module.sink_value[:, None]
    mixed[readers] += parts["global"][readers] @ (
        values["memories.0"][:, 0] @ module.value_map + module.value_bias[:, None]
    )
    torch.testing.assert_close(mixed.transpose(0, 1).flatten(1), expected)
    assert not parts["global"][[0, 2]].any()
    assert np.array_equal(found.layers[2].sources[1].mask(len(found.tokens)), parts["global"][1] > 0)


@pytest.mark.parametrize("replay", ["exact", "window", "full"])
def test_the_replayed_tokens_are_those_that_the_engine_runs(tiny, replay):
    model = load(tiny("ced", decoder_layers=3), replay=replay, prefix_cache=False)
    found = model.attention(TEXT[0], " Tea is ready!")
    merged = calls_of(lambda: model.generate(TEXT[0], max_tokens=1), "merge")
    ends = found.prompt_tokens
    assert [layer.replayed for layer in found.layers] == [None] * 2 + [range(ends - len(x), ends) for _, x in merged]


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_a_generation_is_followed(tiny, family):
    model = load(tiny(family))
    found, written = model.attention(TEXT[1], max_tokens=5), model.generate(TEXT[1], max_tokens=5)
    assert (found.written.ids, found.prompt_tokens) == (written.token_ids, written.prompt_tokens)
    given = model.attention(TEXT[1], written.token_ids, layers=[1])
    assert {layer.number for layer in given.layers} == {1}
    assert np.array_equal(given.weights[-1], found.weights[-1])


def test_tokens_read_as_the_text_does(tiny):
    found = load(tiny("gpt2")).attention("A 🦊 says </script>\n")
    assert "".join(found.sequence.texts) == "A ………🦊 says </script>\n"


@pytest.mark.parametrize(
    ("family", "arguments", "options", "phrase"),
    [
        ("bert", ["tea", "thé"], {}, "an encoder, which writes nothing"),
        ("gpt2", [["one", "two"]], {}, "one text"),
        ("gpt2", [""], {}, "no tokens"),
        ("gpt2", [None], {}, "must be a string"),
        ("gpt2", [[5, 9999]], {}, "out of range"),
        ("gpt2", ["tea " * 200], {}, "reads at most 150"),
        ("gpt2", ["tea", " is"], {"max_tokens": 2}, "Leave one of them out"),
        ("gpt2", ["tea"], {"layers": [2]}, "from 0 to 1"),
        ("gpt2", ["tea"], {"layers": range(10**30)}, "from 0 to 1"),
        ("gpt2", ["tea"], {"max_token": 2}, "no generation option"),
        ("bart", ["tea", "tea " * 200], {}, "The target has"),
    ],
)
def test_bad_input_is_explained(tiny, family, arguments, options, phrase):
    with pytest.raises(fourfold.Error, match=phrase):
        load(tiny(family)).attention(*arguments, **options)


def test_the_limit_holds_whatever_the_context(tiny):
    model = load(tiny("ced", context=2**20))
    for text, options in (([5] * (MOST_TOKENS + 1), {}), ("tea " * 10**7, {}), ("tea", {"max_tokens": MOST_TOKENS})):
        with pytest.raises(fourfold.Error, match="the limit is 4,096"):
            model.attention(text, **options)


def test_the_command(tiny, tmp_path, capsys, full_disk):
    def run(*arguments, status=0):
        assert main(["attention", str(tiny("ced")), "--backend=reference", "--threads=1", *arguments]) == status
        return capsys.readouterr()

    (tmp_path / "text.txt").write_text("Tea is\nready")
    found = load(tiny("ced")).attention("Tea is\nready")
    printed = json.loads(run(f"--input={tmp_path}/text.txt", "--json", f"--output={tmp_path}/page.html").out)
    assert printed["tokens"] == found.tokens
    assert np.array_equal(np.float32([layer["weights"] for layer in printed["layers"]]), found.weights)
    assert list(printed["layers"][3]["parts"]) == ["window", "global"]
    assert (tmp_path / "page.html").read_text() == found.html()

    row, position = found.weights[3][2, found.sequence.texts.index(" is")], found.sequence.texts.index(" is")
    lines = run("Tea is\nready", "--token=is", "--head=2", "--layers=2-3").out.splitlines()
    assert lines[2].split()[:3] == ["layer", "3", f"{row.max():.0%}"]
    assert f"'is' ({position})" in lines[3]
    assert "--head must be" in run("Tea", "--head=4", status=1).err
    assert "exactly one text" in run("Tea", "is", status=1).err
    (tmp_path / "notes.html").write_text("My own page")
    assert "--overwrite" in run("Tea", f"--output={tmp_path}/notes.html", status=1).err
    assert "should end in .html" in run("Tea", f"--output={tmp_path}/weights.json", status=1).err

    full_disk(tmp_path)
    assert "reads most" in run("Tea", f"--output={tmp_path}/page.html", status=1).out
    assert (tmp_path / "page.html").read_text() == found.html()


@pytest.mark.parametrize("layers", ["0,3-1", "0,99999"])
def test_no_layer_that_is_asked_for_is_passed_over(command, layers):
    status, _, err = command("attention", "model", "text", "--layers", layers)
    assert (status, "ranges that rise" in err) == (2, True)


def test_the_command_opens_a_backend_only_to_generate(tiny, command, monkeypatch):
    opened, open_backend = [], loading.open_backend
    monkeypatch.setattr(loading, "open_backend", lambda *given: opened.append(given) or open_backend(*given))
    assert command("attention", tiny("llama"), "Tea is", "--target= ready")[0] == 0
    assert not opened
    assert command("attention", tiny("llama"), "Tea is", "--max-tokens=2", "--backend=reference")[0] == 0
    assert len(opened) == 1
