import json
import logging
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest

import fourfold
from fourfold.analysis.cost import inspect
from fourfold.analysis.profiling import Profile, measure, profile
from fourfold.backends.cpu import limits
from fourfold.backends.cpu.lowering.core import LOWERERS
from fourfold.model import ops

SAMPLE = Path(__file__).with_name("samples") / "profile-1.json"
SMALL = {"prompt_tokens": 70, "max_tokens": 6, "repeats": 2, "threads": 1}


@pytest.fixture(autouse=True)
def brief_limits(monkeypatch):
    monkeypatch.setattr(limits, "SECONDS", 0)


@pytest.mark.parametrize(("name", "backend"), [("gpt2", "native"), ("ced", "native"), ("ced", "reference")])
def test_each_phase_does_the_work_that_inspect_expects(folder, name, backend):
    report = profile(folder(name), batch=3, backend=backend, prefix_cache=False, **SMALL)
    prefill, decode = report.phases["prefill"], report.phases["decode"]
    assert (prefill.tokens, decode.tokens, decode.steps) == (2 * 3 * 70, 2 * 3 * 5, 2 * 5)
    assert prefill.flops == pytest.approx(prefill.tokens * inspect(folder(name), context=70).flops.prefill)
    assert decode.flops == 6 * sum(inspect(folder(name), context=length).flops.decode for length in range(71, 76))
    assert {key: each.samples for key, each in report.latency.items()} == {"first_token_cold": 6, "output_token": 30}
    assert (report.conditions.concurrency, report.conditions.cache_state, report.prefix) == (3, "cold", None)
    for phase in (prefill, decode):
        assert sum(op.seconds for op in phase.ops) == pytest.approx(phase.seconds)
        assert sum(op.flops for op in phase.ops) == phase.flops
        assert {op.runs_in for op in phase.ops} == {"kernel" if backend == "native" else "PyTorch", "Python"}
        assert {"attend", "linear feed_forward.input", "linear head"} <= {op.name for op in phase.ops if op.flops}
        at = phase.limits
        assert at.compute_share == pytest.approx(phase.flops / phase.seconds / at.flops_per_second)
        assert 0 < max(at.compute_share, at.bandwidth_share) <= at.ceiling_share * 1.000001


def test_bytes_of_a_decoding_step(folder):
    decode = profile(folder("gpt2"), **SMALL | {"max_tokens": 2}).phases["decode"]
    found, width = inspect(folder("gpt2")), 48
    assert decode.weight_bytes / decode.steps == pytest.approx(4 * (found.parameters.active_decode + 2 * width))
    assert decode.cache_bytes / decode.steps == (71 + 1) * found.cache.global_bytes_per_token  # read, and written


def test_a_warm_prefix_is_found_and_a_cold_one_never(folder):
    model = fourfold.load(folder("gpt2"), threads=1)
    prompts = [list(range(5, 45)), list(range(50, 120))]
    expected = model.generate(prompts, max_tokens=5, temperature=0)
    report = profile(model, prompts, max_tokens=3)
    assert (report.prefix.cold_cached_tokens, report.prefix.warm_cached_tokens) == (0, (32 + 64) / 2)
    assert report.latency["first_token_warm"].samples == report.latency["first_token_cold"].samples == 6
    assert "run" not in vars(model.engine.backend)
    again = model.generate(prompts, max_tokens=5, temperature=0)
    assert [each.token_ids for each in again] == [each.token_ids for each in expected]


def test_replay_length_and_parity(folder):
    exact, window, full = (
        profile(folder("ced"), replay=mode, prefix_cache=False, **SMALL).replay for mode in ("exact", "window", "full")
    )
    assert (exact.length, window.length, full.length) == (2 * 7 + 1, 8, 70)
    assert (exact.layer_share, full.layer_share) == (pytest.approx((15 + 8) / 140), 1)
    assert exact.same_tokens == exact.tokens == 6
    assert exact.max_logprob_difference < 1e-5 and window.max_logprob_difference > 1e-3


