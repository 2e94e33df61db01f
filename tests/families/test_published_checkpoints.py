"""Facts about real checkpoints that engines have got wrong. The figures are transformers' own."""

import numpy as np
import pytest
from beside_transformers import run

from fourfold.families import open_checkpoint


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("FacebookAI/roberta-base", {" port": 0.284, " island": 0.141}),
        ("google-bert/bert-base-uncased", {"island": 0.147, "dock": 0.076}),
    ],
)
def test_p2_p8_masked_tokens(name, expected):
    """RoBERTa's positions start after its padding id. BERT stores gamma and beta, and no output matrix."""
    checkpoint = open_checkpoint(name)
    tokenizer, mask = checkpoint.tokenizer, checkpoint.tokenizer.special_tokens["mask_token"]
    ids = tokenizer.encode(f"The ferry leaves the {mask} at noon.")
    odds = np.exp(run(checkpoint, "reference", "tokens", ids)[ids.index(tokenizer.backend.token_to_id(mask))])
    best = {tokenizer.decode([int(token)]): odds[token] / odds.sum() for token in np.argsort(-odds)[:2]}
    assert best == pytest.approx(expected, abs=1e-3)
    assert checkpoint.spec.context == checkpoint.input_limit == 512


def test_p3_p4_minilm_reads_256_tokens_and_pads_nothing():
    """Its tokenizer.json cuts and pads to 128, and its config says 512."""
    checkpoint = open_checkpoint("sentence-transformers/all-MiniLM-L6-v2")
    assert [len(ids) for ids in checkpoint.tokenizer.encode_batch(["Tea", "tea " * 300])] == [3, 302]
    assert (checkpoint.input_limit, checkpoint.pipeline.normalize) == (256, True)
