"""Headless Chromium, for the tests of pages."""

import shutil

import pytest

_FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
_FLAGS += ["--disable-component-update", "--disable-sync"]


def launch(playwright):
    found = (shutil.which(name) for name in ("chromium", "chromium-browser", "google-chrome"))
    path = next(filter(None, found), None) or pytest.skip("there is no chromium on PATH")
    return playwright.chromium.launch(executable_path=path, args=_FLAGS)


# Not for the whole session: while Playwright is open its event loop is this thread's, and `asyncio.run` fails.
@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    api.expect.set_options(timeout=60_000)  # a busy machine can miss the default of 5 s
    with api.sync_playwright() as playwright:
        chromium = launch(playwright)
        yield chromium
        chromium.close()


@pytest.fixture
def visit(browser):
    """`visit(path or address, **context)` is an open page.

    The test fails if a page raises an error, breaks its policy or opens a dialog, or if a file asks for anything.
    """
    pages, faults = [], []

    def open_page(where, **context):
        page = browser.new_page(**{"viewport": {"width": 1280, "height": 900}} | context)
        pages.append(page)
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("dialog", lambda dialog: (faults.append(f"a dialog: {dialog.message}"), dialog.dismiss()))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        address = where if isinstance(where, str) else where.as_uri()
        if not isinstance(where, str):
            page.on("request", lambda asked: asked.url == address or faults.append(f"a request for {asked.url}"))
        page.goto(address)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not faults