def test_a_model_that_drafts_for_itself_is_always_accepted(folder):
    report = profile(folder("gpt2"), speculate=folder("gpt2"), **SMALL | {"max_tokens": 12})
    assert report.speculation.accepted_tokens == report.speculation.drafted_tokens > 0
    assert report.speculation.acceptance_rate == 1
    assert (
        report.phases["decode"].steps < report.phases["decode"].tokens == report.latency["output_token"].samples == 22
    )
    assert report.conditions.speculate == str(folder("gpt2"))


def test_an_encoder_has_one_phase_and_a_source_has_no_prefix(folder):
    encoder = profile(folder("bert"), ["Tea is ready!", "A cat sleeps."], batch=2, threads=1)
    assert (list(encoder.phases), list(encoder.latency)) == (["prefill"], ["result"])
    assert encoder.latency["result"].samples == 10
    assert "encoder" in str(encoder)
    both = profile(folder("t5"), **SMALL)
    assert (both.phases["prefill"].steps, both.phases["decode"].tokens, both.prefix) == (4, 10, None)


def test_an_op_with_no_kernel_is_shown_in_pytorch(folder, monkeypatch):
    monkeypatch.delitem(LOWERERS, "rotate")
    report = profile(folder("ced"), **SMALL)
    assert [op.name for op in report.phases["decode"].ops if op.runs_in == "PyTorch"] == ["rotate"]
    assert ["rotate", "PyTorch"] in [line.split()[:2] for line in str(report).splitlines()]


@pytest.mark.parametrize("backend", ["reference", "native"])
def test_only_the_experts_that_were_routed_to_count(folder, backend):
    prompts, options = [list(range(5, 9)), list(range(9, 13))], {"precision": "float32", "kv": "float32", "threads": 1}
    used = []

    def watch(op, *args, **kwargs):
        if op.__name__ == "experts" and len(args[0]):
            used.append(len(args[1][:, :2].unique()))
        return op(*args, **kwargs)

    with ops.intercepted(watch):
        model = fourfold.load(folder("deepseek"), backend="reference", **options)
        model.generate(prompts, max_tokens=4, min_tokens=4, temperature=0)
    report = profile(folder("deepseek"), prompts, batch=2, max_tokens=4, repeats=1, backend=backend, **options)
    decode, used = report.phases["decode"], used[6:]
    assert (decode.experts.routed, decode.experts.of) == (pytest.approx(sum(used) / len(used)), 6)
    assert min(used) < 4  # two tokens shared one, which no rule could have known
    one = 3 * 64 * 32 * (1 / 2 + 1 / 32)  # in FP4, with scales
    assert next(op.bytes for op in decode.ops if op.name == "experts") == pytest.approx(sum(used) * one)


def test_percentiles_are_samples():
    assert measure._latency([float(n) for n in range(200, 0, -1)]) == measure.Latency(100, 190, 198, 200)
    assert measure._latency([3.0, 1.0, 2.0]) == measure.Latency(2, 3, 3, 3)


def test_the_slices_of_a_trace_nest(folder, tmp_path):
    profile(folder("gpt2"), batch=2, trace=tmp_path / "trace.json", **SMALL)
    slices = [each for each in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if each["ph"] == "X"]

    def spans(kind, track=1):
        found = [
            (each["ts"], each["ts"] + each["dur"]) for each in slices if (each["cat"], each["tid"]) == (kind, track)
        ]
        assert all(stop <= start for (_, stop), (start, _) in pairwise(found))
        return found

    assert (len(spans("run")), len(spans("step")), len(spans("request", 3))) == (2, 1 + 6, 1 + 6)
    for inner, outer in ((spans("kernel"), spans("step")), (spans("step"), spans("run"))):
        assert inner and all(any(first <= start <= stop <= last for first, last in outer) for start, stop in inner)


