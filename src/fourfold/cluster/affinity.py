"""Which replica should take a request: the one that has seen most of its start, unless that one is too busy."""

import json
from collections import Counter, OrderedDict
from collections.abc import Collection, Hashable, Sequence
from hashlib import blake2b

_BLOCK = 128  # characters: about two pages of tokens
_MOST_BLOCKS = 512  # of one request. Those that agree this far go together anyway
_REMEMBERED = 2**18
_SLACK, _SHARE = 2, 1.5  # a replica is too busy with this many requests more than that multiple of the idlest's


def prefix_names(key: bytes, body: bytes) -> list[bytes]:
    """A digest of each number of blocks of a request's prompt. Empty for a request that caches nothing."""
    try:
        request = json.loads(body)
        prompt = request.get("messages") or request.get("prompt")
        # Tools come before the messages in every chat template.
        text = json.dumps([request.get("tools"), prompt], ensure_ascii=False) if prompt else ""
        name = repr((key, request.get("model"), request.get("cache_salt"))).encode()
    except (ValueError, AttributeError, RecursionError):  # the replica says what is wrong with it
        return []
    names = []
    for stop in range(_BLOCK, min(len(text), _BLOCK * _MOST_BLOCKS) + 1, _BLOCK):
        block = text[stop - _BLOCK : stop].encode(errors="surrogatepass")
        names.append(name := blake2b(name + block, digest_size=12).digest())
    return names


class Affinity:
    """It remembers where prompts went, and takes it that replicas still have them."""

    def __init__(self) -> None:
        self._seen: OrderedDict[tuple[Hashable, bytes], None] = OrderedDict()
        self._load: Counter[Hashable] = Counter()
        self._last_used: dict[Hashable, int] = {}
        self._requests = 0

    def rank(self, replicas: Collection[Hashable], names: Sequence[bytes]) -> list[Hashable]:
        """Best first."""
        most = _SLACK + _SHARE * min((self._load[replica] for replica in replicas), default=0)

        def cost(replica: Hashable) -> tuple[bool, int, int, int]:
            known = next((count for count, name in enumerate(names) if (replica, name) not in self._seen), len(names))
            return self._load[replica] > most, -known, self._load[replica], self._last_used.get(replica, 0)

        return sorted(replicas, key=cost)

    def started(self, replica: Hashable, names: Sequence[bytes]) -> None:
        self._load[replica] += 1
        self._last_used[replica] = self._requests = self._requests + 1
        for name in reversed(names):  # so that a prompt's end is forgotten before its start
            self._seen[replica, name] = None
            self._seen.move_to_end((replica, name))
        while len(self._seen) > _REMEMBERED:
            self._seen.popitem(last=False)

    def ended(self, replica: Hashable) -> None:
        self._load[replica] -= 1
