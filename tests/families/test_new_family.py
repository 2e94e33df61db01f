"""The example in docs/adding-a-family.md is a whole family, and the one that is shipped."""

import re
from pathlib import Path

import pytest
import tiny
from beside_transformers import compare

from fourfold.families import smollm3
from fourfold.families.export import class_name

PAGE = Path(__file__).resolve().parents[2] / "docs" / "adding-a-family.md"
SMALL = tiny.FAMILIES["llama"][0] | {"num_hidden_layers": 3, "no_rope_layer_interval": 2}


def test_the_page_shows_the_shipped_file():
    [shown] = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    assert shown == Path(smollm3.__file__).read_text()


@pytest.mark.parametrize(
    ("head", "settings"), [("tokens", {}), ("classes", {"use_sliding_window": True, "sliding_window": tiny.WINDOW})]
)
def test_smollm3_equals_transformers(tmp_path, monkeypatch, head, settings):
    monkeypatch.setitem(tiny.FAMILIES, "smollm3", (SMALL, "chat"))
    spec = compare(tiny.save(tmp_path, "smollm3", head, **settings), "smollm3", head).spec
    assert [bool(layer.attention.own.keys.rotary) for layer in spec.decoder.layers] == [True, False, True]
    assert class_name("smollm3", spec.architecture, head) in (tmp_path / "config.json").read_text()
