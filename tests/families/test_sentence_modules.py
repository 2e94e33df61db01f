"""sentence-transformers' modules, in its old layout and its new one, beside the library itself."""

import json
import shutil

import numpy as np
import pytest
import torch
from beside_transformers import assert_close, edit_json, run
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tiny import TEXT

from fourfold.errors import CheckpointError
from fourfold.families import Pipeline, open_checkpoint


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    torch.manual_seed(0)
    steps = [modules.Transformer(str(tiny("bert", None)), max_seq_length=70), modules.Pooling(48, ("max", "cls"))]
    steps += [modules.Dense(96, 21), modules.Dense(21, 13, False, torch.nn.Identity()), modules.Normalize()]
    folder = tmp_path_factory.mktemp("sentence")
    model = SentenceTransformer(modules=steps, prompts={"query": "tea: "}, default_prompt_name="query", device="cpu")
    model.save(str(folder), create_model_card=False)
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "copy")


def assert_embeds_alike(folder, backends=("reference",)):
    checkpoint = open_checkpoint(folder)
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXT[0], prompt="")
    for backend in backends:
        (vector,) = run(checkpoint, backend, "embedding", checkpoint.tokenizer.encode(TEXT[0]))
        assert_close(vector / np.linalg.norm(vector), expected)
    return checkpoint


def test_p5_pooling_dense_modules_and_prompts(folder):
    """The output follows modules.json, and the prompts are those of the checkpoint."""
    edit_json(folder / "1_Pooling" / "config.json", include_prompt=False)
    checkpoint = assert_embeds_alike(folder, ("reference", "native"))
    assert checkpoint.pipeline == Pipeline(True, {"document": "", "query": "tea: "}, "tea: ", include_prompt=False)
    assert checkpoint.input_limit == 70


@pytest.mark.parametrize(
    "switches",
    [("max_tokens", "cls_token"), ("lasttoken", "weightedmean_tokens"), ("mean_tokens", "mean_sqrt_len_tokens")],
)
def test_the_old_layout(folder, switches):
    pooling = {"word_embedding_dimension": 48} | {f"pooling_mode_{switch}": True for switch in switches}
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(pooling))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 60, "do_lower_case": true}')
    (folder / "0_Transformer").mkdir()
    for path in [
        *folder.glob("tokenizer*"),
        *folder.glob("sentence_*"),
        folder / "config.json",
        folder / "model.safetensors",
    ]:
        path.rename(folder / "0_Transformer" / path.name)
    entries = json.loads((folder / "modules.json").read_text())
    for entry in entries:
        kind = entry["type"].rpartition(".")[2]
        entry |= {"type": f"sentence_transformers.models.{kind}", "path": entry["path"] or "0_Transformer"}
    (folder / "modules.json").write_text(json.dumps(entries))
    checkpoint = assert_embeds_alike(folder)
    assert (checkpoint.input_limit, checkpoint.pipeline.lower_case) == (60, True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"type": "sentence_transformers.models.LSTM"}, "LSTM"),
        ({"type": "my_package.Dense"}, "my_package.Dense"),
        ({"type": "sentence_transformers.models.Normalize"}, "Dense, which is not supported there"),
        ({"path": "../elsewhere"}, "not inside its folder"),
    ],
)
def test_p5_an_unknown_module_is_named(folder, change, message):
    entries = json.loads((folder / "modules.json").read_text())
    entries[2] |= change
    (folder / "modules.json").write_text(json.dumps(entries))
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("file", "setting", "value"),
    [
        ("1_Pooling/config.json", "pooling_mode", "median"),
        ("2_Dense/config.json", "activation_function", "torch.nn.Softplus"),
        ("2_Dense/config.json", "use_residual", True),
        ("sentence_bert_config.json", "max_seq_length", 0),
        ("config_sentence_transformers.json", "default_prompt_name", "absent"),
    ],
)
def test_unsupported_module_settings(folder, file, setting, value):
    edit_json(folder / file, **{setting: value})
    with pytest.raises(CheckpointError, match=setting):
        open_checkpoint(folder)


def test_a_cross_encoders_activation(tiny, tmp_path):
    plain = tiny("bert", "classes", num_labels=1)
    CrossEncoder(str(plain), activation_fn=torch.nn.Identity(), device="cpu").save(
        str(tmp_path), create_model_card=False
    )
    checkpoint = open_checkpoint(tmp_path)
    assert (checkpoint.score_activation, open_checkpoint(plain).score_activation) == ("identity", None)
    assert "classes" in checkpoint.spec.heads
