"""What every page shares, in a real browser."""

import subprocess
import sys

import pytest

import fourfold
from fourfold import storage
from fourfold.pages import saving, shell, tables

HOSTILE = "</script><script>alert(1)</script><!-- <script> \"'&amp; \u2028 </title><img src=x onerror=alert(2)>"


def test_text_stays_text_in_a_file_and_in_a_notebook(visit, tmp_path):
    body = shell.table([HOSTILE], [[HOSTILE]]) + "<pre></pre>"
    script = 'document.querySelector("pre").textContent = DATA.text;'
    html = shell.document(HOSTILE, body, script=script, data={"text": HOSTILE})
    (tmp_path / "notebook.html").write_text(f'<meta charset="utf-8">{shell.framed(html)}')
    notebook = visit(tmp_path / "notebook.html").frame_locator("iframe")
    for page in (visit(saving.write(tmp_path / "page.html", html)), notebook):
        assert [page.locator(tag).text_content() for tag in ("title", "th", "td", "pre")] == [HOSTILE] * 4


def test_only_our_own_pages_are_replaced(tmp_path):
    path = tmp_path / "page.html"
    path.write_text("my notes")
    with pytest.raises(fourfold.Error, match="--overwrite"):
        saving.write(path, shell.document("one", ""))
    assert path.read_text() == "my notes"
    saving.write(path, shell.document("one", ""), overwrite=True)
    path.chmod(0o600)
    saving.write(path, shell.document("two", ""))
    assert path.stat().st_mode & 0o777 == 0o600
    assert "<title>two" in path.read_text()
    assert list(tmp_path.iterdir()) == [path]
    with pytest.raises(fourfold.Error, match="is an input"):
        saving.destination(path, overwrite=True, inputs=[None, "absent.csv", str(path)])
    for unusable in (tmp_path, tmp_path / "absent" / "page.html", "", None, "a\0.html"):
        with pytest.raises(fourfold.Error):
            saving.destination(unusable, overwrite=True)


def test_wide_characters_keep_their_columns():
    lines = tables.Table("Token", ["share"], [["你好", "1%"], ["abcd", "2%"]]).text().splitlines()
    assert lines[1].replace("你好", "abcd") == lines[2].replace("2", "1")


def test_a_killed_writers_draft_goes_with_the_next_page(tmp_path):
    killed = "import os; from fourfold.pages import saving; os.fsync = lambda _: os.kill(os.getpid(), 9); "
    subprocess.run([sys.executable, "-c", killed + "saving.write('old.html', 'text')"], cwd=tmp_path, check=False)
    (abandoned,) = tmp_path.iterdir()
    with storage.drafting(tmp_path, ".{}.fourfold-draft") as (living, file):
        file.write(b"text")
        file.flush()
        abandoned.write_text("text")
        page = saving.write(tmp_path / "page.html", "text")
        assert set(tmp_path.iterdir()) == {living, page}
