"""The native backend against the plain PyTorch model, on random models of all four architectures."""

import numpy as np
import pytest
from random_models import ARCHITECTURES, RandomCheckpoint, random_sequences, random_spec, run

from fourfold.backends import Settings, default_kv
from fourfold.backends.cpu import target
from fourfold.backends.cpu.backend import CpuBackend
from fourfold.backends.reference import ReferenceBackend

# The error of a random model's logits, as a share of their size.
TOLERANCES = {"float32": 2e-5, "bfloat16": 0.02, "int8": 0.06, "int4": 0.5}
TARGETS = [each.name for each in target.supported()]


def backend(spec, precision="float32", threads=2, kind=CpuBackend):
    kv = default_kv(precision, "cpu")
    return kind(RandomCheckpoint(spec), Settings(precision, kv, "cpu", threads))


def error(ours, theirs):
    ours, theirs = np.concatenate(ours), np.concatenate(theirs)
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def assert_identical(ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(one, other)
        assert np.isfinite(one).all()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_float32_equals_pytorch_at_any_size(architecture, seed):
    spec = random_spec(architecture, seed)
    sequences = random_sequences(spec, [1, 17, 290, 6])
    native, reference = backend(spec), backend(spec, kind=ReferenceBackend)
    for program in spec.heads:
        expected = run(reference, spec, sequences, program=program)
        assert error(run(native, spec, sequences, program=program), expected) < TOLERANCES["float32"]


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_one_token_has_one_result(architecture, precision, name, monkeypatch):
    """Whatever its batch, its chunk and the thread count, on every instruction set that this processor runs."""
    monkeypatch.setenv("FOURFOLD_CPU", name)
    spec = random_spec(architecture, 0)
    sequences = random_sequences(spec, [530, 1, 35, 8])
    native = backend(spec, precision)
    whole = run(native, spec, sequences)
    assert error(whole, run(backend(spec, kind=ReferenceBackend), spec, sequences)) < TOLERANCES[precision]
    assert_identical([run(native, spec, [tokens])[0] for tokens in sequences], whole)
    for threads in (1, 3):
        assert_identical(run(backend(spec, precision, threads), spec, sequences), whole)
    if architecture != "encoder":
        for chunk in (1, 5, 100):
            assert_identical(run(native, spec, sequences, chunk), whole)
