"""`python -m benchmarks.serving`: the server under guidellm's load beside llama.cpp's, and beside the library."""

import argparse
import asyncio
import json
import os
import random
import statistics
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import fourfold
from benchmarks.command import new_parser
from benchmarks.servers import events_of, fourfold_command, request, running
from benchmarks.text import builtin_prose
from benchmarks.timing import timed
from benchmarks.workspace import CHECKPOINTS
from fourfold.backends.machine import cores
from fourfold.families import open_checkpoint

MODEL = CHECKPOINTS["smollm"]
PROMPT_TOKENS, OUTPUT_TOKENS = (64, 192), (32, 96)  # drawn evenly, so that clients do not march in step
REQUESTS = {1: 12, 8: 48, 32: 96}  # by the number of clients

Work = list[tuple[str, int]]  # prompts, and how many tokens each is to get


def workload(count: int) -> Work:
    """Stretches of prose that do not overlap, so that no server's prefix cache helps it."""
    tokenizer, chance = open_checkpoint(MODEL).tokenizer, random.Random(0)
    assert tokenizer
    ids = tokenizer.encode(builtin_prose())
    starts = range(0, count * PROMPT_TOKENS[1], PROMPT_TOKENS[1])
    prompts = [tokenizer.decode(ids[start : start + chance.randint(*PROMPT_TOKENS)]) for start in starts]
    return [(prompt, chance.randint(*OUTPUT_TOKENS)) for prompt in prompts]


def server_command(server: str, clients: int, options: argparse.Namespace) -> list[object]:
    if server == "fourfold":
        return fourfold_command(f"model={MODEL}", "--precision", "int8", "--threads", options.threads)
    slots = ["--parallel", clients, "--ctx-size", clients * 512, "--cache-ram", 0]
    fixed = ["--model", options.gguf, "--alias", "model", "--threads", options.threads, "--offline"]
    return [options.llama_server, *fixed, *slots, *options.llama_options.split()]


