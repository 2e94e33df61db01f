"""What every page shares, in a real browser."""

import pytest

import fourfold
from fourfold.pages import shell

HOSTILE = "</script><script>alert(1)</script><!-- <script> \"'&amp; \u2028 </title><img src=x onerror=alert(2)>"


def test_text_stays_text_in_a_file_and_in_a_notebook(visit, tmp_path):
    body = shell.table([HOSTILE], [[HOSTILE]]) + "<pre></pre>"
    script = 'document.querySelector("pre").textContent = DATA.text;'
    html = shell.document(HOSTILE, body, script=script, data={"text": HOSTILE})
    (tmp_path / "notebook.html").write_text(f'<meta charset="utf-8">{shell.framed(html, 200)}')
    notebook = visit(tmp_path / "notebook.html").frame_locator("iframe")
    for page in (visit(shell.write(tmp_path / "page.html", html)), notebook):
        assert [page.locator(tag).text_content() for tag in ("title", "th", "td", "pre")] == [HOSTILE] * 4


def test_only_our_own_pages_are_replaced(tmp_path):
    path = tmp_path / "page.html"
    path.write_text("my notes")
    with pytest.raises(fourfold.Error, match="--overwrite"):
        shell.write(path, shell.document("one", ""))
    assert path.read_text() == "my notes"
    shell.write(path, shell.document("one", ""), overwrite=True)
    shell.write(path, shell.document("two", ""))
    assert "<title>two" in path.read_text()
    assert list(tmp_path.iterdir()) == [path]
    with pytest.raises(fourfold.Error, match="is an input"):
        shell.destination(path, overwrite=True, inputs=[None, "absent.csv", str(path)])
    for unusable in (tmp_path, tmp_path / "absent" / "page.html", "", None):
        with pytest.raises(fourfold.Error):
            shell.destination(unusable, overwrite=True)
