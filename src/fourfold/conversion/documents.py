"""Documents to fit on. Ordinary text seldom needs an exact token from far back, so such needs are planted in it."""

from __future__ import annotations

from dataclasses import dataclass
from random import Random

from fourfold.conversion.corpus import Corpus

_TOKENS_PER_PLANT = 300
_THINGS = ("code", "password", "number", "key", "PIN", "serial number", "ID", "magic number", "reference", "secret")
_FACTS = (  # how it is stated, and how it is brought up again
    (" The {thing} is {value}.", " The {thing} is {value}."),
    ("\nRemember that the {thing} of {name} is {value}.\n", "\nWhat is the {thing} of {name}? It is {value}.\n"),
    (" {name}'s {thing} was {value}.", " As we said, {name}'s {thing} was {value}."),
    ('\n{name} = "{value}"\n', '\nassert {name} == "{value}"\n'),
    ("\nNote the {thing}: {value}. Keep {value} in mind.\n", "\nQuestion: What was the {thing}?\nAnswer: {value}\n"),
)


@dataclass(frozen=True)
class Document:
    tokens: list[int]
    copied: list[int]  # in a planted repeat of random tokens, where the next one stood the first time; elsewhere 0


def document(corpus: Corpus, length: int, window: int, random: Random, drill: bool = False) -> Document:
    """Text with facts, phrases and random tokens that come twice, too far apart for the window.

    A `drill` has only the last kind, and many.
    """
    tokens, copied = corpus.take(length), [0] * length
    size = max(2, min(32, (length - window) // 8))
    vocabulary = sorted(set(tokens[len(corpus.start) :]))
    free = list(range(len(corpus.start) + 1, length - size + 1, size))  # where a plant may begin
    for _ in range(len(free) // 3 if drill else 1 + length // _TOKENS_PER_PLANT):
        second = random.choice(free[len(free) // 3 :] or [0])
        if not (earlier := [place for place in free if place <= second - window - size]):
            continue
        first, kind = random.choice(earlier), 0 if drill else random.randrange(4)
        free.remove(first)
        free.remove(second)
        if kind == 0:
            stated = asked = random.choices(vocabulary, k=size if drill else max(2, size // 2))
            for offset in range(min(3, len(asked) - 2), len(asked) - 1):  # the first few cannot be foreseen
                copied[second + offset] = first + offset + 1
        elif kind == 1:
            stated = asked = tokens[first : first + random.randint(size // 4, size // 2)]
        else:
            stated, asked = (corpus.encode(text)[:size] for text in _fact(corpus, tokens, random))
        tokens[first : first + len(stated)], tokens[second : second + len(asked)] = stated, asked
    return Document(tokens, copied)


def _fact(corpus: Corpus, tokens: list[int], random: Random) -> list[str]:
    words = [word for word in corpus.tokenizer.decode(random.choices(tokens, k=32)).split() if word.isalpha()]
    name = max(words[:8], key=len, default="it").capitalize()[:12]
    alphabet = random.choice(("0123456789", "0123456789", "0123456789ABCDEFGHJKMNPQRSTVWXYZ"))
    value = "".join(random.choices(alphabet, k=random.randint(4, 7)))
    thing = random.choice(_THINGS)
    return [form.format(thing=thing, name=name, value=value) for form in random.choice(_FACTS)]
