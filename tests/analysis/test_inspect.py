import json
import shutil
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager

import pytest
import tiny as tiny_models
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import fourfold
from fourfold.analysis.cost import inspect, mechanisms, rules
from fourfold.batch import PAGE_TOKENS, Batch, Span
from fourfold.model import ops
from fourfold.spec import Visibility

GENERATORS = ("gpt2", "gemma3_text", "t5", "ced", "converted", "gemma3n_text", "gemma4_text", "deepseek")
ATTENTION = ("attend", "attend_sparse", "attend_block", "select_entries")
IDS = list(range(5, 150))


def reference(path, **options):
    return fourfold.load(path, backend="reference", threads=1, prefix_cache=False, **options)


@contextmanager
def counted():
    """Gives the FLOPs of the reference backend's steps, as "attention" and "weights"."""
    found = Counter()
    with FlopCounterMode(display=False) as counter:

        def count(op, *args, **kwargs):
            before = counter.get_total_flops()
            result = op(*args, **kwargs)
            found["attention" if op.__name__ in ATTENTION else "weights"] += counter.get_total_flops() - before
            return result

        with ops.intercepted(count):
            yield found


def test_every_op_has_a_cost_rule():
    assert set(ops.OPS) <= set(rules.RULES)


@pytest.mark.parametrize("name", ["bert", "deberta-v2", *GENERATORS])
def test_parameters_are_those_that_are_allocated(folder, name):
    allocated = dict(reference(folder(name)).engine.backend.model.named_parameters())
    found = inspect(folder(name))
    assert found.parameters.total == sum(each.numel() for key, each in allocated.items() if ".classes" not in key)
    assert found.parameters.total == sum(part.parameters for part in (*found.layers, *found.other_parts))
    for layer in found.layers:
        own = [each for key, each in allocated.items() if key.startswith(f"{layer.name}.") and ".classes" not in key]
        assert layer.parameters == sum(map(torch.numel, own))


@pytest.mark.parametrize("name", ["gpt2", "gemma3_text", "t5"])
def test_parameters_are_those_of_transformers(folder, name):
    theirs = tiny_models.auto_class(name).from_pretrained(folder(name))
    assert inspect(folder(name)).parameters.total == theirs.num_parameters()


