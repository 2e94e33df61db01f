"""The GPU benchmark's own entrants at toy sizes, so that it is known to run before it has a GPU's time."""

import json
from pathlib import Path

import pytest
import torch

SIZES = dict(PROMPT=3, NEW_TOKENS=2, SOURCE=3, TARGET=2, BEAMS=2, TEXTS=2, DEPTHS=(36,), DEEP_TOKENS=1)
SIZES |= dict(VOCABULARY=64, LONGEST_TEXT=8, COPIED_FLOATS=4096)
LLAMA = dict(vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
SMALLER = {
    "1b": LLAMA | {"num_key_value_heads": 1},
    "t5": dict(vocab_size=64, d_model=16, d_ff=16, d_kv=16, num_layers=1, num_heads=1),
    "bert": LLAMA | {"num_hidden_layers": 1},
}


@pytest.fixture
def benchmark(triton_runs, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    from benchmarks import gpu, gpu_models

    for name, size in SIZES.items():
        monkeypatch.setattr(gpu, name, size)
    monkeypatch.setattr(gpu_models, "CONFIGS", {name: gpu_models.CONFIGS[name] | SMALLER[name] for name in SMALLER})
    monkeypatch.setattr(gpu_models, "WINDOW", 4)
    if triton_runs.type == "cpu":
        monkeypatch.setattr(gpu_models, "DEVICE", "cpu")
        monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    return gpu


@pytest.mark.parametrize("name", ["1b fourfold", "t5 fourfold", "bert fourfold", "1b transformers eager"])
def test_an_entrant_gives_figures(benchmark, name):
    first, *_ = benchmark.ENTRANTS[name]().values()
    assert min(first().values()) > 0


def test_the_command_reports_figures_and_failures(benchmark, triton_runs, monkeypatch, tmp_path):
    if triton_runs.type == "cuda":
        pytest.skip("a process that has used the GPU cannot fork")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "no GPU")
    monkeypatch.setitem(benchmark.ENTRANTS, "memory that is broken", lambda: 1 / 0)
    monkeypatch.setattr("sys.argv", ["gpu", "memory", "--output", str(tmp_path / "gpu.json")])
    benchmark.main()
    found = json.loads((tmp_path / "gpu.json").read_text())
    assert found["memory"]["read"]["GB/s"] > 0 and "ZeroDivisionError" in found["memory that is broken"]


def test_the_causal_encoder_decoder_is_as_large_as_the_decoder(benchmark, monkeypatch):
    from benchmarks import gpu_models

    monkeypatch.undo()
    shapes = (benchmark.Transformer.unallocated(gpu_models.model_spec(name)).shapes() for name in ("1b", "ced"))
    decoder, ced = (sum(torch.Size(shape).numel() for shape in each.values()) for each in shapes)
    assert ced == pytest.approx(decoder, rel=0.005)


def test_a_long_prompt_is_run_again_each_time_and_its_cache_is_counted(benchmark):
    from benchmarks import gpu_models

    [case] = benchmark.ENTRANTS["long fourfold ced bfloat16"]().values()
    page_bytes = 16 * 2 * 16 * 2  # of one owner
    assert case()["cache MB"] * 1e6 == pytest.approx((2 * 3 + 3) * page_bytes)
    assert gpu_models.ours("ced").engine.cache.reuse is None
