"""The numbers that define the packed cache formats, which `model/packed.py` and the CPU kernels share."""

import math
from dataclasses import dataclass

CHANNELS = 16  # a packed vector is padded to a multiple of this

# What each of a page's keys adds to the prediction of the later ones: a mean that forgets, since nearer keys are more
# alike. It takes out the outlier channels, which are large in every key.
GAINS = (1, 1 / 2, 1 / 3, *[0.3] * 13)

LEAST_UNIT = 1e-30
LEAST_E4M3 = 2.0  # of 448. Smaller numbers round to this or to zero, so that the rest decode to 16-bit integers


@dataclass(frozen=True)
class Packing:
    bits: int
    peaks: tuple[float, ...]  # a vector's largest magnitude is scaled to whichever of these rounds it best

    def vector_bytes(self, dim: int) -> int:
        """The codes, and their unit as a bfloat16."""
        return padded(dim) * self.bits // 8 + 2


PACKINGS = {
    "int8": Packing(8, (127.0,)),
    "fp8": Packing(8, (448.0, 392.0, 328.0, 280.0)),
    "fp4": Packing(4, (4.0, 4.5, 5.0, 5.5, 6.0, 6.4, 6.9, 7.5)),
}


def padded(dim: int) -> int:
    return -(-dim // CHANNELS) * CHANNELS


def hartley(runs: int) -> list[float]:
    """Run j of a vector's channels goes to run i with the weight at `i * j % runs`.

    With a Hadamard transform of each run, that is a rotation which spreads every channel over all, and undoes itself.
    """
    angles = (2 * math.pi * index / runs for index in range(runs))
    return [(math.cos(angle) + math.sin(angle)) / math.sqrt(runs * CHANNELS) for angle in angles]
