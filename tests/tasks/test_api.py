"""`load`, and what every method does with the things that callers pass."""

import importlib.metadata
import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import fourfold
from fourfold.backends.machine import cores

TEXTS = ["A [MASK] sleeps", "[MASK] is ready!"]
TASKS = {
    "embed": (None, lambda model, texts: model.embed(texts).tolist()),
    "classify": ("classes", lambda model, texts: model.classify(texts)),
    "fill": ("tokens", lambda model, texts: model.fill(texts)),
    "tag": ("tags", lambda model, texts: model.tag(texts)),
    "answer": ("spans", lambda model, texts: model.answer("Who?", texts)),
}


@pytest.fixture(params=TASKS)
def task(request, tiny, load):
    head, call = TASKS[request.param]
    return lambda texts: call(load(tiny("bert", head)), texts)


def imported_by(code):
    script = f"import sys, fourfold; {code}; print(*sys.modules)"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    return set(run.stdout.split())


def test_importing_the_package_imports_no_engine():
    assert "numpy" not in imported_by("fourfold.Error")
    assert all(getattr(fourfold, name) for name in fourfold.__all__)
    assert fourfold.__version__ == importlib.metadata.version("fourfold")


def test_a_warm_start_imports_nothing_heavy(tiny, load):
    load(tiny("bert", None)).embed("Tea")
    modules = imported_by(f"fourfold.load({str(tiny('bert', None))!r}).embed('Tea')")
    assert not modules & {"torch", "transformers", "huggingface_hub", "jinja2"}


def test_defaults_and_the_reference_backend(tiny, load):
    model = fourfold.load(tiny("bert", None), device="cpu", backend="reference", replay="full", prefix_cache=False)
    assert (model.architecture, model.precision, model.settings.kv) == ("encoder", "float32", "float32")
    assert model.threads == cores()
    assert_allclose(model.embed(TEXTS), load(tiny("bert", None)).embed(TEXTS), atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"precision": "float16"}, "one of float32, bfloat16, int8, int4"),
        ({"precision": "int8", "backend": "reference"}, "use the native one"),
        ({"backend": "triton", "device": "cpu"}, "needs a GPU"),
        ({"backend": "onnx"}, "one of native, reference"),
        ({"device": "tpu"}, "cpu, cuda or cuda:N"),
        ({"device": f"cuda:{torch.cuda.device_count()}"}, "no device"),
        ({"threads": 0}, "at least 1"),
        ({"threads": 10**30}, "1,?024"),
        ({"threads": True}, "whole number"),
        ({"kv": "int3"}, "one of float32, bfloat16"),
        ({"replay": "fast"}, "one of exact, window, full"),
        ({"prefix_cache": 3}, "True, False or a folder"),
        ({"adapter": 7}, "LoRA folder"),
        ({"source": None}, "name or a folder"),
        ({"source": ""}, "name or a folder"),
        ({"kv": "fp4"}, "keeps no KV cache"),
        ({"speculate": "lookup"}, "does not generate"),
    ],
    ids=str,
)
def test_load_refuses(tiny, arguments, message):
    with pytest.raises(fourfold.InputError, match=message):
        fourfold.load(**{"source": tiny("bert", None)} | arguments)


def test_one_text_gives_one_result_and_any_collection_a_list(task):
    expected = [task(text) for text in TEXTS]
    for texts in (TEXTS, np.array(TEXTS), np.array(TEXTS, object), iter(TEXTS)):
        assert task(texts) == expected
    assert task(np.str_(TEXTS[0])) == expected[0]
    assert task([]) == []


@pytest.mark.parametrize("bad", [None, b"tea", 1.5, 7, "half \ud83e"], ids=ascii)
def test_a_bad_item_is_named_by_its_index(task, bad):
    with pytest.raises(fourfold.InputError, match=r"^Item 2: The (text|context) ") as caught:
        task([*TEXTS, bad])
    assert caught.value.index == 2 and str(caught.value).endswith(caught.value.reason)
    with pytest.raises(fourfold.InputError, match=r"^The (text|context) ") as caught:
        task(bad)
    assert caught.value.index is None


