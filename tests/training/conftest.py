import functools
import itertools

import pytest

import fourfold


@pytest.fixture
def train(tmp_path):
    """`fourfold.train` into a new folder, on the CPU, for a few steps unless told otherwise."""
    numbers = itertools.count()

    def run(objective, data, out=None, **options):
        steps = {} if "epochs" in options else {"steps": 3}
        options = {"device": "cpu", "threads": 1, "precision": "float32", **steps, **options}
        return fourfold.train(out or tmp_path / f"run{next(numbers)}", data=data, objective=objective, **options)

    return run


@pytest.fixture(scope="session")
def load():
    return functools.partial(fourfold.load, backend="reference", device="cpu", threads=1)
