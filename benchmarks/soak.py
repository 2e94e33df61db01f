"""`python -m benchmarks.soak`: mixed, bad and abandoned requests, at twice what the server can do.

It fails on any 5xx, an answer that differs from the one given alone, memory that grows, or a page that is not returned.
"""

import asyncio
import json
import random
import statistics
import time
from collections import Counter, deque
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.command import new_parser
from benchmarks.servers import events_of, fourfold_command, request, running
from benchmarks.text import builtin_prose, split_sentences
from benchmarks.workspace import CHECKPOINTS

MODELS = {"chat": CHECKPOINTS["smollm"], "t5": "google/flan-t5-small", "embed": CHECKPOINTS["minilm"]}
BAD_SHARE = ABANDONED_SHARE = 0.15
MOST_GROWTH = 0.02  # of resident memory, from the second quarter of the run to the last
WINDOW_SECONDS, LEAST_CAPACITY = 5, 3
SCHEMA = {"type": "object", "properties": {"topic": {"enum": ["code", "cooking"]}}, "required": ["topic"]}

Case = tuple[str, Any]  # a route and a body

BAD: list[Case] = [
    ("/v1/completions", b"{"),
    ("/v1/completions", b"[" * 50_000),
    ("/v1/completions", {"model": "chat", "prompt": [10**6]}),
    ("/v1/completions", {"model": "chat", "prompt": "a", "temperature": -1}),
    ("/v1/completions", {"model": "chat", "prompt": "a", "max_tokens": 10**6}),
    ("/v1/completions", {"model": "t5", "prompt": "word " * 20_000}),
    ("/v1/completions", {"model": "embed", "prompt": "a"}),
    ("/v1/chat/completions", {"model": "other", "messages": [{"role": "user", "content": "a"}]}),
    ("/v1/chat/completions", {"model": "chat", "messages": [{"role": "user", "content": "\ud800"}]}),
    ("/v1/embeddings", {"model": "embed", "input": ["a"] * 3000}),
    ("/v1/nowhere", {}),
]


def good_cases(chance: random.Random) -> list[Case]:
    sentences = split_sentences(builtin_prose())
    rules = [{"role": "system", "content": " ".join(chance.sample(sentences, 2))} for _ in range(3)]  # shared prefixes
    layout = {"type": "json_schema", "json_schema": {"schema": SCHEMA | {"additionalProperties": False}}}
    extras = [
        {},
        {},
        {"response_format": layout},
        {"logprobs": True, "stop": "."},
        {"n": 2, "temperature": 1, "seed": 1},
    ]
    cases: list[Case] = []
    for index in range(10):
        text, options = chance.choice(sentences), {"temperature": 0, "max_tokens": chance.randint(8, 48)}
        messages = [chance.choice(rules), {"role": "user", "content": text}]
        cases += [
            ("/v1/chat/completions", {"model": "chat", "messages": messages} | options | extras[index % 5]),
            ("/v1/completions", {"model": "chat", "prompt": text, "ignore_eos": True} | options),
            ("/v1/completions", {"model": "t5", "prompt": f"summarize: {text}", "beams": 1 + index % 3} | options),
            ("/v1/embeddings", {"model": "embed", "input": chance.sample(sentences, 4), "encoding_format": "base64"}),
        ]
    return cases


def answer_in(body: bytes, streamed: bool) -> Any:
    """The texts or vectors, in a form that does not depend on streaming."""
    texts: dict[int, str] = {}
    for event in events_of(body) if streamed else [json.loads(body)]:
        if "choices" not in event:
            return event.get("data") or event["error"]
        for choice in event["choices"]:
            said = choice.get("delta", choice.get("message", {})).get("content") or choice.get("text", "")
            texts[choice["index"]] = texts.get(choice["index"], "") + said + (choice["finish_reason"] or "")
    return texts


