"""Every value that DeepSeek's own program gives for a tiny checkpoint, and the shapes of the real one."""

import csv
import json
import math
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from stepping import MODES, Steps, assert_close, load

from fourfold.backends import open_backend
from fourfold.batch import PAGE_TOKENS, Batch, Span
from fourfold.families import open_checkpoint, read_spec
from fourfold.families.deepseek import deepseek_v41
from fourfold.families.deepseek_weights import layout
from fourfold.families.mapped import stored_as
from fourfold.model import KVCache, Transformer, formats, ops
from fourfold.model.deepseek import engram, indexer
from fourfold.model.deepseek.entries import read_entries, rounded
from fourfold.model.projection import widened


@pytest.fixture(scope="module")
def models(published):
    return {mode: load(published / "tiny", mode) for mode in MODES}


def layers_of(model):
    return [*model.encoder.layers, *model.decoder.layers]


@pytest.mark.parametrize("mode", MODES)
def test_logits(models, expected, mode):
    for ids, logits in zip(expected[f"{mode}.input_ids"], expected[f"{mode}.logits"], strict=True):
        assert_close(models[mode].logits(ids), logits)


@pytest.mark.parametrize("mode", MODES)
def test_decoding_and_drafts(models, expected, mode):
    steps, (prompt,) = (
        Steps.of(models[mode], expected[f"{mode}.input_ids"]),
        expected["setup.decode_prefill_length"].tolist(),
    )
    for done, stop in enumerate(range(prompt, len(steps.texts[0]) + 1)):
        logits = steps.run(stop - 1 if done else 0, stop, program="verify", needed=stop - 1)[:, 0]
        assert_close(logits, expected[f"{mode}.decode_logits"][:, done])
        if mode != "full":
            proposals, draft_logits, confidence = steps.draft(stop, logits.argmax(1))
            assert (np.c_[logits.argmax(1), proposals] == expected[f"{mode}.draft.ids"][:, done]).all()
            assert_close(draft_logits, expected[f"{mode}.draft.logits"][:, done])
            assert_close(confidence, expected[f"{mode}.draft.confidence"][:, done])


@pytest.mark.parametrize(("name", "boundary"), [("decoder_replay", None), ("decoder_replay_after_boundary", 7)])
def test_decoder_replay_by_one_window(models, published, expected, name, boundary):
    config = SimpleNamespace(**json.loads((published / "tiny" / "config.json").read_text()))
    checkpoint = replace(models["plain"].checkpoint, spec=deepseek_v41(config, boundary))
    backend = open_backend("reference", checkpoint, models["plain"].settings)
    steps, (prompt,) = (
        Steps(backend, checkpoint.spec, expected["plain.input_ids"]),
        expected["setup.decoder_replay_prompt_length"].tolist(),
    )
    floors = 0, prompt - config.text_config["sliding_window"]
    first = steps.run(0, prompt, needed=prompt - 1, floors=floors)
    assert_close(np.concatenate([first, steps.one_by_one(prompt, floors=floors)], 1), expected[f"plain.{name}.logits"])


def test_encoder_replay_by_one_window(models, expected):
    steps, (hit,) = (
        Steps.of(models["plain"], expected["plain.input_ids"]),
        expected["setup.encoder_replay_hit_length"].tolist(),
    )
    steps.run(0, hit)
    length, first = len(steps.texts[0]), hit - 8
    logits = steps.run(first, length, read=length - hit, kept=hit, floors=(first, first))
    assert_close(logits, expected["plain.encoder_replay.logits"])