def test_an_encoders_flops_are_those_of_transformers(folder):
    theirs = tiny_models.auto_class("bert", "tags").from_pretrained(folder("bert"), attn_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        theirs(torch.tensor([IDS[:40]]))
    found = inspect(folder("bert"), context=40)
    assert 40 * found.flops.prefill == counter.get_total_flops()
    assert (found.flops.decode, found.parameters.active_decode, found.cache.total_bytes) == (0, 0, 0)


@pytest.mark.parametrize(
    ("name", "replay"), [*((name, "exact") for name in GENERATORS), ("ced", "window"), ("ced", "full")]
)
def test_prefill_flops_are_those_of_pytorchs_counter(folder, name, replay):
    """A token at a time, since in a longer step the counter includes the pairs that the mask hides."""
    model, length = reference(folder(name), replay=replay), 24
    model.engine.scheduler.step_tokens = 1
    with counted() as flops:
        model.generate(IDS[:length], max_tokens=1, temperature=0)
    found = inspect(folder(name), context=length, replay=replay).flops
    if name == "t5":  # its first token is a step of the decoder, at position 0
        with counted() as first:
            model.engine.backend.run("tokens", Batch([Span([0], range(1), 0, [0], None, length, [1, 2])]))
        flops -= first
    assert flops["weights"] == pytest.approx(length * (found.prefill - found.prefill_attention), rel=1e-12)
    if name not in ("converted", "deepseek"):  # their plain forms multiply padding too, until there are enough keys
        # PyTorch weighs a lone key's value with no matrix product, so each head's first query is half counted.
        assert 0 <= round(length * found.prefill_attention) - flops["attention"] < 0.003 * flops["attention"]


@pytest.mark.parametrize("name", GENERATORS)
def test_decode_flops_are_those_of_pytorchs_counter(folder, name):
    # Past every window. DeepSeek's selections are full by 9, and its plain form scores past its pool from 10.
    model, length = reference(folder(name)), 9 if name in ("deepseek", "t5") else 30
    prompt, new = (IDS[:length], length) if name == "t5" else (IDS[: length - 1], 2)
    totals = []
    for tokens in (new - 1, new):
        with counted() as flops:
            model.generate(prompt, max_tokens=tokens, min_tokens=tokens, temperature=0)
        totals.append(flops)
    found, spec = inspect(folder(name), context=length).flops, model.checkpoint.spec
    if name == "converted":  # its global cache's mask hides the newest keys, which the counter includes
        for attention in (layer.attention for layer in spec.decoder.layers):
            far = attention.sources[1]
            width = len(attention.readers) * (far.keys.key_dim + far.keys.value_dim)
            totals[1]["attention"] -= 2 * -far.visibility.ahead * width
        totals[1]["attention"] -= 2 * (spec.memories[0].handed_on.key_dim + spec.memories[0].handed_on.value_dim)
    assert totals[1] - totals[0] == {
        "weights": found.decode - found.decode_attention,
        "attention": found.decode_attention,
    }


@pytest.mark.parametrize(
    ("name", "kv"),
    [("gpt2", "float32"), ("gemma3_text", "fp4"), ("t5", "float32"), ("ced", "float32")],
)
def test_cache_bytes_are_those_that_the_engine_holds(folder, name, kv):
    model, length, batch = fourfold.load(folder(name), threads=1, kv=kv, prefix_cache=False), 100, 3
    engine, held = model.engine, []
    run = engine.backend.run
    engine.backend.run = lambda *arguments: (held.append(engine.usage().cache_bytes), run(*arguments))[1]
    prompt, new = (IDS[:length], length) if name == "t5" else (IDS[:20], length - 19)
    model.generate([prompt] * batch, max_tokens=new, min_tokens=new, temperature=0)
    found = inspect(folder(name), context=length, batch=batch, kv=kv).cache
    spare = batch * engine.backend.windows.page_bytes  # is set aside for guesses, which may run into one more page
    assert found.total_bytes - spare == max(held)
    if name != "t5":
        assert PAGE_TOKENS * found.global_bytes_per_token == engine.backend.pages.page_bytes
    assert PAGE_TOKENS * found.window_bytes == tiny_models.WINDOW * engine.backend.windows.page_bytes


def test_each_layer_has_its_own_cache_and_role(folder):
    found = inspect(folder("ced"), context=100)
    assert [layer.role for layer in found.layers] == ["causal"] * 2 + ["window 8 + shared causal"] * 2
    assert [layer.reads for layer in found.layers] == [(), (), ("memories.0",), ("memories.0",)]
    row = 4 * 2 * (12 + 16)  # values are padded to 16
    assert [layer.cache_bytes for layer in found.layers] == [100 * row] * 2 + [8 * row] * 2
    assert found.cache.global_bytes_per_token == 2 * row + 4 * (20 + 16)
    assert [layer.active_prefill for layer in found.layers] == [found.layers[0].parameters] * 2 + [0] * 2


def test_the_largest_batch_and_context_just_fit(folder):
    def memory(**options):
        return inspect(folder("gpt2"), memory=500_000, **{"context": 70} | options).memory

    batch, context = memory().largest_batch, memory(batch=3).longest_context
    assert memory(batch=batch).fits and not memory(batch=batch + 1).fits
    assert memory(batch=3, context=context).fits and not memory(batch=3, context=context + 1).fits


def test_the_published_figures_of_deepseek(shared_data):
    if not (published := shared_data.parent / "deepseek-v41").is_dir():
        pytest.skip(f"DeepSeek-V4.1's config is not at {published}")
    found = inspect(published / "config.json")
    counts, norm, image_bias = found.parameters, 5120, 384
    assert (counts.backbone, counts.engram) == (551_566_180_464, 196_613_849_600)
    assert (counts.engram_projections, counts.drafter) == (314_654_720, 14_225_362_530)
    # The published sums leave out the norm that ends each phase, and count a bias that only images use.
    assert counts.active_prefill == 7_895_563_064 + norm - 20 * image_bias
    assert counts.active_decode == 16_130_583_664 + norm - 40 * image_bias
    assert (found.cache.global_bytes_per_token, found.cache.window_bytes) == (890, 2_703_360)
    assert (found.architecture, len(found.layers)) == ("causal-encoder-decoder", 40)


def test_packed_weights_take_what_their_file_does(folder):
    stored = (folder("deepseek") / "model.safetensors").read_bytes()
    header = json.loads(stored[8 : 8 + int.from_bytes(stored[:8], "little")])
    used = [about["data_offsets"] for name, about in header.items() if name[0] != "_" and not name.endswith("bias_vl")]
    classes = 4 * 320
    assert inspect(folder("deepseek")).memory.weight_bytes == sum(stop - start for start, stop in used) + classes


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.none() | st.integers(4, 12), st.none() | st.integers(-3, 6), st.integers(0, 20), st.integers(1, 20))
def test_pairs_are_those_that_the_mask_allows(behind, ahead, start, count):
    visibility, span = Visibility(behind, ahead), Span([0] * count, range(count), start)
    mask = ops.visible(ops.distances(start, count, span.stop, "cpu"), visibility)
    assert rules.seen(Batch([span]), "tokens", visibility) == (mask.sum(), mask.any(0).sum())
    ratio, most = 1 + count % 3, behind or 50
    entries = sum(min((position + 1) // ratio, most) for position in range(start, span.stop))
    assert mechanisms._entries_seen(Batch([span]), "tokens", ratio, most)[0] == entries


def test_json_from_a_config_alone(folder, command, tmp_path):
    shutil.copy(folder("gpt2") / "config.json", tmp_path)
    shutil.copy(folder("gpt2") / "config.json", tmp_path / "other.json")
    status, printed, _ = command("inspect", tmp_path, tmp_path / "config.json", tmp_path / "other.json", "--json")
    assert status == 0
    assert [each.pop("model") for each in printed] == [
        str(tmp_path / name) for name in ("", "config.json", "other.json")
    ]
    expected = json.loads(json.dumps(inspect(folder("gpt2")).to_json()))
    assert printed == [{name: value for name, value in expected.items() if name != "model"}] * 3
    assert {"backbone", "engram", "total", "active_prefill", "active_decode"} <= printed[0]["parameters"].keys()


def test_a_config_in_this_folder_goes_by_its_name(folder, monkeypatch):
    monkeypatch.chdir(folder("gpt2"))
    assert "<h1>./config.json</h1>" in inspect("./config.json").html()


def test_models_side_by_side(folder, command):
    status, out, err = command("inspect", *map(folder, ("bert", "t5", "ced")), "--context", 200, "--memory", "100kB")
    assert status == 0
    assert "cannot run at a context of 200" in err
    lines = [line.split() for line in out.splitlines()]
    assert ["architecture", "encoder", "encoder-decoder", "causal-encoder-decoder"] in lines
    assert ["fits", "in", "97.7", "KiB", "NO", "NO", "NO"] in lines
    assert "causal + cross" in out


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["--memory", "lots"], "memory must be a size"),
        (["--kv", "int3"], "kv must be one of"),
        (["--context", 10**30], "context can be at most"),
        (["--output", "page.txt"], "should end in .html"),
        ([__file__], "is not a config"),
    ],
)
def test_bad_arguments_are_refused(folder, command, arguments, phrase):
    status, out, err = command("inspect", folder("gpt2"), *arguments)
    assert (status, out) == (1, "")
    assert phrase in err


def test_a_bad_config_file_is_named_as_it_was_given(tmp_path):
    (path := tmp_path / "mine.json").write_text('{"model_type": "llama", "hidden_size": -1}')
    with pytest.raises(fourfold.CheckpointError, match=r"mine\.json has hidden_size -1"):
        inspect(path)


def test_a_second_look_imports_no_pytorch(folder):
    inspect(folder("gpt2"))
    code = "import sys, fourfold.cli; fourfold.cli.main(['inspect', sys.argv[1]]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, folder("gpt2")], check=True)