def under_guidellm(guidellm: str, port: int, clients: int, work: Work) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        data, report = Path(folder, "prompts.jsonl"), Path(folder, "report.json")
        data.write_text("".join(json.dumps({"prompt": text, "output_tokens_count": n}) + "\n" for text, n in work))
        backend = {"kind": "openai_http", "target": f"http://127.0.0.1:{port}", "model": "model", "http2": False}
        settings = {
            "backend": backend | {"request_format": "/v1/completions", "extras": {"body": {"temperature": 0}}},
            "profile": {"kind": "concurrent", "streams": [clients]},
            "constraint": {"kind": "max_requests", "count": len(work)},
            "data": {"kind": "json_file", "path": str(data)},
            "tokenizer": {"kind": "huggingface_auto", "model": str(open_checkpoint(MODEL).folder)},
            "output": {"kind": "json", "path": str(report)},
        }
        words = [word for name, value in settings.items() for word in (f"--{name}", json.dumps(value))]
        environment = os.environ | {"GUIDELLM__MAX_WORKER_PROCESSES": "1", "HF_HUB_OFFLINE": "1"}
        environment |= {"GUIDELLM__LOGGING__CONSOLE_LOG_LEVEL": "WARNING", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
        subprocess.run([guidellm, "run", *words, "--disable-console"], check=True, env=environment, cwd=folder)
        done = json.loads(report.read_text())["benchmarks"][0]["requests"]["successful"]
    if sorted(each["output_tokens"] for each in done) != sorted(tokens for _, tokens in work):
        raise SystemExit("Some requests failed, or were not answered with as many tokens as they asked for.")
    seconds = max(each["request_end_time"] for each in done) - min(each["request_start_time"] for each in done)
    figures: dict[str, Any] = {"tokens/s": round(sum(each["output_tokens"] for each in done) / seconds, 1)}
    for name, field in (("first token", "time_to_first_token_ms"), ("each token", "inter_token_latency_ms")):
        percentiles = np.percentile([each[field] for each in done], [50, 95, 99])
        figures[f"{name}, ms (p50, p95, p99)"] = percentiles.round(1).tolist()
    return figures


def over_http(port: int, clients: int, work: Work, salt: str = "", stream: bool = True) -> float:
    """Output tokens a second, for clients that do little but read."""
    waiting = iter(work)

    async def client() -> None:
        for prompt, tokens in waiting:
            body = {"model": "model", "prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
            body |= {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
            _, answer = await request(port, "/v1/completions", body | ({"cache_salt": salt} if salt else {}))
            last = events_of(answer[answer.rindex(b"data: {") :])[0] if stream else json.loads(answer)
            assert last["usage"]["completion_tokens"] == tokens

    async def all_clients() -> None:
        await asyncio.gather(*(client() for _ in range(clients)))

    return sum(tokens for _, tokens in work) / timed(asyncio.run, all_clients())[0]


def in_process(model: fourfold.Model, clients: int, work: Work, salt: str) -> float:
    def call(item: tuple[str, int]) -> int:
        options = {"max_tokens": item[1], "min_tokens": item[1], "temperature": 0, "cache_salt": salt}
        return len(model.generate(item[0], **options).token_ids)

    with ThreadPoolExecutor(clients) as threads:
        seconds, tokens = timed(lambda: sum(threads.map(call, work)))
    return tokens / seconds


def overhead(options: argparse.Namespace, clients: int = 8) -> None:
    """By turns, since a machine's speed drifts. Each round has its own salt, so none finds cached pages."""
    model, work = fourfold.load(MODEL, precision="int8", threads=options.threads), workload(3 * clients)
    with running(server_command("fourfold", clients, options)) as port:
        ways = {
            "library": lambda items, salt: in_process(model, clients, items, salt),
            "HTTP, streamed": lambda items, salt: over_http(port, clients, items, salt),
            "HTTP, whole": lambda items, salt: over_http(port, clients, items, salt, stream=False),
        }
        for name, way in ways.items():
            way([(prompt, 2) for prompt, _ in work[:4]], f"warm {name}")
        rounds = [[way(work, f"{name} {turn}") for name, way in ways.items()] for turn in range(options.rounds)]
    for index, name in enumerate(ways):
        speeds, cost = [round(each[index]) for each in rounds], [1 - each[index] / each[0] for each in rounds]
        print(f"{name}: {speeds} tokens/s, median cost {statistics.median(cost):.1%}")


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("what", nargs="+", choices=["fourfold", "llamacpp", "overhead"])
    parser.add_argument("--clients", type=int, nargs="+", default=list(REQUESTS))
    parser.add_argument("--threads", type=int, default=cores())
    parser.add_argument("--rounds", type=int, default=3, help="of the overhead")
    parser.add_argument("--guidellm", default="guidellm", help="the command, best kept in an environment of its own")
    parser.add_argument("--llama-server", default="llama-server")
    parser.add_argument("--llama-options", default="--flash-attn on")
    parser.add_argument("--gguf", help=f"{MODEL} in q8_0, with its vocabulary")
    options = parser.parse_args()
    if "llamacpp" in options.what and not options.gguf:
        parser.error("llamacpp needs --gguf.")
    for clients in options.clients:
        *work, (warm_up, _) = workload(REQUESTS.get(clients, 3 * clients) + 1)
        for server in [each for each in options.what if each != "overhead"]:
            quiet = {"stderr": subprocess.DEVNULL} if server == "llamacpp" else {}
            with running(server_command(server, clients, options), **quiet) as port:
                over_http(port, 1, [(warm_up, 4)])
                figures = under_guidellm(options.guidellm, port, clients, work)
            print(json.dumps({"server": server, "clients": clients} | figures), flush=True)
    if "overhead" in options.what:
        overhead(options)


if __name__ == "__main__":
    main()
