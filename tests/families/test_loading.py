"""The many ways that one model can be stored all load as that model."""

import codecs
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from beside_transformers import assert_close, compare, copied, edit_json, edit_tensors, output, without
from safetensors.torch import load_file
from tiny import CONTEXT, auto_class, ced_spec

from fourfold.errors import CheckpointError
from fourfold.families import open_checkpoint
from fourfold.model import Transformer


def test_sharded_safetensors(tiny, tmp_path):
    auto_class("llama").from_pretrained(tiny("llama")).save_pretrained(tmp_path, max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert np.array_equal(output(tmp_path), output(tiny("llama")))
    assert open_checkpoint(tmp_path).tokenizer is None


@pytest.mark.parametrize("layout", ["zip", "legacy", "sharded"])
def test_pytorch_files_with_every_tied_copy(tiny, tmp_path, layout):
    folder = copied(tiny("bart"), tmp_path)
    (folder / "model.safetensors").unlink()
    state = auto_class("bart").from_pretrained(tiny("bart")).state_dict()
    shards = {
        name: f"part{index % 2}.bin" if layout == "sharded" else "pytorch_model.bin" for index, name in enumerate(state)
    }
    for shard in set(shards.values()):
        part = {name: tensor for name, tensor in state.items() if shards[name] == shard}
        torch.save(part, folder / shard, _use_new_zipfile_serialization=layout != "legacy")
    if layout == "sharded":
        edit_json(folder / "pytorch_model.bin.index.json", weight_map=shards)
    assert open_checkpoint(folder).spec == open_checkpoint(tiny("bart")).spec
    assert np.array_equal(output(folder), output(tiny("bart")))


def test_p8_old_names_and_known_leftovers(tiny, tmp_path):
    """Old BERTs say gamma and beta, and store buffers and a next-sentence head that no output needs."""

    def aged(tensors):
        old = {n.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): t for n, t in tensors.items()}
        return old | {"bert.embeddings.position_ids": torch.arange(9), "cls.seq_relationship.bias": torch.ones(2)}

    assert np.array_equal(output(copied(tiny("bert"), tmp_path, aged)), output(tiny("bert")))


def test_gpt2_without_its_prefix_and_with_its_mask(tiny, tmp_path):
    def aged(tensors):
        return {n.removeprefix("transformer."): t for n, t in tensors.items()} | {
            "h.0.attn.bias": torch.ones(1, 1, 4, 4)
        }

    assert np.array_equal(output(copied(tiny("gpt2"), tmp_path, aged)), output(tiny("gpt2")))


def test_a_tied_table_may_be_stored_under_the_heads_name(tiny, tmp_path):
    def renamed(tensors):
        return {name.replace("transformer.wte", "lm_head"): tensor for name, tensor in tensors.items()}

    assert np.array_equal(output(copied(tiny("gpt2"), tmp_path, renamed)), output(tiny("gpt2")))


@pytest.mark.parametrize(
    "config",
    [
        {"tie_word_embeddings": False, "scale_decoder_outputs": ...},
        {"tie_word_embeddings": True, "scale_decoder_outputs": False},
    ],
)
def test_p9_flan_keeps_its_own_unscaled_head_in_either_spelling(tiny, tmp_path, config):
    """Saved again, Flan-T5 says that it is tied, yet holds an output matrix of its own."""
    head = {"lm_head.weight": torch.randn(331, 48, generator=torch.Generator().manual_seed(1))}
    checkpoint = compare(copied(tiny("t5"), tmp_path, lambda tensors: tensors | head, **config), "t5", "tokens")
    (dense,) = checkpoint.spec.heads["tokens"].layers
    assert (dense.tied, dense.scale) == (False, 1)


def test_p10_both_spellings_of_the_config_and_the_template(tiny, tmp_path):
    """`rope_theta` was once at the top of the config, and the chat template in the tokenizer's."""
    new = tiny("llama", rope_parameters={"rope_type": "linear", "rope_theta": 300.0, "factor": 2.0})
    old = copied(new, tmp_path, rope_parameters=..., rope_theta=300, rope_scaling={"type": "linear", "factor": 2.0})
    template = (old / "chat_template.jinja").read_text()
    (old / "chat_template.jinja").unlink()
    edit_json(old / "tokenizer_config.json", chat_template=[{"name": "default", "template": template}])
    assert np.array_equal(output(old), output(new))
    assert not np.allclose(output(old), output(tiny("llama")), atol=1e-2)
    assert open_checkpoint(old).tokenizer.chat_template == open_checkpoint(new).tokenizer.chat_template == template


@pytest.mark.parametrize("backend", ["reference", "native"])
def test_p11_float16_weights_compute_in_float32(tiny, tmp_path, backend):
    """T5's residual stream passes float16's largest number, 65,504."""

    def halved(tensors):
        tensors["encoder.block.0.layer.1.DenseReluDense.wi.weight"] *= 1000
        tensors["encoder.block.0.layer.1.DenseReluDense.wo.weight"] *= 1000
        return {name: tensor.half() for name, tensor in tensors.items()}

    assert (
        compare(copied(tiny("t5"), tmp_path, halved, dtype="float16"), "t5", "tokens", [backend]).precision == "float32"
    )


