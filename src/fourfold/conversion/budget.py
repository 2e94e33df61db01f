"""The time that is left, and how long work takes on this machine."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

from fourfold.spec import ModelSpec

_LIGHTEST_LAYER = 150_000  # multiplications for each token. A smaller layer is no quicker, since its calls cost more


class Deadline:
    def __init__(self, seconds: float) -> None:
        self.began, self.seconds = time.monotonic(), max(0.0, seconds)

    @property
    def spent(self) -> float:
        return time.monotonic() - self.began

    @property
    def left(self) -> float:
        return max(0.0, self.seconds - self.spent)

    def share(self, share: float) -> Deadline:
        """That much of what is left."""
        return Deadline(share * self.left)


class Pace:
    """Foresees the time of one pass of a decoder from the passes that were timed, the latest above all."""

    def __init__(self, spec: ModelSpec) -> None:
        assert spec.decoder
        layers = spec.decoder.layers
        attention, keys = layers[0].attention, layers[0].attention.sources[0].keys
        inner = 2 * (attention.heads + keys.heads) * keys.key_dim + 3 * layers[0].feed_forward.width
        self._each_token = len(layers) * max(spec.width * inner, _LIGHTEST_LAYER)
        self._each_pair = len(layers) * attention.heads * 2 * keys.key_dim
        self._work = self._seconds = 0.0

    def _multiplications(self, tokens: int) -> float:
        return tokens * (self._each_token + self._each_pair * tokens / 2)

    @contextmanager
    def timing(self, tokens: int) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.note(tokens, time.monotonic() - began)

    def note(self, tokens: int, seconds: float) -> None:
        self._work, self._seconds = self._work / 2 + self._multiplications(tokens), self._seconds / 2 + seconds

    def seconds(self, tokens: int) -> float:
        return self._multiplications(tokens) * self._seconds / self._work

    def tokens(self, seconds: float, least: int, most: int) -> int:
        """The longest pass that fits in the time, in round figures."""
        return next(
            (count for count in (most, *range(most // 256 * 256, least, -256)) if self.seconds(count) <= seconds), least
        )
