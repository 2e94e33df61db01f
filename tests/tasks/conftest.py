import functools

import pytest

import fourfold


@pytest.fixture(scope="session")
def load():
    """`fourfold.load` in float32 on the CPU, once for each model."""

    @functools.cache
    def cached(source, precision="float32"):
        return fourfold.load(source, precision=precision, device="cpu")

    yield cached
    cached.cache_clear()


@pytest.fixture(scope="session")
def oracle(tiny):
    """`oracle("bert", "classes")` is a tiny checkpoint's tokenizer and model in transformers."""
    from tiny import auto_class
    from transformers import AutoTokenizer

    def pair(family, head, **config):
        folder = tiny(family, head, **config)
        model = auto_class(family, head).from_pretrained(folder).requires_grad_(False)
        return AutoTokenizer.from_pretrained(folder), model

    return pair
