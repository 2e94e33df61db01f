"""The attention weights of Gemma 3n and Gemma 4, whose upper layers read the keys of lower ones."""

import numpy as np
import pytest
import torch
import transformers
from tiny import TEXT
from tiny_gemma import save

import fourfold


@pytest.mark.parametrize("family", ["gemma3n_text", "gemma4_text"])
def test_the_weights_are_transformers(family, tmp_path):
    found = fourfold.load(save(tmp_path, family), backend="reference", device="cpu", threads=1).attention(TEXT[0])
    oracle = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    with torch.no_grad():
        expected = oracle(torch.tensor([found.token_ids]), output_attentions=True).attentions
    np.testing.assert_allclose(found.weights, torch.cat(expected), atol=5e-5)
    for layer in found.layers[len(found.encoder) :]:
        assert layer.sources[0].origin.startswith("layer ")
        assert len(layer.replayed) == 1
