import shutil
from dataclasses import replace
from pathlib import Path

from fourfold.analysis.profiling import Profile

MARKUP = "<img src=x onerror=alert(1)>"


def test_the_page_of_inspect(folder, command, visit, tmp_path):
    (odd := tmp_path / MARKUP).mkdir()
    shutil.copy(folder("gpt2") / "config.json", odd)
    assert command("inspect", odd, folder("ced"), "--output", tmp_path / "page.html")[0] == 0
    page = visit(tmp_path / "page.html")
    assert MARKUP in page.locator("th").all_inner_texts()
    assert page.locator("img").count() == 0
    assert page.locator(".strip i").count() == 2 + 4
    assert page.locator("polyline").count() == 2 + 4  # each model's cache, and its two phases
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.locator("body").bounding_box()["width"] == page.locator("html").evaluate("root => root.scrollWidth")


def test_the_page_of_profile(visit, tmp_path):
    report = Profile.load(Path(__file__).with_name("samples") / "profile-1.json")
    replace(report, conditions=replace(report.conditions, model=MARKUP)).save(tmp_path / "page.html")
    page = visit(tmp_path / "page.html", color_scheme="dark")
    assert page.locator("h1").inner_text().startswith(MARKUP)
    assert page.locator("img").count() == 0
    assert page.locator("circle.dot").count() == 2
    widths = [bar.bounding_box()["width"] for bar in page.locator(".bars").first.locator("i").all()]
    assert widths == sorted(widths, reverse=True) and widths[0] > 100
