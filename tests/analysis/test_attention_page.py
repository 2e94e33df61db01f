"""The attention page, driven in Chromium. What it shows is read off the screen and compared with the weights."""

import re

import numpy as np
import pytest
from tiny import TEXT, WINDOW

import fourfold

expect = pytest.importorskip("playwright.sync_api").expect


@pytest.fixture
def show(tiny, tmp_path, visit):
    def shown(family, *arguments, config=None, **options):
        model = fourfold.load(tiny(family, **config or {}), backend="reference", device="cpu", threads=1)
        found = model.attention(*arguments, **options)
        page = visit(found.save(tmp_path / "page.html"))
        page.wait_for_selector("body[aria-busy=false]")
        return found, page

    return shown


def choose(page, layer, head):
    page.select_option("#layer", label=layer)
    page.wait_for_selector("body[aria-busy=false]")
    page.select_option("#head", label=head)


def percentages(page, name):
    return np.array([float(text[:-1]) / 100 for text in page.locator(f"#{name} output").all_text_contents()])


def assert_lists(page, row, tolerance=6e-4):
    positions = [int(text) for text in page.locator("#strongest small").all_text_contents()]
    np.testing.assert_allclose(percentages(page, "strongest"), row[positions], atol=tolerance)
    np.testing.assert_allclose(row[positions], np.sort(row)[::-1][: len(positions)], atol=tolerance)
    assert len(positions) == min(8, np.count_nonzero(row > 5e-4))


def point_at(page, query, token):
    x, y = page.evaluate(
        f"[matrix.x + ({token} - matrix.left + 0.5) * matrix.cell, "
        f"matrix.y + ({query} - matrix.top + 0.5) * matrix.cellHeight]"
    )
    page.hover("#matrix", position={"x": x, "y": y})
    return page.locator("#cell b").last.text_content()


def test_a_causal_encoder_decoder_shows_its_sources_mask_and_replay(show):
    found, page = show("ced", TEXT[0], " Tea is ready!")
    layer, query = found.layers[2], found.prompt_tokens - 1
    page.get_by_title("decoder 2, head 1").click()
    expect(page.locator("#head")).to_have_value("1")
    assert_lists(page, layer.weights[1, query])
    parts = {name: part[1] for name, part in layer.parts().items()}
    np.testing.assert_allclose(percentages(page, "shares"), [part[query].sum() for part in parts.values()], atol=6e-4)
    assert page.locator("#sequence .replayed").count() == len(layer.replayed) == WINDOW
    assert page.locator("#pyramid > span").all_text_contents() == ["decoder 3", "1 token", "decoder 2", "8 tokens"]
    assert point_at(page, 20, 21) == "masked"
    assert point_at(page, 20, 20 - WINDOW) == f"{parts['global'][20, 20 - WINDOW]:.1%} (global)"
    assert re.fullmatch(r"\S+ \(window\) \+ \S+ \(global\)", point_at(page, 20, 21 - WINDOW))

    page.click("#show-mask")
    drawn = "(c => [...c.getContext('2d').getImageData(0, 0, c.width, c.height).data])(matrix.drawn.canvas)"
    pixels = np.reshape(page.evaluate(drawn), (layer.queries, layer.keys, 4))
    assert np.array_equal(pixels[..., 3] > 0, layer.mask)
    assert np.array_equal(pixels[..., 2] > pixels[..., 0], layer.sources[0].mask(layer.queries))  # blue, not orange


def test_it_steps_through_a_translation(show):
    found, page = show("t5", "The cat sleeps", "Le chat dort")
    choose(page, "cross 0", "mean")
    page.locator("#head").blur()
    for step, text in enumerate(found.written.texts[:3]):
        expect(page.locator("#step")).to_contain_text(f"Step {step + 1} of {len(found.written.ids)}")
        assert page.locator("#step b").last.text_content() == (text.strip() or "␣")
        assert_lists(page, found.cross[0].mean(0)[step])
        page.keyboard.press("ArrowRight")
    page.fill("#position", str(len(found.written.ids) - 2))
    page.click("#play")
    expect(page.locator("#position")).to_have_value(str(len(found.written.ids) - 1))
    expect(page.locator("#play")).to_have_text("Play")
    page.locator("#sequence span").nth(1).click()  # a token of the source leads to the encoder
    expect(page.locator("#layer option:checked")).to_have_text("encoder 0")
    expect(page.locator("#position")).to_have_value("1")
    assert_lists(page, found.encoder[0].mean(0)[1])


def test_tokens_stay_text_in_a_notebook(tiny, tmp_path, visit):
    from transformers import AutoTokenizer

    hostile = ["</script>", "<img src=x onerror=alert(1)>", "<!--", "&amp;", '"']
    folder = tmp_path / "<script>alert(2)"
    folder.mkdir()
    for name in ("config.json", "model.safetensors"):
        (folder / name).write_bytes((tiny("gpt2", vocab_size=340) / name).read_bytes())
    tokenizer = AutoTokenizer.from_pretrained(tiny("gpt2", vocab_size=340))
    tokenizer.add_tokens(hostile)
    tokenizer.save_pretrained(folder)
    found = fourfold.load(folder, backend="reference", device="cpu", threads=1).attention("".join(hostile))
    (tmp_path / "notebook.html").write_text(f'<meta charset="utf-8">{found._repr_html_() * 2}')
    frame = visit(tmp_path / "notebook.html").frame_locator("iframe").last
    expect(frame.locator("#sequence span")).to_have_text(hostile)
    expect(frame.locator("#strongest bdi")).to_have_count(len(hostile))
    assert frame.locator("h1").text_content() == str(folder)
    assert frame.locator("img").count() == 0


def test_a_long_text_keeps_its_strongest_weights_and_says_what_it_dropped(show, tmp_path):
    ids = np.random.default_rng(0).integers(5, 331, 2000).tolist()
    found, page = show("ced", ids, config={"context": 2048}, layers=[1, 2, 3])
    assert (tmp_path / "page.html").stat().st_size < 5e6  # of 48 million weights
    choose(page, "encoder 1", "3")
    page.fill("#position", "1500")
    row = found.layers[0].parts(range(1500, 1501))["causal"][3, 0]
    assert_lists(page, row, tolerance=7e-3)
    kept, dropped = map(float, re.findall(r"[\d.]+\d", page.locator("#kept").text_content()))
    assert dropped / 100 == pytest.approx(np.sort(row)[: -int(kept)].sum(), abs=0.015)
    for _ in range(7):
        page.click("#zoom-in")
    assert point_at(page, 1500, 1501) == "masked"
    assert point_at(page, 1500, 1500) != "masked"
