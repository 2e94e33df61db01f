"""The bytes that a cache takes in a page.

Attention is two matrix products whose weights are the keys and the values, so a page keeps each head's keys as
[steps over channels, 16 tokens, 4 bytes], and its values as [runs, steps over tokens, 16 channels, 4 bytes]. If the
format has units, what one is worth for each token follows them. Predicted keys end with the page's base: its codes,
then its unit.
"""

from dataclasses import dataclass

from fourfold.backends.base import KVFormat
from fourfold.batch import PAGE_TOKENS
from fourfold.spec import CacheRole, Entries, Keys
from fourfold.spec.packing import PACKINGS, Packing, padded

_LATENT = 256  # channels


def fastest_16_bits() -> KVFormat:
    from fourfold.backends.cpu.target import host, supported

    wide: KVFormat = "bfloat16"
    return host().format_for(wide) if supported() else wide


@dataclass(frozen=True)
class HeadLayout:
    kv: KVFormat
    key_dim: int
    value_dim: int
    predicted: bool = False  # see `model/packed.py`

    @classmethod
    def of(cls, keys: Keys, kv: KVFormat, window: bool) -> "HeadLayout":
        # A latent cache is read by many heads of many layers, so arithmetic limits it and memory does not. int16 is
        # finer than bfloat16, and where no instruction multiplies that, twice as fast.
        latent = keys.heads == 1 and keys.key_dim != keys.value_dim and keys.key_dim + keys.value_dim >= _LATENT
        if kv == "bfloat16" and latent and not window:
            kv = fastest_16_bits()
        return cls(kv, keys.key_dim, keys.value_dim, kv in PACKINGS and not window)

    @property
    def packing(self) -> Packing | None:
        return PACKINGS.get(self.kv)

    @property
    def depth(self) -> int:
        """Numbers in four bytes."""
        return 32 // self.packing.bits if self.packing else 1 if self.kv == "float32" else 2

    @property
    def unit_bytes(self) -> int:
        return 2 if self.packing else 4 if self.kv == "int16" else 0

    @property
    def key_channels(self) -> int:
        return padded(self.key_dim) if self.packing else -(-self.key_dim // self.depth) * self.depth

    @property
    def channels(self) -> int:
        """Of values."""
        return padded(self.value_dim)

    @property
    def key_steps(self) -> int:
        return self.key_channels // self.depth

    @property
    def key_bytes(self) -> int:
        return (PAGE_TOKENS + self.predicted) * (4 * self.key_steps + self.unit_bytes)

    @property
    def value_bytes(self) -> int:
        return PAGE_TOKENS * (4 * self.channels // self.depth + self.unit_bytes)

    @property
    def bytes(self) -> int:
        return self.key_bytes + self.value_bytes


def slot_bytes(keys: Keys, kv: KVFormat, window: bool) -> tuple[int, ...]:
    """The parts that one cache has in each page."""
    if isinstance(keys, Entries):
        row = 4 * keys.key_dim if kv == "float32" or keys.packed_bytes is None else keys.packed_bytes
        return (-(-PAGE_TOKENS // keys.ratio) * row,)
    head = HeadLayout.of(keys, kv, window)
    return (head.key_bytes, head.value_bytes) * keys.heads


def page_bytes(keys: Keys, kv: KVFormat, role: CacheRole = "own") -> int:
    """What PAGE_TOKENS positions of one cache take, with their scales and padding."""
    return sum(slot_bytes(keys, kv, role == "window"))
