"""Sources that hold only old tokens, so that a query may see no key, and windows that span several blocks."""

from dataclasses import replace

import pytest
from random_models import random_sequences, random_spec, run
from test_native_backend import TOLERANCES, assert_identical, backend, error

from fourfold.backends.reference import ReferenceBackend
from fourfold.spec import Visibility


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_query_may_see_no_key(precision):
    """The first layer merges a window with what lies beyond it. The second reads only the two tokens before."""
    spec = random_spec("causal-encoder-decoder", 0)

    def seeing(layer, *visibilities):
        last = layer.attention.sources[-len(visibilities) :]
        sources = (replace(source, visibility=seen) for source, seen in zip(last, visibilities, strict=True))
        return replace(layer, attention=replace(layer.attention, sources=tuple(sources)))

    first, second = spec.decoder.layers
    layers = seeing(first, Visibility(269, 0), Visibility(None, -270)), seeing(second, Visibility(2, -1))
    spec = replace(spec, decoder=replace(spec.decoder, layers=layers))
    sequences, native = random_sequences(spec, [560, 1, 20]), backend(spec, precision)
    whole = run(native, spec, sequences)
    assert error(whole, run(backend(spec, kind=ReferenceBackend), spec, sequences)) < TOLERANCES[precision]
    for chunk in (1, 7):
        assert_identical(run(native, spec, sequences, chunk), whole)
