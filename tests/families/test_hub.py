"""Downloads, against a stand-in for the hub's client that fills a cache as the real one does."""

import errno
import json
import shutil

import huggingface_hub
import pytest
from beside_transformers import copied

from fourfold.errors import CheckpointError
from fourfold.families import hub, open_checkpoint, read_spec
from fourfold.tasks.loading import open_adapted


class FakeHub:
    def __init__(self, folder, cache):
        self.folder, self.repository = folder, cache / "models--maker--model"
        self.snapshot = self.repository / "snapshots" / "abc"
        self.online, self.calls = True, 0

    def list_repo_files(self, name, revision):
        self.calls += 1
        if not self.online or name != "maker/model":
            raise OSError("404 Not Found" if self.online else "no route")
        return [path.name for path in self.folder.iterdir()] + ["pytorch_model.bin", "onnx/model.onnx"]

    def snapshot_download(self, name, revision=None, cache_dir=None, allow_patterns=()):
        self.list_repo_files(name, revision)
        self.snapshot.mkdir(parents=True, exist_ok=True)
        (self.repository / "refs").mkdir(exist_ok=True)
        (self.repository / "refs" / "main").write_text("abc")
        for file in allow_patterns:
            shutil.copy(self.folder / file, self.snapshot)
        return str(self.snapshot)


@pytest.fixture
def fake(tiny, tmp_path, monkeypatch):
    fake = FakeHub(tiny("llama"), tmp_path / "hub")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("FOURFOLD_CACHE", str(tmp_path / "ours"))
    monkeypatch.setattr(huggingface_hub, "list_repo_files", fake.list_repo_files)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", fake.snapshot_download)
    return fake


def test_a_downloaded_model_opens_without_the_network(fake):
    first = open_checkpoint("maker/model")
    fake.calls = 0
    assert open_checkpoint("maker/model").fingerprint == first.fingerprint
    assert fake.calls == 0


def test_a_partial_download_is_completed_or_refused(fake):
    spec = read_spec("maker/model")
    assert {path.name for path in fake.snapshot.iterdir()} == {"config.json", "generation_config.json"}
    fake.online = False
    with pytest.raises(CheckpointError, match=r"Not yet downloaded:.*model\.safetensors"):
        open_checkpoint("maker/model")
    fake.online = True
    assert open_checkpoint("maker/model").spec == spec


def test_another_librarys_download_opens_offline(fake):
    fake.snapshot_download("maker/model", allow_patterns=["config.json", "model.safetensors"])
    fake.online = False
    assert open_checkpoint("maker/model").family == "llama"


def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(fake, tmp_path):
    fake.folder = copied(fake.folder, tmp_path, hidden_act="mish")
    with pytest.raises(CheckpointError, match="mish"):
        open_checkpoint("maker/model")
    assert not (fake.snapshot / "model.safetensors").exists()


def test_an_adapter_on_the_hub_leads_to_its_base(fake, tmp_path):
    base, fake.folder = fake.folder, tmp_path / "adapter"
    fake.folder.mkdir()
    (fake.folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
    (fake.folder / "adapter_model.safetensors").touch()
    checkpoint, adapter = open_adapted("The source", "maker/model")
    assert (checkpoint.folder, adapter) == (base, "maker/model")


@pytest.mark.parametrize("number", [errno.EROFS, errno.ENOSPC])
def test_a_download_with_nowhere_to_go_does_not_blame_the_connection(fake, monkeypatch, number):
    def fail(*args, **options):
        raise OSError(number, "No")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail)
    with pytest.raises(CheckpointError, match=r"Cannot download config\.json.*Set HF_HUB_CACHE"):
        open_checkpoint("maker/model")


@pytest.mark.parametrize("damaged", [b"", b"\xff\0"])
def test_a_damaged_reference_is_fetched_again(fake, damaged):
    first = open_checkpoint("maker/model")
    (fake.repository / "refs" / "main").write_bytes(damaged)
    assert open_checkpoint("maker/model").folder == first.folder


def test_an_unknown_name(fake):
    with pytest.raises(CheckpointError, match=r"no folder maker/modle.*404.*Check the name"):
        open_checkpoint("maker/modle")


def test_only_the_files_that_are_read_are_chosen():
    wanted = ["config.json", "tokenizer.json", "modules.json", "1_Pooling/config.json", "2_Dense/pytorch_model.bin"]
    wanted += ["model.safetensors.index.json", "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
    wanted += ["additional_chat_templates/tool_use.jinja"]
    others = ["README.md", "vocab.txt", "tf_model.h5", "consolidated.safetensors", "modeling.py", "onnx/config.json"]
    others += ["pytorch_model.bin.index.json", "pytorch_model-00001-of-00002.bin", "checkpoint-500/model.safetensors"]
    assert hub.whole(wanted + others) == sorted(wanted)


def test_the_cache_is_where_the_hubs_client_keeps_it():
    assert str(hub._cache()) == huggingface_hub.constants.HF_HUB_CACHE
