"""The built-in page, in Chromium."""

import json
import shlex

import pytest
from loopback import Parrot, Valve, serving, until
from tiny import TEXT

expect = pytest.importorskip("playwright.sync_api").expect

MARKUP = "<img src=x onerror=alert(1)></script>'$(a)🦊"


def choose(page, model, task):
    page.get_by_role("navigation").get_by_text(model, exact=True).click()
    page.get_by_role("group").get_by_role("button", name=task, exact=True).click()


def run(page):
    page.locator("#run").click()
    expect(page.locator("#timing")).to_contain_text("tokens in")


def test_every_task_gives_the_librarys_result(visit, server, models):
    page = visit(server.url)
    result = page.locator("#result")
    choose(page, "t5", "generate")
    page.get_by_label("Prompt").fill(TEXT[0])
    run(page)
    assert result.text_content() == models["t5"].generate(TEXT[0], max_tokens=64, temperature=0).text
    choose(page, "tags", "tag")
    page.get_by_label("Text").fill(text := f"🦊 {TEXT[1]}")
    run(page)
    assert result.locator("mark").all_text_contents() == [span.text for span in models["tags"].tag(text)]
    for model, task, shown in [
        ("classes", "classify", "cinema"),
        ("ranker", "rerank", "Honey"),
        ("spans", "answer", "Maria Santos"),
        ("bert", "fill", models["bert"].fill("The ferry leaves the [MASK] at noon.")[0].label),
        ("bert", "embed", "48 values"),
        ("ced", "score", "Perplexity"),
        ("t5", "summarize", ""),
        ("t5", "translate", ""),
    ]:
        choose(page, model, task)
        run(page)
        expect(result).to_contain_text(shown)
    choose(page, "bert", "fill")
    page.get_by_label("Text").fill("No mask")
    page.locator("#run").click()
    expect(page.get_by_role("alert")).to_contain_text("0 mask tokens")


def test_with_a_key_and_text_that_looks_like_markup(visit, models):
    parrot = Parrot(models["llama"])
    parrot.text = MARKUP
    with serving({MARKUP: parrot}, api_keys=["sesame"]) as client:
        page = visit(client.url)
        for key, shown in (("wrong", "#trouble"), ("sesame", "#bench")):
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            expect(page.locator(shown)).to_be_visible()
        for _ in range(2):
            page.get_by_label("Message").fill(MARKUP)
            run(page)
        assert page.locator(".turn").all_text_contents() == [MARKUP] * 4 and not page.locator("img").count()
        assert parrot.prompt.count(MARKUP) == 3
        command = page.locator("#curl").text_content()
        assert json.loads(shlex.split(command)[-1])["model"] == MARKUP and "sesame" not in command


def test_stop_frees_the_work(visit, server, models):
    page, left = visit(server.url), server.metric("requests_total", status="499")
    with Valve(models["llama"]) as valve:
        page.locator("#run").click()
        valve.reach(1)
        page.get_by_role("button", name="Stop").click()
        expect(page.locator("#timing")).to_have_text("Stopped")
        until(lambda: server.metric("requests_total", status="499") > left)


def test_a_page_of_another_origin_cannot_make_it_work(browser, server, models):
    """The other origin is a second server of this test's."""
    with serving({"bert": models["bert"]}) as other, browser.new_page() as page:
        page.goto(f"{other.url}/health")
        before = server.metric("requests_total", status="403"), server.metric("tokens_total")
        script = """(url) => Promise.allSettled([
            fetch(url, {method: "POST", mode: "no-cors", body: '{"model": "bert", "input": "Tea"}'}),
            fetch(url, {method: "POST", headers: {"Content-Type": "application/json"}, body: "{}"}),
        ])"""
        page.evaluate(script, f"{server.url}/v1/embeddings")
        assert (server.metric("requests_total", status="403") - 2, server.metric("tokens_total")) == before