@pytest.mark.parametrize("mode", MODES)
def test_every_intermediate_value(models, expected, mode):
    model, ids = models[mode].engine.backend.model, expected[f"{mode}.input_ids"][0].tolist()
    cache, span, found, hooks = KVCache(packs_entries=mode != "plain"), Span(ids, range(len(ids))), {}, []
    batch, state = Batch([span]), SimpleNamespace(layer=0, engram_rows=[])

    def note(name, value):
        found[f"layers.{state.layer}.{name}"] = value

    def cached(owner, entries):
        return read_entries(cache, owner, entries, 0, span, torch.arange(len(ids) // entries.ratio))

    def note_selection(result, q, weights, pool, *others):
        *_, owner, keys, count, candidates = others
        seen = torch.arange(1, len(ids) + 1) // keys.ratio
        heads = rounded(q, cache, keys).unflatten(1, (-1, keys.key_dim))
        note(
            "index_score",
            indexer.visible_scores(heads, weights, seen, partial(read_entries, cache, owner, keys, 0, span)),
        )
        note("selected", result[:, :count])
        if candidates and pool is None:
            note("candidates", indexer.within(result[:, count:], len(ids), candidates).tril())

    def watch(op, *args, **kwargs):
        result = op(*args, **kwargs)
        if op.__name__ == "route":
            note("experts", result.chunk(2, dim=1)[0])
        elif op.__name__ == "engram_rows":
            state.engram_rows.append(engram.addresses(*args[1:]))
        elif op.__name__ == "engram_gate":
            note("after_engram", result)
        elif op.__name__ == "select_entries":
            note_selection(result, *args)
        elif op.__name__ == "store_entries" and args[-1].format:
            note({"q8": "window_kv", "q4kv": "global_kv", "q4idx": "index_k"}[args[-1].format], cached(*args[-2:]))
        return result

    def after_layer(module, inputs, output):
        note("streams", output)
        note("mix", inputs[1].carried["read"])
        state.layer += 1

    for layer in layers_of(model):
        hooks.append(layer.register_forward_hook(after_layer))
        for name, module in (("attn", layer.attention), ("ffn", layer.feed_forward)):
            hooks.append(module.register_forward_pre_hook(lambda _, inputs, name=name: note(f"{name}_in", inputs[0])))
            hooks.append(module.register_forward_hook(lambda _, __, output, name=name: note(f"{name}_out", output)))
    hooks.append(model.decoder.norm.register_forward_hook(lambda _, __, output: found.update(final_hidden=output)))
    with ops.intercepted(watch):
        model("tokens", batch, cache)
    for hook in hooks:
        hook.remove()
    found["engram_rows"] = torch.stack(state.engram_rows, dim=1)
    wanted = {name.split(".", 2)[2]: value for name, value in expected.items() if name.startswith(f"{mode}.seq0.")}
    assert len(wanted) > 90
    for name, value in wanted.items():
        np.testing.assert_allclose(found[name].float().view(value.shape), value, rtol=0, atol=1e-4, err_msg=name)


def test_engram_tables(models, expected):
    engrams = [layer.engram for layer in layers_of(models["plain"].engine.backend.model) if layer.engram]
    for index, each in enumerate(engrams):
        primes = np.array(each.spec.hashes.primes)
        assert each.classes.tolist() == expected["engram.token_map"].tolist()
        assert primes.tolist() == expected["engram.primes"][index].ravel().tolist()
        assert (primes.cumsum() - primes).tolist() == expected["engram.offsets"][index].tolist()
        assert list(each.spec.hashes.multipliers) == expected["engram.multipliers"][index].tolist()
    assert len(engrams) == 2


@pytest.mark.parametrize(("name", "format"), [("q8", "q8"), ("q4_index", "q4idx"), ("q4_kv", "q4kv")])
def test_roundings(expected, name, format):
    x, blocks = torch.from_numpy(expected["quant.input"]), formats.FORMATS[format]
    np.testing.assert_array_equal(blocks.round(x), expected[f"quant.{name}"])
    np.testing.assert_array_equal(blocks.decode(blocks.encode(x)), expected[f"quant.{name}"])


def test_decoded_weights(published, expected):
    layer = Transformer.pretrained(open_checkpoint(published / "tiny")).encoder.layers[0]
    np.testing.assert_array_equal(widened(layer.attention.window.weight), expected["decoded.layers.0.attn.wkv.weight"])
    expert = expected["decoded.layers.0.ffn.experts.0.w1.weight"]
    np.testing.assert_array_equal(widened(layer.feed_forward.gate)[0], expert)


@pytest.fixture(scope="module")
def real(published):
    return read_spec(published)


def test_the_real_config_gives_every_tensor(published, real):
    wanted = {}
    with (published / "tensors.tsv").open() as file:
        for row in csv.DictReader(file, delimiter="\t"):
            runs = [[0]] if row["i"] == "-" else [list(map(int, run.split("-"))) for run in row["i"].split(",")]
            layers = [layer for run in runs for layer in range(run[0], run[-1] + 1)]
            about = row["dtype"], tuple(map(int, row["stored_shape"].split("x")))
            experts = range(int(row["count"]) // len(layers))
            wanted |= {row["name"].format(i=i, e=e): about for i in layers for e in experts}
    found = []
    for parameter, shape in Transformer.unallocated(real).shapes().items():
        names, format = layout(real, parameter)
        found += [each for name in names for each in stored_as(name, format, shape[-2:])]
    assert len(found) == len(wanted)
    assert {name: (dtype, shape) for name, dtype, shape in found} == wanted


def test_the_real_config_gives_the_published_figures(real):
    sizes = {name: math.prod(shape) for name, shape in Transformer.unallocated(real).shapes().items()}
    assert (
        sum(size for name, size in sizes.items() if ".engram." not in name and "drafter" not in name) == 551_566_180_464
    )
    assert sum(size for name, size in sizes.items() if name.endswith(".engram.table")) == 196_613_849_600
    assert KVCache(real, packs_entries=True).pages.page_bytes == 890 * PAGE_TOKENS
    assert (real.architecture, len(real.encoder.layers), real.reach.upper) == ("causal-encoder-decoder", 20, 2540)
    multipliers = 76632096046245, 4839876093313, 35959672319349, 73987337458391
    assert real.encoder.layers[1].engram.hashes.multipliers == multipliers
