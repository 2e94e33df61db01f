"""Many clients at once: batching, turns, a full cache, clients who leave, failures and metrics."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import pytest
from loopback import Valve, read_all, serving, until, user
from tiny import TEXT

import fourfold
from fourfold.server import runner

LONG = {"model": "llama", "max_tokens": 900, "ignore_eos": True}


def holds_nothing(model):
    usage = model.engine.usage()
    held = usage.pages - usage.prefix_pages, usage.window_pages - usage.prefix_window_pages
    return (usage.running, usage.waiting, *held) == (0, 0, 0, 0)


def leave(server, connection):
    left = server.metric("requests_total", status="499")
    connection.close()
    until(lambda: server.metric("requests_total", status="499") > left)


def settle(model):
    """A call that needs no step returns once the runner has been round."""
    model.engine.driver.wait(lambda: True)
    until(lambda: holds_nothing(model))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ["completions", "chat/completions"])
@pytest.mark.parametrize(("moment", "step"), [("during prefill", 1), ("mid-answer", 6)])
def test_p23_a_client_who_leaves_stops_the_work_at_the_next_step(server, models, route, stream, moment, step):
    text, salt = "1 2 3 " * 120, f"{route} {stream} {moment}"
    body = {"prompt": text} if route == "completions" else {"messages": user(text)}
    with Valve(models["llama"]) as valve:
        connection = server.send(route, stream=stream, cache_salt=salt, **LONG, **body)
        valve.reach(step)
        assert valve.steps[-1] == ([512] if moment == "during prefill" else [1])
        leave(server, connection)
        valve.allow()
        settle(models["llama"])
    assert len(valve.steps) == step and server.metric("requests_in_flight") == 0


@pytest.mark.parametrize("stream", [False, True])
def test_p23_a_client_who_leaves_the_queue_is_never_run(server, models, stream):
    with Valve(models["llama"]) as valve:
        ahead = server.send("completions", **LONG | {"prompt": [5], "max_tokens": 3})
        valve.reach(1)
        connection = server.send("completions", prompt=[5, 6, 7], stream=stream, **LONG)
        until(lambda: len(models["llama"].engine.driver._watches) == 2)
        leave(server, connection)
        valve.allow()
        assert read_all(ahead).startswith("HTTP/1.1 200")
        settle(models["llama"])
    assert valve.steps == [[1]] * 3


@pytest.mark.parametrize(
    ("route", "name", "body"),
    [
        ("embeddings", "bert", {"input": TEXT * 50}),
        ("rerank", "ranker", {"query": "bees", "documents": TEXT * 50}),
        ("classify", "classes", {"input": TEXT * 50}),
        ("tag", "tags", {"input": TEXT * 50}),
        ("fill", "bert", {"input": [f"[MASK] {TEXT[0]}"] * 200}),
        ("answer", "spans", {"question": "Who?", "context": TEXT * 50}),
        ("score", "llama", {"input": TEXT * 50}),
        ("translate", "llama", {"input": TEXT, "source": "en", "target": "fr", "min_tokens": 50}),
        ("summarize", "t5", {"input": TEXT, "min_tokens": 50}),
        ("completions", "llama", {"prompt": TEXT * 50, "echo": True, "logprobs": 1}),
    ],
)
def test_p23_on_every_other_route(server, models, route, name, body):
    with Valve(models[name]) as valve:
        connection = server.send(route, model=name, **body)
        valve.reach(1)
        leave(server, connection)
        valve.allow()
        settle(models[name])
    assert len(valve.steps) == 1


def test_a_long_prompt_joins_a_running_batch_in_small_chunks(server, models):
    with Valve(models["llama"]) as valve:
        first = server.send("completions", **LONG | {"prompt": [5], "max_tokens": 12})
        valve.reach(1)
        second = server.send("completions", **LONG | {"prompt": [9] * 700, "max_tokens": 2})
        until(lambda: len(models["llama"].engine.driver._watches) == 2)
        valve.allow()
        assert all(read_all(each).startswith("HTTP/1.1 200") for each in (first, second))
    assert valve.steps[:8] == [[1], *[[1, 128]] * 5, [1, 60], [1, 1]]


def test_a_short_prompt_does_not_wait_for_long_ones(server, models):
    with Valve(models["llama"]) as valve:
        connections = []
        for count, prompt in enumerate(([10] * 2000, [11] * 2000, [12] * 20), 1):
            connections.append(server.send("completions", model="llama", prompt=prompt, max_tokens=1))
            until(lambda count=count: valve.steps and len(models["llama"].engine.driver._watches) == count)
        valve.allow()
        assert all(read_all(each).startswith("HTTP/1.1 200") for each in connections)
    assert valve.steps[:3] == [[512], [20, 492], [512]]


def test_a_full_cache_changes_no_answer(models, llama_folder):
    small = fourfold.load(
        llama_folder, threads=1, device="cpu", cache_memory=12 * models["llama"].engine.backend.pages.page_bytes
    )
    options = [{"temperature": index % 2, "seed": index, "max_tokens": 70, "min_tokens": 70} for index in range(8)]
    alone = [models["llama"].generate(TEXT[index % 4], **each).text for index, each in enumerate(options)]

    def ask(index):
        events = client.events("completions", prompt=TEXT[index % 4], **options[index])
        return "".join(event["choices"][0]["text"] for event in events)

    with serving({"small": small}) as client, ThreadPoolExecutor(8) as threads:
        with Valve(small):
            answers = threads.map(ask, range(8))
            until(lambda: len(small.engine.driver._watches) == 8)
        assert list(answers) == alone
        assert client.metric("preemptions_total") > 0 and holds_nothing(small)
        assert "memory holds 12" in client.refusal("completions", prompt="Tea", max_tokens=400)["message"]


def test_busy_models_get_equal_time_and_an_idle_one_saves_none_up():
    order, done = [], threading.Event()

    class Seat:
        def __init__(self, name, cost, steps, after=lambda: None):
            self.name, self.cost, self.steps, self.after, self.standing = name, cost, steps, after, 0.0

        def step(self):
            order.append(self.name)
            self.standing += self.cost
            self.steps -= 1
            if order == ["slow"] * 3:
                runner._runner().put(quick)
            if not self.steps:
                self.after()
            return self.steps > 0

    quick = Seat("quick", 1, 12)
    runner._runner().put(Seat("slow", 4.001, 7, done.set))
    assert done.wait(60)
    assert (
        order == ["slow"] * 3 + (["quick"] * 5 + ["slow"]) + (["quick"] * 4 + ["slow"]) + ["quick"] * 3 + ["slow"] * 2
    )


def test_a_request_that_breaks_a_step_harms_no_other(server, models, monkeypatch):
    model, run = models["llama"], models["llama"].engine.backend.run
    expected = model.generate([5, 6], max_tokens=6, min_tokens=6, temperature=0).token_ids

    chat = server.openai.chat.completions.create

    def fragile(program, batch, adapter=None):
        if any(77 in span.tokens for span in batch.spans):
            raise ArithmeticError
        return run(program, batch, adapter)

    monkeypatch.setattr(model.engine.driver._driver, "backend", SimpleNamespace(run=fragile))
    with ThreadPoolExecutor(1) as threads:
        body = {"model": "llama", "max_tokens": 6, "min_tokens": 6, "temperature": 0, "return_token_ids": True}
        good = threads.submit(server.post, "completions", prompt=[5, 6], **body)
        with pytest.raises(openai.APIError, match="ArithmeticError"):
            list(chat(model="llama", messages=user("Tea"), logit_bias={"77": 100}, stream=True))
        assert good.result()["choices"][0]["token_ids"] == expected
    settle(model)


def test_a_search_with_no_way_on_fails_alone(server, models):
    stuck = {"type": "json_schema", "json_schema": {"schema": {"const": "aaaaaaaa"}}}
    with Valve(models["llama"]) as valve:
        good = server.send("completions", **LONG | {"prompt": "Tea", "max_tokens": 30})
        valve.reach(1)
        bad = server.send(
            "completions", model="llama", prompt="a", beams=2, no_repeat_ngram_size=1, response_format=stuck
        )
        until(lambda: len(models["llama"].engine.driver._watches) == 2)
    assert "No token can come next" in read_all(bad) and read_all(good).startswith("HTTP/1.1 200")


def test_the_runner_outlives_a_failure_of_the_scheduler(server, models, monkeypatch):
    def no_memory():
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(models["t5"].engine.scheduler, "plan", no_memory)
        assert "MemoryError" in server.refusal("completions", 500, model="t5", prompt="Tea")["message"]
        until(lambda: server.metric("requests_in_flight") == 0)
    assert server.post("completions", model="t5", prompt="Tea", max_tokens=2)["choices"]
    settle(models["t5"])


def test_metrics_count_phases_tokens_and_hits(llama_folder):
    with serving({"m": fourfold.load(llama_folder, threads=1, device="cpu")}) as client:
        body = {"prompt": list(range(5, 45)), "max_tokens": 7, "ignore_eos": True}
        client.post("completions", **body)
        client.events("completions", **body)
        client.refusal("completions", prompt=[999])
        assert [client.metric("requests_total", route="/v1/completions", status=n) for n in ("200", "400")] == [2, 1]
        assert [client.metric("tokens_total", kind=kind) for kind in ("prompt", "cached", "output")] == [80, 32, 14]
        phases = [client.metric("phase_seconds_sum", phase=name) for name in ("prepare", "queue", "prefill", "decode")]
        assert min(phases) >= 0 and 0 < sum(phases) <= client.metric("request_seconds_sum")
        assert client.metric("time_per_output_token_seconds_sum") == pytest.approx(phases[3] / 6)
        assert client.metric("time_to_first_token_seconds_count", model="m") == 2
        assert client.metric("prefix_cache_hit_tokens_total") == 32 and client.metric("prefix_cache_hit_rate") > 0.3
        assert client.metric("cache_pages") == client.metric("prefix_cache_pages") == 2