@pytest.mark.parametrize("config", [{"dtype": "bfloat16"}, {"dtype": ..., "torch_dtype": "bfloat16"}, {"dtype": ...}])
def test_bfloat16_is_the_precision_of_a_checkpoint_stored_in_it(tiny, tmp_path, config):
    folder = copied(tiny("llama"), tmp_path, lambda tensors: {n: t.bfloat16() for n, t in tensors.items()}, **config)
    assert open_checkpoint(folder).precision == "bfloat16"


def test_bart_needs_no_stored_logit_bias(tiny, tmp_path):
    compare(copied(tiny("bart"), tmp_path, without("final_logits_bias")), "bart", "tokens", ["reference"])


def test_a_dropped_masked_token_head_leaves_an_embedding_model(tiny, tmp_path):
    folder = copied(tiny("mpnet"), tmp_path, without("lm_head"))
    assert list(open_checkpoint(folder).spec.heads) == ["embedding"]
    assert_close(output(folder, "embedding"), output(tiny("mpnet"), "embedding"))


def test_heads_are_found_from_tensors_when_no_architecture_is_named(tiny, tmp_path):
    checkpoint = open_checkpoint(copied(tiny("roberta", "classes"), tmp_path, architectures=...))
    assert set(checkpoint.spec.heads) == {"classes", "embedding"}
    assert checkpoint.labels == ("negative", "neutral", "positive")


def test_labels_are_in_the_order_of_their_ids(tiny):
    labels = tuple(f"tag {index}" for index in range(12))  # "10" sorts before "2"
    assert open_checkpoint(tiny("bert", "tags", id2label=dict(enumerate(labels)))).labels == labels


def test_our_own_format_keeps_the_spec_and_the_weights(tiny):
    checkpoint = open_checkpoint(tiny("ced"))
    assert checkpoint.spec.architecture == "causal-encoder-decoder"
    assert (checkpoint.spec.decoder, checkpoint.spec.heads["embedding"].stack) == (ced_spec().decoder, "decoder")
    loaded, stored = Transformer.pretrained(checkpoint).state_dict(), load_file(tiny("ced") / "model.safetensors")
    assert loaded.keys() == stored.keys()
    assert all(torch.equal(loaded[name], stored[name]) for name in stored)


def test_generation_settings_come_from_the_config_only_when_they_have_no_file(tiny, tmp_path):
    folder = copied(tiny("bart"), tmp_path, num_beams=4, forced_bos_token_id=0, task_specific_params={"x": {"y": 1}})
    assert "num_beams" not in open_checkpoint(folder).generation
    (folder / "generation_config.json").unlink()
    checkpoint = open_checkpoint(folder)
    wanted = {"num_beams": 4, "forced_bos_token_id": 0, "decoder_start_token_id": 2, "eos_token_id": 2}
    assert wanted.items() <= checkpoint.generation.items()
    assert checkpoint.task_settings == {"x": {"y": 1}}


def test_byte_order_marks_are_accepted(tiny, tmp_path):
    folder = copied(tiny("bert"), tmp_path)
    for path in folder.glob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    checkpoint, original = open_checkpoint(folder), open_checkpoint(tiny("bert"))
    assert checkpoint.spec == original.spec
    assert checkpoint.tokenizer.encode("The ferry") == original.tokenizer.encode("The ferry")


def test_code_that_a_checkpoint_ships_is_not_run(tiny, tmp_path):
    folder = copied(tiny("bert"), tmp_path, auto_map={"AutoConfig": "custom.Config", "AutoModel": "custom.Model"})
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.Tokenizer", None]})
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert open_checkpoint(folder).tokenizer.encode("cat") == open_checkpoint(tiny("bert")).tokenizer.encode("cat")
    assert not (tmp_path / "ran").exists()


def test_the_fingerprint_follows_content_and_not_names(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "moved")
    opened = open_checkpoint(folder)
    assert opened.fingerprint == open_checkpoint(tiny("llama")).fingerprint
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors | {"model.norm.weight": torch.ones(48)})
    retrained = open_checkpoint(folder).fingerprint
    edit_json(folder / "config.json", rms_norm_eps=0.1)
    assert len({opened.fingerprint, retrained, open_checkpoint(folder).fingerprint}) == 3
    with pytest.raises(CheckpointError, match="has changed since it was opened"):
        Transformer.pretrained(opened)


def test_a_warm_opening_imports_nothing_heavy(tiny):
    sources = [str(tiny("marian")), str(tiny("llama")), "sentence-transformers/all-MiniLM-L6-v2"]
    expected = [open_checkpoint(source).tokenizer.encode("Tea is ready.") for source in sources]
    script = (
        "import json, sys; from fourfold.families import open_checkpoint;"
        "ids = [open_checkpoint(source).tokenizer.encode('Tea is ready.') for source in sys.argv[1:]];"
        "print(json.dumps([ids, list({'torch', 'transformers', 'huggingface_hub'} & set(sys.modules))]))"
    )
    assert json.loads(subprocess.check_output([sys.executable, "-c", script, *sources])) == [expected, []]


@pytest.mark.parametrize("family", ["roberta", "t5", "bart"])
def test_the_input_limit_is_the_usable_positions_or_the_tokenizers_length(tiny, family):
    assert open_checkpoint(tiny(family)).input_limit == CONTEXT
