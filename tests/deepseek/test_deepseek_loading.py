"""The checkpoint's format, what is refused, and the model under the engine."""

import json
import shutil

import numpy as np
import pytest
import random_checkpoint
import torch
from safetensors.torch import load_file, save_file
from stepping import assert_close, load
from token_oracle import Oracle

import fourfold
from fourfold import storage
from fourfold.errors import CheckpointError
from fourfold.families import open_checkpoint, read_spec
from fourfold.families.own import config_for
from fourfold.model import Transformer

IDS = np.random.default_rng(1).integers(5, 300, 37).tolist()
FIRST_SHARD = "model-00001-of-00003.safetensors"


@pytest.fixture
def copy(small, tmp_path):
    return shutil.copytree(small, tmp_path / "copy")


def configure(folder, **settings):
    config = json.loads((folder / "config.json").read_text())
    for name, value in settings.items():
        part = next((each for each in (config, config["quantization_config"]) if name in each), config["text_config"])
        part[name] = value
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def greedy(oracle, logits, count):
    tokens = [int(logits.argmax())]
    while len(tokens) < count:
        tokens.append(int(oracle.feed(tokens[-1]).argmax()))
    return tokens


def test_generation_equals_the_oracle_however_it_is_sped_up(small):
    oracle = Oracle(small)
    wanted = greedy(oracle, oracle.logits(IDS)[-1], 6)
    for options in ({}, {"replay": "full", "prefix_cache": False}, {"speculate": "self"}):
        model = load(small, **options)
        results = [model.generate(IDS, max_tokens=6) for _ in range(2)]
        assert [list(each.token_ids) for each in results] == [wanted] * 2
        assert (results[1].cached_tokens > 0) == options.get("prefix_cache", True)


def test_generation_after_one_window_of_replay_equals_the_oracle(small):
    oracle = Oracle(small)
    wanted = greedy(oracle, oracle.prefill_by_one_window(IDS), 6)
    assert list(load(small, replay="window").generate(IDS, max_tokens=6).token_ids) == wanted


def test_each_setting_rounds_what_it_says(small):
    def logits(**settings):
        return fourfold.load(small, backend="reference", device="cpu", threads=1, **settings).logits(IDS[:6])

    plain, full = logits(precision="float32", kv="float32"), logits()
    assert_close(plain, Oracle(small).logits(IDS[:6]))
    found = [plain, full, logits(precision="float32"), logits(kv="float32")]
    assert len({each.tobytes() for each in found}) == 4
    assert np.array_equal(logits(precision="bfloat16", kv="bfloat16"), full)
    with pytest.raises(fourfold.Error, match="runs as it is stored"):
        fourfold.load(small, precision="int8", device="cpu")


def test_a_checkpoint_far_larger_than_memory_is_never_read_whole(tmp_path, monkeypatch):
    folder = random_checkpoint.write(tmp_path, hollow=True, shards=48, n_routed_experts=384, engram_vocab_size=2**29)
    assert sum(path.stat().st_size for path in folder.glob("*.safetensors")) > 2**36
    read = storage._read_digest
    monkeypatch.setattr(
        storage, "_read_digest", lambda path: pytest.fail() if path.suffix == ".safetensors" else read(path)
    )
    model = load(folder, "full")
    assert model.generate(IDS[:3], max_tokens=2).token_ids == [0, 0]
    assert len(model.engine.backend.model.shapes()) < 250  # however many experts there are
    shutil.rmtree(folder)  # it is all holes, but a backup might not know that


def test_an_image_is_refused(small):
    model = load(small)
    for call in (lambda: model.generate("Look: <image>"), lambda: model.logits([7, 4]), lambda: model.embed("<image>")):
        with pytest.raises(fourfold.Error, match="image"):
            call()


