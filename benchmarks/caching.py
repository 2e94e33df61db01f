"""What the prefix cache and speculation gain: python -m benchmarks.caching --text FILE

The text should be ordinary prose, of at least 30,000 characters.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fourfold

GREEDY = {"temperature": 0}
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


def timed(function, *arguments, **options):
    start = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start, result


def load(given, **settings):
    model = fourfold.load(given.model, precision=given.precision, device="cpu", **settings)
    model.generate([5] * 40, max_tokens=2)
    return model


def first_token(model, prompt):
    seconds, result = timed(model.generate, prompt, max_tokens=1, **GREEDY)
    return seconds, result.cached_tokens


def prefixes(given, ids):
    earlier, added = ids[: given.tokens], ids[given.tokens : given.tokens + 32]
    if given.resume:  # another continuation, so that neither finds the other's
        return print(*first_token(load(given, prefix_cache=given.resume), earlier + added[::-1]))
    cold, _ = first_token(load(given, prefix_cache=False), earlier + added)
    print(f"First token of {len(earlier)} + {len(added)} tokens, cold: {1000 * cold:.0f} ms")
    with tempfile.TemporaryDirectory() as folder:
        model = load(given, prefix_cache=folder)
        print(f"  the earlier prompt, written to disk: {1000 * first_token(model, earlier)[0]:.0f} ms")
        again = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--only", "prefixes", "--resume", folder]
        from_disk = map(float, subprocess.run(again, check=True, capture_output=True).stdout.split())
        for name, (seconds, cached) in (("memory", first_token(model, earlier + added)), ("disk", from_disk)):
            print(f"  from {name}: {1000 * seconds:.0f} ms, {cold / seconds:.0f}x sooner ({cached:.0f} tokens cached)")


def speculation(given, ids):
    models = load(given, prefix_cache=False), load(given, prefix_cache=False, speculate=given.speculate)
    passage = models[0].checkpoint.tokenizer.decode(ids[1000:1150])
    cases = {
        "repeat a passage": [f"Repeat this text exactly:\n\n{passage}"],
        "edit a function": [f"Rename the variable line to row in this code:\n\n```python\n{FUNCTION}```"],
        "answer questions": QUESTIONS,
    }
    for name, requests in cases.items():
        for search, options in (("greedy", GREEDY), ("sampled", {"temperature": 0.8, "seed": 1})):
            ratios, before = [], models[1].engine.usage()
            for _ in range(given.repeats):
                seconds = [0.0, 0.0]
                for request in requests:  # in turns, so that the machine's moods fall on both alike
                    message = [{"role": "user", "content": request}]
                    runs = [timed(model.chat, message, max_tokens=128, **options) for model in models]
                    assert runs[0][1] == runs[1][1]
                    seconds = [total + run[0] for total, run in zip(seconds, runs, strict=True)]
                ratios.append(seconds[0] / seconds[1])
            usage = models[1].engine.usage()
            right, guessed = (
                usage.accepted_tokens - before.accepted_tokens,
                usage.drafted_tokens - before.drafted_tokens,
            )
            print(
                f"{name}, {search}: {statistics.median(ratios):.2f}x with prefill, {right} of {guessed} guesses right"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--speculate", default="lookup")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=["prefixes", "speculation"])
    parser.add_argument("--resume", help=argparse.SUPPRESS)
    given = parser.parse_args()
    ids = load(given).checkpoint.tokenizer.encode(given.text.read_text(encoding="utf-8")[: 8 * given.tokens])
    for part in (prefixes, speculation):
        if given.only in (None, part.__name__):
            part(given, ids)


if __name__ == "__main__":
    main()
