"""DeepSeek-V4.1's attention weights, beside the token-by-token oracle's, and on the page."""

import math

import numpy as np
import pytest
from token_oracle import Oracle

import fourfold

TOKENS = np.random.default_rng(0).integers(5, 300, 31).tolist()


class Watched(Oracle):
    def __init__(self, folder):
        super().__init__(folder)
        self.seen = {}

    def _read(self, name, x, rows, t, ratio):
        q = (self.w[f"{name}.attn.wq_b"] @ self._latent(name, x)).reshape(-1, self.c.head_dim)
        scores = self._turn(q, t, ratio) @ np.array(rows).T / math.sqrt(self.c.head_dim)
        raised = np.exp(np.column_stack([scores, self.w[f"{name}.attn.attn_sink"]]))
        self.seen[name, t] = raised / raised.sum(1, keepdims=True), self.selected if ratio else []
        return super()._read(name, x, rows, t, ratio)


@pytest.fixture(scope="module")
def model(small):
    return fourfold.load(small, backend="reference", device="cpu", threads=1)


def test_the_window_the_selected_entries_and_the_sink_are_the_oracles(small, model):
    oracle = Watched(small)
    oracle.logits(TOKENS)
    for layer in model.attention(TOKENS).layers:
        parts = layer.parts()
        np.testing.assert_allclose(layer.weights.sum(2) + parts["sink"][..., 0], 1, atol=1e-5)
        for t in range(len(TOKENS)):
            expected, selected = oracle.seen[f"layers.{layer.number}", t]
            entries = [parts["global"][:, t, selected]] if selected else []
            found = np.hstack([parts["window"][:, t, max(0, t - 4) : t + 1], *entries, parts["sink"][:, t]])
            np.testing.assert_allclose(found, expected, atol=1e-4)


def test_one_token_has_no_entries_yet(model):
    found = model.attention(TOKENS[:1])
    assert found.layers[1].parts()["global"].shape == (2, 1, 0)
    assert "<canvas" in found.html()


def test_the_page_masks_what_was_not_selected(model, visit, tmp_path):
    found = model.attention(TOKENS)
    page, layer = visit(found.save(tmp_path / "page.html")), found.layers[2]
    page.wait_for_selector("body[aria-busy=false]")
    page.select_option("#layer", label="encoder 2")
    page.wait_for_selector("body[aria-busy=false]")
    drawn = "(c => [...c.getContext('2d').getImageData(0, 0, c.width, c.height).data])(matrix.drawn.canvas)"
    assert np.array_equal(np.reshape(page.evaluate(drawn), (31, 31, 4))[..., 3] > 0, layer.mask)
    assert 5 < layer.mask[-1].sum() <= 5 + 4 * 2
    shares = [float(text[:-1]) for text in page.locator("#shares output").all_text_contents()]
    assert shares == pytest.approx([100 * part[:, -1].sum(1).mean() for part in layer.parts().values()], abs=0.06)