def test_chat_is_refused_with_no_template_and_so_is_an_image_in_one(copy):
    with pytest.raises(fourfold.Error, match="no chat template"):
        load(copy).chat([{"role": "user", "content": "Hello"}])
    (copy / "chat_template.jinja").write_text("{% for each in messages %}{{ each.content }}{% endfor %}")
    model = load(copy)
    assert model.chat([{"role": "user", "content": "Hello"}], max_tokens=1).prompt_tokens == 5
    with pytest.raises(fourfold.Error, match="image_url"):
        model.chat([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"text_config": None}, "no text_config"),
        ({"hidden_size": 48}, "hidden_size is 48, not a multiple of 32"),
        ({"sliding_window": "8"}, "sliding_window is '8'"),
        ({"compress_ratios": [0, 2]}, "2 entries for 6 layers"),
        ({"compress_ratios": [2, 2, 2, 1, 1, 1]}, "layer 0 has"),
        ({"compress_ratios": [0, 2, 4, 1, 1, 1]}, "layer 2 has"),
        ({"compress_ratios": [0, 2, 2, 1, 1, 1, 1, 0]}, "draft layers"),
        ({"kv_source_layer_ids": [1, 2, 3]}, "must be in index_source_layer_ids"),
        ({"index_source_layer_ids": [1, 3, 6]}, "below 6"),
        ({"candidate_source_layer_id": 1}, "differ in compress_ratios"),
        ({"candidate_topk_blocks": 1}, "fewer than an index_topk"),
        ({"num_experts_per_tok": 7}, "num_experts_per_tok is 7"),
        ({"n_shared_experts": 2}, "n_shared_experts"),
        ({"scoring_func": "relu"}, "scoring_func"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2}}, "rope_type"),
        ({"o_groups": 3}, "o_groups"),
        ({"engram_num_embeddings": [5]}, "engram_num_embeddings"),
        ({"dspark_noise_token_id": 320}, "dspark_noise_token_id"),
        ({"weight_block_size": [128, 128]}, "weight_block_size"),
    ],
)
def test_a_config_that_cannot_be_right_is_refused(copy, settings, message):
    with pytest.raises(CheckpointError, match=message):
        read_spec(configure(copy, **settings))


def edited(change):
    def damage(folder):
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / FIRST_SHARD).items()}
        change(tensors)
        save_file(tensors, folder / FIRST_SHARD)

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edited(lambda t: t.pop("layers.0.ffn.experts.4.w2.weight")), r"lacks .*experts\.4\.w2\.weight"),
        (edited(lambda t: t.pop("layers.0.attn.wkv.scale")), r"lacks .*wkv\.scale"),
        (edited(lambda t: t.update({"layers.0.attn.wkv.scale": torch.ones(1, 2)})), "is F32 .* calls for F8_E8M0"),
        (edited(lambda t: t.update({"layers.0.attn.bias": torch.ones(2)})), r"no place for: layers\.0\.attn\.bias"),
        (edited(lambda t: t.update({"norm.weight": torch.ones(64)})), "twice"),
        (lambda folder: configure(folder, q_lora_rank=64), r"wq_a.*calls for F8_E4M3 \[64, 64\]"),
        (lambda folder: configure(folder, engram_compressed_vocab_size=200), "classes of token"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "no tokenizer.json"),
        (lambda folder: (folder / FIRST_SHARD).write_bytes((folder / FIRST_SHARD).read_bytes()[:-9]), "truncated"),
        (lambda folder: (folder / FIRST_SHARD).write_bytes(b""), "truncated"),
    ],
)
def test_weights_that_do_not_fit_are_refused(copy, damage, message):
    damage(copy)
    with pytest.raises(CheckpointError, match=message):
        Transformer.pretrained(open_checkpoint(copy))


def test_a_drafter_can_be_switched_off_in_the_config(copy):
    model = Transformer.pretrained(open_checkpoint(configure(copy, num_nextn_predict_layers=0)))
    assert model.drafter is None and not any(layer.spec.tapped for layer in model.decoder.layers)


def test_our_own_format_cannot_smuggle_in_these_parts_unchecked(small, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config_for(read_spec(small))))
    with pytest.raises(CheckpointError, match="deepseek_v41"):
        read_spec(tmp_path)
