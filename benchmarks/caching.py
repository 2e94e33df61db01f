"""What the prefix cache and speculation gain: `python -m benchmarks.caching --text FILE`.

FILE is prose of at least 30 kB.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import fourfold
from benchmarks.command import new_parser, read_text
from benchmarks.text import first_tokens
from benchmarks.timing import timed
from benchmarks.workspace import CHECKPOINTS

ADDED = 32  # tokens that follow the cached prompt
PASSAGE = slice(1000, 1150)  # the tokens that the model is asked to repeat
SEARCHES: dict[str, dict[str, Any]] = {"greedy": {"temperature": 0}, "sampled": {"temperature": 0.8, "seed": 1}}
QUESTIONS = [
    "Explain why the sky is blue.",
    "Give advice to someone who is learning to cook.",
    "Describe the life of a lighthouse keeper.",
    "What should I think about before adopting a dog?",
]
FUNCTION = '''def read_settings(path, defaults):
    """Read a file of key=value lines, over the defaults."""
    settings = dict(defaults)
    with open(path, encoding="utf-8") as file:
        for number, line in enumerate(file, start=1):
            line = line.strip()
            if not line or line.startswith("#"):
                continue
            key, found, value = line.partition("=")
            if not found:
                raise ValueError(f"Line {number} of {path} has no equals sign.")
            settings[key.strip()] = value.strip()
    return settings
'''


def load(given: argparse.Namespace, **settings: Any) -> fourfold.Model:
    model = fourfold.load(given.model, precision=given.precision, device="cpu", **settings)
    model.generate([5] * 40, max_tokens=2)
    return model


def first_token(model: fourfold.Model, prompt: list[int]) -> tuple[float, int]:
    """The seconds until it comes, and how many of the prompt's tokens were cached."""
    seconds, result = timed(model.generate, prompt, max_tokens=1, temperature=0)
    return seconds, result.cached_tokens


def prefixes(given: argparse.Namespace, ids: list[int]) -> None:
    earlier, added = ids[: given.tokens], ids[given.tokens : given.tokens + ADDED]
    if given.resume:  # in the second process, with another continuation so that neither finds the other's
        print(*first_token(load(given, prefix_cache=given.resume), earlier + added[::-1]))
        return
    cold, _ = first_token(load(given, prefix_cache=False), earlier + added)
    print(f"First token of {len(earlier)} + {len(added)} tokens, cold: {1000 * cold:.0f} ms")
    with tempfile.TemporaryDirectory() as folder:
        model = load(given, prefix_cache=folder)
        print(f"  the earlier prompt, written to disk: {1000 * first_token(model, earlier)[0]:.0f} ms")
        again = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--only", "prefixes", "--resume", folder]
        from_disk = map(float, subprocess.run(again, check=True, stdout=subprocess.PIPE).stdout.split())
        for name, (seconds, cached) in (("memory", first_token(model, earlier + added)), ("disk", from_disk)):
            print(f"  from {name}: {1000 * seconds:.0f} ms, {cold / seconds:.0f}x sooner ({cached:.0f} tokens cached)")


def speedup(plain: fourfold.Model, guessing: fourfold.Model, requests: list[str], options: dict[str, Any]) -> float:
    plain_total = guessing_total = 0.0
    for request in requests:  # in turns, since a machine's speed drifts
        message = [{"role": "user", "content": request}]
        plain_seconds, expected = timed(plain.chat, message, max_tokens=128, **options)
        guessing_seconds, reply = timed(guessing.chat, message, max_tokens=128, **options)
        if reply != expected:
            sys.exit(f"Speculation changed the reply to {request!r}.")
        plain_total += plain_seconds
        guessing_total += guessing_seconds
    return plain_total / guessing_total


def speculation(given: argparse.Namespace, ids: list[int]) -> None:
    plain, guessing = load(given, prefix_cache=False), load(given, prefix_cache=False, speculate=given.speculate)
    assert plain.checkpoint.tokenizer
    cases = {
        "repeat a passage": [f"Repeat this text exactly:\n\n{plain.checkpoint.tokenizer.decode(ids[PASSAGE])}"],
        "edit a function": [f"Rename the variable line to row in this code:\n\n```python\n{FUNCTION}```"],
        "answer questions": QUESTIONS,
    }
    for name, requests in cases.items():
        for search, options in SEARCHES.items():
            before = guessing.engine.usage()
            ratio = statistics.median(speedup(plain, guessing, requests, options) for _ in range(given.repeats))
            after = guessing.engine.usage()
            right, guessed = (
                after.accepted_tokens - before.accepted_tokens,
                after.drafted_tokens - before.drafted_tokens,
            )
            print(f"{name}, {search}: {ratio:.2f}x with prefill, {right} of {guessed} guesses right", flush=True)


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--model", default=CHECKPOINTS["smollm"])
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--speculate", default="lookup")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=["prefixes", "speculation"])
    parser.add_argument("--resume", help=argparse.SUPPRESS)
    given = parser.parse_args()
    ids = first_tokens(load(given), read_text(given.text), max(given.tokens + ADDED, PASSAGE.stop))
    for part in (prefixes, speculation):
        if given.only in (None, part.__name__):
            part(given, ids)


if __name__ == "__main__":
    main()
