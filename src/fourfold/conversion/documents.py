"""Documents to fit on. Ordinary text seldom needs an exact token from far back, so such needs are planted in it."""

from __future__ import annotations

from dataclasses import dataclass
from random import Random

from fourfold.conversion.corpus import Corpus

_TOKENS_PER_PLANT = 300
_THINGS = ("code", "password", "number", "key", "PIN", "serial number", "ID", "magic number", "reference", "secret")
_NAMED_FACTS = (  # how it is stated, and how it is brought up again
    ("\nRemember that the {thing} of {name} is {value}.\n", "\nWhat is the {thing} of {name}? It is {value}.\n"),
    (" {name}'s {thing} was {value}.", " As we said, {name}'s {thing} was {value}."),
    (" The {thing} given to {name} is {value}.", " The {thing} given to {name} is {value}."),
    ('\n{name} = "{value}"\n', '\nassert {name} == "{value}"\n'),
)
_FACTS = (
    *_NAMED_FACTS,
    (" The {thing} is {value}.", " The {thing} is {value}."),
    ("\nNote the {thing}: {value}. Keep {value} in mind.\n", "\nQuestion: What was the {thing}?\nAnswer: {value}\n"),
)


@dataclass(frozen=True)
class Document:
    tokens: list[int]
    copied: list[int]  # in a planted repeat of random tokens, where the next one stood the first time; elsewhere 0
    recalls: tuple[int, ...] = ()  # where each plant ends the second time


def document(corpus: Corpus, length: int, window: int, random: Random, drill: bool = False) -> Document:
    """Text with facts, phrases and random tokens that come twice, too far apart for the window.

    A `drill` has only the last kind, and many.
    """
    tokens, copied, recalls = corpus.take(length), [0] * length, []
    # In half the documents, facts can be told apart only by a name.
    alike = (random.choice(_NAMED_FACTS), random.choice(_THINGS)) if random.random() < 0.5 else None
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
            forms, thing = alike or (random.choice(_FACTS), random.choice(_THINGS))
            words = {"thing": thing, "name": _name(corpus, vocabulary, random), "value": _value(random)}
            stated, asked = (corpus.encode(form.format(**words))[:size] for form in forms)
        tokens[first : first + len(stated)], tokens[second : second + len(asked)] = stated, asked
        recalls.append(second + len(asked))
    return Document(tokens, copied, tuple(recalls))


def _name(corpus: Corpus, vocabulary: list[int], random: Random) -> str:
    words = (corpus.tokenizer.decode([token]).strip() for token in random.choices(vocabulary, k=4))
    return max(filter(str.isalpha, words), key=len, default="it").capitalize()


def _value(random: Random) -> str:
    alphabet = random.choice(("0123456789", "0123456789", "0123456789ABCDEFGHJKMNPQRSTVWXYZ"))
    return "".join(random.choices(alphabet, k=random.randint(4, 7)))