@pytest.mark.parametrize("texts", [{"text": "tea"}, {"tea", "cat"}])
def test_a_collection_with_keys_or_no_order_is_refused(task, texts):
    with pytest.raises(fourfold.InputError, match="Give a list"):
        task(texts)


def test_tuples_and_empty_inputs(tiny, load):
    embedder, classifier = load(tiny("bert", None)), load(tiny("bert", "classes", num_labels=1))
    assert_array_equal(embedder.embed(tuple(TEXTS)), embedder.embed(TEXTS))
    assert embedder.embed([]).shape == (0, 48)
    assert_array_equal(embedder.embed(""), embedder.embed([2, 3]))  # [CLS] [SEP]
    assert classifier.rerank("tea", []) == []
    with pytest.raises(fourfold.InputError, match="A pair holds two texts, not 3"):
        classifier.classify(("a", "b", "c"))
    with pytest.raises(fourfold.InputError, match="Item 1: The text has no tokens"):
        load(tiny("gpt2", None)).embed(["tea", ""])


@pytest.mark.parametrize(
    ("ids", "message"),
    [([5] * 400 + [331], "331 at position 400"), ([-1], "out of range"), ([1, 2.5], "whole number"), ([], "no tokens")],
    ids=["large", "negative", "fraction", "empty"],
)
def test_bad_token_ids(tiny, load, ids, message):
    with pytest.raises(fourfold.InputError, match=f"Item 1: .*{message}"):
        load(tiny("bert", None)).embed([[1, 2], ids])


def test_a_task_that_the_model_cannot_do(tiny, load):
    model = load(tiny("bert", None))
    for name, *arguments in [("classify", "a"), ("fill", "a"), ("tag", "a"), ("rerank", "a", ["b"]), ("generate", "a")]:
        with pytest.raises(fourfold.TaskError, match=f"is an encoder and cannot do `{name}`"):
            getattr(model, name)(*arguments)
    with pytest.raises(fourfold.TaskError, match="is an encoder and cannot do `answer`"):
        model.answer("a", "b")


def test_the_generating_methods_keep_the_callers_form(tiny, load):
    model, options = load(tiny("llama")), {"max_tokens": 4, "temperature": 0}
    one = model.generate("Tea is", **options)
    assert model.generate(["Tea is", model.checkpoint.tokenizer.encode("Tea is")], **options) == [one, one]
    assert model.generate([], **options) == []
    assert "".join(model.stream("Tea is", **options)) == one.text
    assert len(model.generate("Tea is", n=3, max_tokens=2, temperature=1, seed=0)) == 3
    messages = [{"role": "user", "content": "Tea?"}]
    assert "".join(model.stream_chat(messages, **options)) == model.chat(messages, **options).text
    assert model.score(["Tea is ready"]) == [model.score("Tea is ready")]
    with pytest.raises(fourfold.InputError, match="one prompt"):
        model.stream(["a", "b"])


def test_beside_a_gpu_int8_runs_on_the_cpu_unless_triton_is_chosen(tiny, monkeypatch):
    monkeypatch.setattr("fourfold.tasks.devices._DRIVER_FILES", ("/",))
    monkeypatch.setattr("fourfold.tasks.devices._gpus", lambda: 1)
    assert fourfold.load(tiny("bert"), precision="int8").device == "cpu"
    with pytest.raises(fourfold.Error, match="backend='triton'"):
        fourfold.load(tiny("bert"), precision="int8", device="cuda")


def test_a_value_too_long_or_deep_to_print_is_refused_in_a_few_words(tiny, load):
    model, deep = load(tiny("llama")), []
    for _ in range(3000):
        deep = [deep]
    for value in (10**5000, [10**5000], {10**5000: 1}, deep):
        calls = [partial(fourfold.load, tiny("llama"), **{name: value}) for name in ("device", "kv", "threads")]
        calls += [partial(fourfold.load, tiny("llama"), cache_memory=value), partial(model.logits, [value])]
        calls += [partial(model.generate, "Tea", **{name: value}) for name in ("max_tokens", "stop", "logit_bias")]
        for call in calls:
            with pytest.raises(fourfold.InputError, match=r"^.{,250}$"):
                call()