async def metrics(port: int) -> Counter[str]:
    totals: Counter[str] = Counter()
    for family in text_string_to_metric_families((await request(port, "/metrics"))[1].decode()):
        for sample in family.samples:
            totals[sample.name.removeprefix("fourfold_")] += sample.value
            if sample.name == "fourfold_requests_total" and sample.labels["status"].startswith("5"):
                totals["5xx"] += sample.value
    return totals


async def soak(port: int, seconds: float) -> bool:
    chance, outcomes = random.Random(0), Counter[str]()
    cases = good_cases(chance)
    alone = [answer_in((await request(port, *case))[1], streamed=False) for case in cases]
    assert not any("message" in answer for answer in alone)
    answered: deque[float] = deque()  # when, of late

    def capacity() -> float:
        """Answers a second. It is measured all along, since a shared machine's speed drifts."""
        while answered and answered[0] < time.monotonic() - WINDOW_SECONDS:
            answered.popleft()
        return max(LEAST_CAPACITY, len(answered) / WINDOW_SECONDS)

    async def visit(kind: float) -> None:
        if kind < BAD_SHARE:
            outcomes[f"bad: {(await request(port, *chance.choice(BAD)))[0]}"] += 1
            return
        route, body = cases[index := chance.randrange(len(cases))]
        streamed = "completions" in route and chance.random() < 0.5
        try:
            async with asyncio.timeout(chance.expovariate(capacity() / 8) if kind > 1 - ABANDONED_SHARE else None):
                status, data = await request(port, route, body | ({"stream": True} if streamed else {}))
        except TimeoutError:
            outcomes["abandoned"] += 1
        else:
            answered.extend([time.monotonic()] * (status == 200))
            same = status == 200 and answer_in(data, streamed) == alone[index]
            outcomes["as alone" if same else "DIFFERENT" if status == 200 else f"good: {status}"] += 1

    began, memory = time.monotonic(), list[float]()
    async with asyncio.TaskGroup() as group:
        while (elapsed := time.monotonic() - began) < seconds:
            if elapsed >= len(memory) * seconds / 60:
                memory.append((await metrics(port))["process_resident_memory_bytes"] / 2**20)
            group.create_task(visit(chance.random()))
            await asyncio.sleep(chance.expovariate(2 * capacity() / (1 - BAD_SHARE - ABANDONED_SHARE)))
    await asyncio.sleep(2)  # for the step that the last client left in
    after = await metrics(port)
    quarters = [round(statistics.mean(memory[len(memory) * n // 4 : len(memory) * (n + 1) // 4]), 1) for n in range(4)]
    held = sum(after[f"cache_{kind}"] - after[f"prefix_cache_{kind}"] for kind in ("pages", "window_pages"))
    held += after["requests_in_flight"] + after["inputs_running"] + after["inputs_waiting"]
    print(f"outcomes: {dict(sorted(outcomes.items()))}")
    print(f"5xx: {after['5xx']:.0f}; preemptions: {after['preemptions_total']:.0f}; still held: {held:.0f}")
    print(f"resident MB, at each tenth: {[round(each) for each in memory[::6]]}")
    print(f"resident MB, by quarter: {quarters}; prefix hits: {after['prefix_cache_hit_tokens_total']:.0f} tokens")
    expected = {"as alone", "abandoned", "good: 429", "bad: 400", "bad: 404", "bad: 429"}
    return (
        outcomes.keys() <= expected and not after["5xx"] and not held and quarters[3] < quarters[1] * (1 + MOST_GROWTH)
    )


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    sources = [f"{name}={source}" for name, source in MODELS.items()]
    tight = ["--cache-memory", "40MB", "--max-requests", 24]  # so that the cache and the queue both fill
    with running(fourfold_command(*sources, "--precision", "int8", "--threads", options.threads, *tight)) as port:
        passed = asyncio.run(soak(port, 60 * options.minutes))
    print("Passed." if passed else "FAILED.")
    return not passed


if __name__ == "__main__":
    raise SystemExit(main())
