"""Runs that are killed, diverge, fill their disk or share their work, and the stored formats that they resume from."""

import errno
import itertools
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from lessons import DEVICES, rows
from safetensors.torch import load_file

import fourfold
from fourfold.cli import main
from fourfold.training import disk, folder, memory
from fourfold.training.optimizer import AdamW

SAMPLES = Path(__file__).parent / "samples"


class Killed(BaseException):
    pass


def stop_after(step):
    def on_step(progress):
        if progress.step == step:
            raise Killed

    return on_step


def contents(path):
    return {each.name: each.read_bytes() for each in path.iterdir()}


def jsonl(path, data):
    path.write_text("".join(json.dumps(row) + "\n" for row in data))
    return path


@pytest.fixture
def masked(tiny, train):
    """A run in which order, masks and dropout are all random."""
    data, source = rows("text", 7), tiny("bert", num_hidden_layers=1)
    settings = {"source": source, "steps": 6, "batch_size": 3, "save_every": 2, "validation": data[:2]}
    return lambda out=None, **options: train("mlm", data, out, **settings | options)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("lora", [None, 2])
def test_a_stopped_run_resumes_to_the_same_curve(masked, tmp_path, lora, device):
    whole, seen = masked(lora=lora, device=device), []
    with pytest.raises(Killed):
        masked(tmp_path / "out", lora=lora, device=device, on_step=stop_after(5))
    resumed = masked(tmp_path / "out", lora=lora, device=device, on_step=seen.append)
    assert [each.step for each in seen] == [5, 6]
    assert resumed.losses == pytest.approx(whole.losses, rel=0, abs=0 if device == "cpu" else 1e-4)
    assert resumed.tokens == whole.tokens and len(resumed.validations) == len(whole.validations)
    assert masked(tmp_path / "out", lora=lora, device=device, on_step=stop_after(6)) == resumed


def test_a_run_may_die_at_any_rename(masked, tmp_path, monkeypatch):
    whole, replace = masked(steps=3), os.replace
    for moment in itertools.count():
        out, renames = tmp_path / f"killed{moment}", itertools.count()

        def dying(source, target, out=out, renames=renames, moment=moment):
            if Path(target).parent == out and next(renames) == moment:
                raise Killed
            replace(source, target)

        monkeypatch.setattr(os, "replace", dying)
        try:
            masked(out, steps=3)
            break
        except Killed:
            assert masked(out, steps=3).losses == whole.losses
        assert contents(out).keys() == contents(whole.folder).keys()
        assert contents(out)["model.safetensors"] == contents(whole.folder)["model.safetensors"]
    assert moment > 10


def test_sigkill_loses_nothing_of_a_new_model(tmp_path, capsys):
    data = jsonl(tmp_path / "data.jsonl", rows("seq2seq", 20))
    options = f"--architecture encoder-decoder --objective seq2seq --data {data} --width 64 --layers 2 --steps 16"
    options = [*options.split(), "--batch-size", "3", "--device", "cpu", "--threads", "1", "--json"]
    command = [sys.executable, "-m", "fourfold", "train", tmp_path / "out", *options, "--save-every", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("Step 4:") for line in process.stderr)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    results = []
    for name in ("out", "whole"):
        assert main(["train", str(tmp_path / name), *options]) == 0
        printed = capsys.readouterr()
        assert ("Resuming after step" in printed.err) == (name == "out")
        results.append((json.loads(printed.out)["losses"], (tmp_path / name / "model.safetensors").read_bytes()))
    assert results[0] == results[1]


