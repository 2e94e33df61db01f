"""What cannot be loaded correctly is refused, with its name."""

import json
import os
import string

import pytest
import torch
from beside_transformers import copied, edit_json, without

from fourfold.errors import CheckpointError
from fourfold.families import open_checkpoint
from fourfold.model import Transformer


def assert_refused(source, message):
    with pytest.raises(CheckpointError, match=message):
        Transformer.pretrained(open_checkpoint(source))


@pytest.mark.parametrize(
    ("family", "config", "message"),
    [
        ("bert", {"model_type": "mamba"}, "'mamba'.*not a supported family.*llama"),
        ("bert", {"model_type": ...}, "model_type is None"),
        ("bert", {"is_decoder": True}, "is_decoder"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type.*relative_key"),
        ("bert", {"hidden_act": "mish"}, "hidden_act.*mish"),
        ("bert", {"num_attention_heads": 5}, "48.*5"),
        ("bert", {"num_attention_heads": 0}, "num_attention_heads 0"),
        ("bert", {"num_hidden_layers": 10**9}, "num_hidden_layers 1000000000"),
        ("bert", {"hidden_size": "48"}, "hidden_size '48'"),
        ("bert", {"layer_norm_eps": -1.0}, "eps is -1"),
        ("bert", {"num_hidden_layers": 3}, r"lacks.*bert\.encoder\.layer\.2\."),
        ("bert", {"num_hidden_layers": 1}, r"no place for: bert\.encoder\.layer\.1\."),
        ("bert", {"architectures": ["BertForSequenceClassification"]}, r"lacks.*classifier\.weight"),
        ("roberta", {"max_position_embeddings": 2}, "context is 0"),
        ("deberta-v2", {"conv_kernel_size": 3}, "conv_kernel_size"),
        ("deberta-v2", {"pos_att_type": ["c2p"]}, "pos_att_type"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ("llama", {"num_key_value_heads": 3}, "4 heads, not a multiple of its 3"),
        ("llama", {"num_key_value_heads": 4}, r"k_proj\.weight.*\[24, 48\].*\[48, 48\]"),
        ("llama", {"head_dim": 11}, "rotates 12 channels of heads that have 11|head_dim"),
        ("llama", {"rope_scaling": {"rope_type": "spiral", "factor": 2.0}}, "rope_type.*spiral"),
        ("llama", {"rope_scaling": {"rope_type": "linear"}}, "factor"),
        ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 0.0}}, "frequencies"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("mistral", {"sliding_window": -4}, "behind is -5"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("t5", {"relative_attention_num_buckets": 2}, "2 buckets"),
        ("t5", {"tie_word_embeddings": False}, r"lacks.*lm_head\.weight"),
        ("ced", {"format_version": 2}, "format_version 2"),
        ("ced", {"spec": [1]}, "not a ModelSpec"),
    ],
)
def test_bad_configs(tiny, tmp_path, family, config, message):
    assert_refused(copied(tiny(family), tmp_path, **config), message)


_SOURCE = "decoder.layers.0.attention.sources"


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (f"{_SOURCE}.1.owner", "memories.1", "reads 'memories.1', which nothing before it writes"),
        (f"{_SOURCE}.1.owner", "decoder.layers.1.attention", "which nothing before it writes"),
        (f"{_SOURCE}.1.owner", None, "two sources of its own"),
        (f"{_SOURCE}.1.keys.value_dim", 16, "disagree about the shape"),
        (f"{_SOURCE}.0.visibility.ahead", None, "must not see later tokens"),
        (f"{_SOURCE}.0.visibility.behind", 1.5, "behind is 1.5"),
        (f"{_SOURCE}.0.keys.rotary.frequencies", [1.0] * 7, "rotates 14 channels"),
        (_SOURCE, [], "nothing to attend to"),
        ("encoder.embedding.positions", 100, "100 position rows do not cover a context of 150"),
        ("encoder.embedding", None, "no embedding"),
        ("encoder.layers", [], "no layers"),
        ("encoder.layers.0.feed_forward.activation", "mish", "'mish', not one of"),
        ("encoder.layers.0.feed_forward.experts", 8, "experts"),
        ("encoder.type", "Mixture", "Mixture"),
        ("heads.tokens.layers.0.width", 400, "400 outputs, not 331"),
        ("width", -48, "width is -48"),
    ],
)
def test_bad_specs_of_our_own(tiny, tmp_path, path, value, message):
    spec = part = json.loads((tiny("ced") / "config.json").read_text())["spec"]
    *steps, last = path.split(".")
    for step in steps:
        part = part[int(step) if step.isdigit() else step]
    part[last] = value
    assert_refused(copied(tiny("ced"), tmp_path, spec=spec), message)


