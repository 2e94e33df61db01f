import json

import numpy as np
import peft
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from tiny import TEXT

import fourfold
from fourfold.analysis.check import check


@pytest.fixture
def train(oracle):
    """Saves a random adapter, and gives PEFT's model with it."""

    def save(folder, seed, family, head, targets, rank=4, **config):
        torch.manual_seed(seed)
        settings = peft.LoraConfig(r=rank, lora_alpha=6, target_modules=targets, init_lora_weights=False)
        model = peft.get_peft_model(oracle(family, head, **config)[1], settings).requires_grad_(False).eval()
        model.save_pretrained(folder)
        return model

    return save


def test_p19_each_request_has_its_own_adapter(tiny, oracle, train, tmp_path):
    """One 200-token prompt with adapter A, then B, then none: each matches its own cold run, and PEFT."""
    config, ids = {"max_position_embeddings": 256}, np.random.default_rng(0).integers(5, 331, 200).tolist()
    folder = tiny("llama", "tokens", **config)
    cases = [
        (tmp_path / "a", train(tmp_path / "a", 1, "llama", "tokens", ["q_proj", "v_proj"], **config)),
        (tmp_path / "b", train(tmp_path / "b", 2, "llama", "tokens", "all-linear", rank=3, **config)),
        (None, oracle("llama", "tokens", **config)[1]),
    ]
    model, outputs = fourfold.load(folder, device="cpu"), []
    for adapter, theirs in cases * 2:
        assert_allclose(model.logits(ids, adapter=adapter), theirs(torch.tensor([ids])).logits[0], atol=2e-4)
        outputs.append(model.generate(ids, max_tokens=8, temperature=0, adapter=adapter).token_ids)
    cold = [fourfold.load(folder, device="cpu", adapter=adapter) for adapter, _ in cases]
    assert outputs == [each.generate(ids, max_tokens=8, temperature=0).token_ids for each in cold] * 2
    assert len(set(map(tuple, outputs))) == 3


def test_the_default_adapter_none_and_a_retrained_folder(tiny, load, oracle, train, tmp_path):
    folder, ids = tiny("bert", None), torch.tensor([oracle("bert", None)[0].encode(TEXT[0])])
    default = train(tmp_path / "default", 1, "bert", None, ["query", "value"])
    model = fourfold.load(folder, device="cpu", adapter=tmp_path / "default")
    assert_allclose(model.embed(TEXT[0]), default(ids).last_hidden_state[0].mean(0), atol=1e-4)
    assert_array_equal(model.embed(TEXT[0], adapter=False), load(folder).embed(TEXT[0]))
    for seed in (2, 3):
        theirs = train(tmp_path / "other", seed, "bert", None, ["key", "value"])
        vector = model.embed(TEXT[0], adapter=str(tmp_path / "other"))
        assert_allclose(vector, theirs(ids).last_hidden_state[0].mean(0), atol=1e-4)
    with pytest.raises(fourfold.CheckpointError, match="missing"):
        model.embed(TEXT[0], adapter=tmp_path / "missing")


def test_an_adapter_given_as_the_model_runs_on_the_base_that_it_names(tiny, train, tmp_path):
    theirs, ids = train(tmp_path, 1, "llama", "tokens", ["q_proj", "v_proj"]), [5, 6, 7, 8]
    model = fourfold.load(tmp_path, device="cpu", backend="reference")
    assert_allclose(model.logits(ids), theirs(torch.tensor([ids])).logits[0], atol=2e-4)
    with theirs.disable_adapter():
        assert_allclose(model.logits(ids, adapter=False), theirs(torch.tensor([ids])).logits[0], atol=2e-4)
    with pytest.raises(fourfold.InputError, match="an adapter already"):
        fourfold.load(tmp_path, adapter=tmp_path)
    with pytest.raises(fourfold.CheckpointError, match="It is an adapter"):
        check(tmp_path)

    path = tmp_path / "adapter_config.json"
    config = json.loads(path.read_text())
    for change, message in [
        ({"base_model_name_or_path": None}, "no base_model_name_or_path"),
        ({"base_model_name_or_path": str(tmp_path / "moved")}, "There is no folder.*load the base model yourself"),
        ({"base_model_name_or_path": str(tmp_path)}, "It is an adapter"),
        ({"revision": "v2"}, "revision 'v2'"),
    ]:
        path.write_text(json.dumps(config | change))
        with pytest.raises(fourfold.CheckpointError, match=message):
            fourfold.load(tmp_path)
