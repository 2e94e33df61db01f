import functools
import itertools
import random
from types import SimpleNamespace

import pytest
from tiny import TEXT

import fourfold
from fourfold.conversion import budget


@pytest.fixture(scope="session")
def prose(tmp_path_factory):
    """A file with text enough that the model need write none."""
    words, chance = " ".join(TEXT).split(), random.Random(0)
    path = tmp_path_factory.mktemp("prose") / "prose.txt"
    path.write_text("\n".join(" ".join(chance.choices(words, k=12)) for _ in range(1500)), encoding="utf-8")
    return path


@pytest.fixture(scope="module", autouse=True)
def steady_clock():
    """Each look at the clock takes a second, so a conversion does the same work on any machine."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(budget, "time", SimpleNamespace(monotonic=itertools.count().__next__))
        yield


@pytest.fixture(scope="module")
def converted(tiny, prose, tmp_path_factory):
    """`converted(family)` is a tiny model's folder and its quick conversion."""
    settings = {
        "llama": {"num_hidden_layers": 4, "rope_scaling": {"rope_type": "yarn", "factor": 1.5}},
        "mistral": {"num_hidden_layers": 3, "sliding_window": 40},
        "qwen2": {"num_hidden_layers": 3, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
        "qwen3": {"use_sliding_window": False, "head_dim": 12, "tie_word_embeddings": True},
    }

    @functools.cache
    def convert(family):
        source, out = tiny(family, **settings[family]), tmp_path_factory.mktemp("converted")
        return source, fourfold.convert(source, out, text=prose, minutes=1, window=10, boundary=1, threads=1)

    return convert