def adding(name, tensor):
    return lambda tensors: tensors | {name: tensor}


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        (
            "llama",
            without("model.layers.1.self_attn.k_proj"),
            r"lacks.*: model\.layers\.1\.self_attn\.k_proj\.weight\. ",
        ),
        ("llama", without("lm_head"), r"lacks.*lm_head\.weight"),
        ("llama", without("model.embed_tokens"), r"lacks.*model\.embed_tokens\.weight"),
        ("llama", adding("model.layers.0.self_attn.q_proj.bias", torch.ones(48)), r"no place for.*q_proj\.bias"),
        ("llama", adding("model.norm.weight", torch.ones(48, dtype=torch.int8)), r"model\.norm\.weight.*int8"),
        ("llama", adding("model.norm.weight", torch.arange(-9.0, 39).sqrt()), r"model\.norm\.weight.*NaN"),
        ("llama", adding("model.norm.weight", 1 / torch.arange(48).bfloat16()), r"model\.norm\.weight.*infinity"),
        ("llama", adding("norm.weight", torch.ones(48)), "twice"),
        ("bert", without("cls.predictions.transform.dense.w"), r"lacks.*transform\.dense\.weight"),
        ("gpt2", adding("transformer.h.0.mlp.c_fc.weight", torch.ones(192, 48)), r"c_fc.*\[192, 48\].*\[48, 192\]"),
        ("t5", without("decoder"), r"lacks.*decoder\.block\.0"),
        ("mt5", without("encoder.block.0.layer.1.DenseReluDense.wi_1"), r"lacks.*wi_1\.weight"),
    ],
)
def test_p8_bad_tensors_are_named_as_stored(tiny, tmp_path, family, change, message):
    """A missing weight is never replaced by a random one."""
    assert_refused(copied(tiny(family), tmp_path, change), message)


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("model.safetensors", lambda content: content[:-100], "model.safetensors is truncated"),
        ("model.safetensors", lambda content: b"", "model.safetensors is truncated"),
        ("model.safetensors", lambda content: POINTER, "Git LFS pointer"),
        ("model.safetensors", None, "has no weights"),
        ("config.json", lambda content: content[:50], "config.json is not valid JSON"),
        ("config.json", lambda content: b"[]", "must hold a JSON object"),
        ("config.json", None, "has no config.json"),
        ("generation_config.json", lambda content: b"\xff{", "generation_config.json is not valid JSON"),
        ("tokenizer.json", lambda content: POINTER, "tokenizer.json is a Git LFS pointer"),
        ("tokenizer.json", lambda content: b"{}", "The tokenizer in .* cannot be read"),
    ],
)
def test_damaged_files(tiny, tmp_path, name, change, message):
    path = copied(tiny("llama"), tmp_path) / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    assert_refused(path.parent, message)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "modules.json", "chat_template.jinja"])
def test_a_broken_link_is_not_taken_for_no_file(tiny, tmp_path, name):
    (path := copied(tiny("llama"), tmp_path) / name).unlink(missing_ok=True)
    path.symlink_to("../../blobs/gone")
    assert_refused(path.parent, f"{name} is not a file, or links to one that is gone")


def test_a_vocabulary_that_is_cut_short(tiny, tmp_path, caplog):
    folder = copied(tiny("bert"), tmp_path)
    tokens = list(json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"])
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.txt").write_text("\n".join(tokens[:200]))
    open_checkpoint(folder)
    assert "vocab.txt has 200 lines, where the model calls for 331" in caplog.text
    (folder / "vocab.txt").write_text("\n".join(tokens[2:]))
    assert_refused(folder, r"lacks \[UNK\]")


def test_a_cut_vocabulary_is_told_from_a_padded_table(tiny, tmp_path):
    folder = copied(tiny("bert", vocab_size=5000), tmp_path)
    (folder / "tokenizer.json").unlink()
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"word{index}" for index in range(4995))]
    for count, ending in ((4990, ""), (3100, "\n")):
        (folder / "vocab.txt").write_text("\n".join(tokens[:count]) + ending)
        assert open_checkpoint(folder).tokenizer.encode("word7", False) == [12]
    for count, ending in ((3900, ""), (2500, "\n")):
        (folder / "vocab.txt").write_text("\n".join(tokens[:count]) + ending)
        assert_refused(folder, f"vocab.txt has {count:,} lines.*cut short")


def test_merges_that_are_cut_short(tiny, tmp_path):
    folder = copied(tiny("roberta", vocab_size=3000), tmp_path)
    (folder / "tokenizer.json").unlink()
    merges = [(first, second) for first in string.ascii_letters for second in string.ascii_letters]
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *string.ascii_letters, *map("".join, merges)]
    (folder / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    (folder / "merges.txt").write_text("\n".join(map(" ".join, merges)))
    assert open_checkpoint(folder).tokenizer.encode("ZZ", False) == [len(tokens) - 1]
    (folder / "merges.txt").write_text("\n".join(map(" ".join, merges[:1200])))
    assert_refused(folder, "merges.txt has 1,200 lines.*cut short")


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("../outside.safetensors", "not inside"),
        ("{parent}/outside.safetensors", "not inside"),
        ("gone.safetensors", "gone"),
    ],
)
def test_a_shard_must_be_in_the_folder(tiny, tmp_path, shard, message):
    folder = copied(tiny("llama"), tmp_path)
    (folder / "model.safetensors").rename(tmp_path / "outside.safetensors")
    edit_json(folder / "model.safetensors.index.json", weight_map={"lm_head.weight": shard.format(parent=tmp_path)})
    assert_refused(folder, message)


def test_a_pickle_cannot_run_code(tiny, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = copied(tiny("llama"), tmp_path)
    (folder / "model.safetensors").unlink()
    torch.save({"lm_head.weight": MakesFolder()}, folder / "pytorch_model.bin")
    assert_refused(folder, "not a plain file of tensors")
    assert not (tmp_path / "ran").exists()


def test_a_huge_config_is_not_read_whole(tmp_path):
    with (tmp_path / "config.json").open("wb") as file:
        file.truncate(2**30)  # sparse, so it takes no room
    assert_refused(tmp_path, "far too large")


def test_what_is_not_a_models_folder(tiny, tmp_path):
    assert_refused(tmp_path / "absent", "There is no folder")
    assert_refused("./absent", "There is no folder")
    assert_refused(tiny("llama") / "config.json", "is a file")
    assert_refused(None, "hub name or a folder")
    edit_json(tmp_path / "adapter_config.json")
    assert_refused(tmp_path, "It is an adapter")
    edit_json(copied(tiny("llama"), tmp_path) / "adapter_config.json")
    assert_refused(tmp_path / "copy", "both a model and an adapter")