def test_a_saved_report_is_shown_and_compared(folder, command, tmp_path):
    small, saved = ("--prompt-tokens", 40, "--max-tokens", 3, "--threads", 1), tmp_path / "first.json"
    status, (first,), _ = command("profile", folder("gpt2"), *small, "--json", "--output", saved)
    assert status == 0
    assert first == json.loads(saved.read_text()) == json.loads(json.dumps(Profile.load(saved).to_json()))
    status, _, err = command("profile", folder("gpt2"), *small, "--output", saved)
    assert (status, "Measuring" in err, "--overwrite" in err) == (1, False, True)
    status, out, err = command("profile", saved, "--baseline", saved)
    assert (status, err) == (0, "")
    assert "+0.0%" in out and "Conditions that differ" not in out
    _, (second,), err = command("profile", folder("gpt2"), *small, "--kv", "bfloat16", "--baseline", saved, "--json")
    assert second["comparison"]["differences"] == {"kv": ["float32", "bfloat16"]}
    assert "different conditions (kv)" in err
    speeds = [each["phases"]["decode"]["tokens_per_second"] for each in (first, second)]
    change = next(each for each in second["comparison"]["changes"] if each["name"] == "decode: tokens a second")
    assert change["ratio"] == speeds[1] / speeds[0]


def test_a_trace_that_cannot_be_written_loses_no_report(folder, command, tmp_path, full_disk):
    (full := tmp_path / "full").mkdir()
    full_disk(full)
    files = ("--trace", full / "trace.json", "--output", tmp_path / "report.json")
    status, (shown,), err = command("profile", folder("gpt2"), "Tea", "--max-tokens=2", "--threads=1", "--json", *files)
    assert (status, "No space left" in err, list(full.iterdir())) == (1, True, [])
    assert shown == json.loads((tmp_path / "report.json").read_text())


@pytest.mark.parametrize("name", ["profile", "inspect"])
def test_a_missing_file_is_not_looked_for_on_the_hub(command, name):
    status, _, err = command(name, "absent.json")
    assert (status, "absent.json" in err, "HF_TOKEN" in err) == (1, True, False)


def test_the_prompts_are_never_overwritten(command, tmp_path):
    (prompts := tmp_path / "prompts.json").write_text('{"text": "Hello"}\n')
    for option in ("--output", "--trace"):
        status, _, err = command("profile", tmp_path, "--input", prompts, option, prompts, "--overwrite")
        assert (status, "is an input" in err) == (1, True)


def test_a_report_of_version_1_still_opens(caplog):
    report = Profile.load(SAMPLE)
    assert report.to_json()["format_version"] == 1
    assert "Ops in decode" in str(report)
    elsewhere = replace(report, conditions=replace(report.conditions, hardware={"processor": "another"}))
    with caplog.at_level(logging.WARNING, "fourfold"):
        assert elsewhere.against(SAMPLE).differences["processor"][1] == "another"
    assert "different conditions" in caplog.text


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (lambda text: text[:100], "is not JSON"),
        (lambda text: "[]", "is not a profile"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "Upgrade fourfold"),
        (lambda text: text.replace('"samples"', '"other"'), "samples is missing"),
        (lambda text: text.replace('"limits"', '"limitr"'), "limits is missing"),
        (lambda text: text.replace('"seconds": ', '"seconds": NaN, "was": '), "seconds is nan"),
    ],
)
def test_a_damaged_report_is_refused(tmp_path, change, phrase):
    (path := tmp_path / "report.json").write_text(change(SAMPLE.read_text()))
    with pytest.raises(fourfold.InputError, match=phrase):
        Profile.load(path)


def test_a_report_in_the_home_of_an_unknown_user_is_missing():
    with pytest.raises(fourfold.InputError, match="No such file"):
        Profile.load("~no-such-user/report.json")


@pytest.mark.parametrize(
    ("name", "options", "phrase"),
    [
        ("gpt2", {"prompt_tokens": 10**12}, "reads at most 150"),
        ("gpt2", {"prompt_tokens": 140, "max_tokens": 20}, "exceeds this model's context"),
        ("gpt2", {"prompts": ["a"], "prompt_tokens": 5}, "or else prompt_tokens"),
        ("gpt2", {"prompts": []}, "one or more prompts"),
        ("gpt2", {"prompts": ["a"], "batch": 2}, "too few for a batch of 2"),
        ("gpt2", {"prompts": [[5], [9999]]}, "Item 1: The token id 9999"),
        ("gpt2", {"repeats": 0}, "repeats must be"),
        ("bert", {"max_tokens": 4}, "writes no tokens"),
    ],
)
def test_a_bad_workload_is_refused(folder, name, options, phrase):
    with pytest.raises(fourfold.InputError, match=phrase):
        profile(folder(name), threads=1, **options)