@pytest.mark.parametrize(("step", "options", "saved"), [(4, {}, 2), (6, {}, 4), (6, {"validation": False}, 4)])
def test_weights_that_give_nan_are_never_saved(masked, load, tmp_path, monkeypatch, step, options, saved):
    update = AdamW.update

    def overflowing(self, now, *rest):
        update(self, now, *rest)
        if now == step:
            self.weights["encoder.layers.0.attention.input.weight"].data.mul_(1e30)  # still finite

    with monkeypatch.context() as patch, pytest.raises(fourfold.TrainingError, match="not finite") as caught:
        patch.setattr(AdamW, "update", overflowing)
        masked(tmp_path / "out", validate_every=100, **options)
    assert f"checkpoint of step {saved}" in caught.value.__notes__[0]
    assert torch.tensor(load(tmp_path / "out").logits([2, 40, 3])).isfinite().all()
    assert masked(tmp_path / "out", validate_every=100, **options).losses == masked(**options).losses


def test_a_full_disk_leaves_the_last_checkpoint(masked, tmp_path):
    out, limits, before = tmp_path / "out", resource.getrlimit(resource.RLIMIT_FSIZE), {}

    def fill(progress):
        if progress.step == 3:
            before.update(contents(out))
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))

    try:
        with pytest.raises(fourfold.TrainingError, match="Cannot write to"):
            masked(out, on_step=fill)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(out) == before and disk.STATE in before
    assert masked(out).losses == masked().losses


def test_nothing_is_replaced_unasked_or_before_there_is_something_new(masked, tiny, tmp_path, monkeypatch):
    out = masked().folder
    before = contents(out)
    with pytest.raises(fourfold.InputError, match=r"differs from this one in its learning_rate\."):
        masked(out, learning_rate=0.1)
    with pytest.raises(fourfold.InputError, match="is the source"):
        masked(out, source=out, overwrite=True)
    with pytest.raises(fourfold.InputError, match=r"already holds model\.safetensors"):
        masked(shutil.copytree(tiny("gpt2"), tmp_path / "theirs"))

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(fourfold.TrainingError, match="No space left"):
        patch.setattr(disk, "save_file", full)
        masked(out, overwrite=True)
    assert contents(out) == before
    (out / "notes.txt").write_text("mine")
    masked(out, lora=2, overwrite=True)
    assert sorted(contents(out)) == [
        "adapter_config.json",
        "adapter_model.safetensors",
        "loss.svg",
        "notes.txt",
        "training.json",
    ]


def test_two_runs_cannot_share_a_folder(masked, tmp_path):
    with pytest.raises(fourfold.InputError, match="Another run"):
        masked(tmp_path / "out", on_step=lambda _: masked(tmp_path / "out"))
    assert not (tmp_path / "out").exists()


def test_a_damaged_or_newer_state_is_refused(masked, tmp_path):
    with pytest.raises(Killed):
        masked(out := tmp_path / "out", on_step=stop_after(3))
    state = (out / disk.STATE).read_bytes()
    for damaged, message in (
        (state[:-9], "is damaged"),
        (state[:-1] + bytes([state[-1] ^ 1]), "content has changed"),
        (state.replace(b'"format_version":"1"', b'"format_version":"2"'), "Upgrade fourfold"),
    ):
        (out / disk.STATE).write_bytes(damaged)
        with pytest.raises(fourfold.CheckpointError, match=message):
            masked(out)


@pytest.mark.parametrize("damage", [{"losses": "abc"}, {"tokens": None}, {"seconds": 0}, {"finished": "no"}])
def test_a_damaged_record_is_refused(tmp_path, damage):
    record = json.loads((SAMPLES / "run-1" / disk.RECORD).read_text())
    (tmp_path / disk.RECORD).write_text(json.dumps(record | damage))
    with pytest.raises(fourfold.CheckpointError, match="is damaged"):
        folder.read_record(tmp_path)


def test_an_unusable_folder_is_refused_before_the_data_is_read(train, tiny, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "odd" / "config.json").mkdir(parents=True)
    for out, message in (("file", "Not a directory"), ("odd", "is a folder"), ("x" * 300, "long"), ("\0", "a path")):
        with pytest.raises(fourfold.Error, match=message):
            train("mlm", "absent.txt", tmp_path / out, source=tiny("bert"))


def test_too_little_memory_is_foreseen_or_explained(masked, monkeypatch):
    with pytest.raises(fourfold.TrainingError, match="not enough memory"):
        masked(on_step=lambda _: torch.empty(2**58))
    monkeypatch.setattr(memory, "memory", lambda: 10**5)
    with pytest.raises(fourfold.InputError, match=r"this machine has .* Train with lora"):
        masked()
    assert masked(lora=2, steps=1).losses


def test_a_new_model_leaves_nothing_in_the_temporary_folder_while_it_trains(train, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    seen, sizes = [], {"architecture": "decoder", "width": 64, "layers": 2, "steps": 1}
    train("next-token", rows("text"), **sizes, on_step=lambda _: seen.append(list(tmp_path.glob("fourfold-*"))))
    assert seen == [[]]


def resume_the_sample(train, out, **options):
    settings = {"source": SAMPLES / "model-1", "steps": 6, "batch_size": 2, "learning_rate": 0.05, "save_every": 3}
    return train("next-token", [{"text": "a b c"}, {"text": "c c a b"}, {"text": "b a"}], out, **settings, **options)


def test_version_1_of_each_format_still_opens(train, load, tmp_path):
    """The samples were written by the first release. Never write them again: add new ones beside them."""
    expected = json.loads((SAMPLES / "expected-1.json").read_text())
    assert load(SAMPLES / "model-1").logits([1, 3, 4])[-1].tolist() == pytest.approx(expected["logits"], abs=1e-5)
    seen = []
    resumed = resume_the_sample(train, shutil.copytree(SAMPLES / "run-1", tmp_path / "out"), on_step=seen.append)
    assert seen[0].step == 4 and resumed.losses == pytest.approx(expected["losses"], abs=1e-4)


WORKER = """
import json, sys, torch, fourfold
def stop(progress):
    if progress.step == 3:
        raise SystemExit("resumed from the wrong step")
torch.distributed.init_process_group("gloo")
for run in json.loads(sys.argv[1]):
    fourfold.train(**run, on_step=stop if run["objective"] == "seq2seq" else None)
torch.distributed.destroy_process_group()
"""


def test_two_gloo_processes_equal_one(tiny, tmp_path):
    common = {"steps": 5, "learning_rate": 0.003, "dropout": 0, "device": "cpu", "threads": 1, "precision": "float32"}
    common |= {"pass_tokens": 60, "save_every": 3, "validate_every": 3}
    runs = [
        {"objective": "next-token", "source": str(tiny("ced")), "batch_size": 5},
        {"objective": "classify", "source": str(tiny("bert")), "batch_size": 1, "lora": 2},  # one process is idle
        {"objective": "seq2seq", "source": str(tiny("t5")), "batch_size": 4},  # begun by one process
    ]
    runs = [run | common | {"data": rows(run["objective"]), "validation": rows(run["objective"], 3)} for run in runs]
    with pytest.raises(Killed):
        fourfold.train(tmp_path / "two2", **runs[2], on_step=stop_after(4))
    (tmp_path / "worker.py").write_text(WORKER)
    shared = json.dumps([run | {"out": str(tmp_path / f"two{index}")} for index, run in enumerate(runs)])
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    environment = os.environ | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    done = subprocess.run(
        [*launcher, tmp_path / "worker.py", shared], env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    for index, run in enumerate(runs):
        one, two = fourfold.train(tmp_path / f"one{index}", **run), folder.read_record(tmp_path / f"two{index}")[2]
        assert two.losses == pytest.approx(one.losses, abs=1e-4) and two.tokens == one.tokens
        for ours, theirs in zip(two.validations, one.validations, strict=True):
            assert vars(ours) == pytest.approx(vars(theirs), abs=1e-4)
        weights = (load_file(tmp_path / f"{name}{index}" / "model.safetensors") for name in ("one", "two"))
        torch.testing.assert_close(*weights, atol=5e-4, rtol=0)
