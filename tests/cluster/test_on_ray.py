"""On a real cluster. Workers are killed by the process ids that Ray itself gives for them."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

import fourfold

TEXTS = [f"The ferry leaves at {number} and {'not ' * (number % 7)}later." for number in range(3000)]


@pytest.fixture(scope="module")
def ray(address):
    import ray

    ray.init(address, log_to_driver=False, logging_level="ERROR")
    yield ray
    ray.shutdown()


def until(condition):
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


def actors(ray, name):
    found = ray._private.state.actors().values()
    return [each["Pid"] for each in found if each["State"] == "ALIVE" and name in each["ActorClassName"]]


def test_ray_data_gives_every_row_once_though_a_worker_is_killed(ray, tiny):
    from fourfold.cluster import map_task

    ray.data.DataContext.get_current().enable_progress_bars = False
    rows = [{"id": index, "Sentence": text, "embedding": "mine"} for index, text in enumerate(TEXTS)]
    rows[5]["Sentence"] = None
    dataset, folder, found = ray.data.from_items(rows, override_num_blocks=60), tiny("bert"), []
    settings = {"columns": "sentence", "load": {"threads": 1}, "batch_size": 50, "keep_going": True}
    for batch in map_task(dataset, "embed", folder, **settings).iter_batches(batch_size=None, batch_format="pyarrow"):
        if not found:
            os.kill(actors(ray, "Stage")[0], signal.SIGKILL)
        found += batch.to_pylist()
    assert any(each["NumRestarts"] for each in ray._private.state.actors().values())
    found.sort(key=lambda row: row["id"])
    assert [{name: row[name] for name in rows[0]} for row in found] == rows
    bad = found.pop(5)
    assert bad["result_embedding"] is None and "is empty" in bad["error"]
    expected = fourfold.load(folder, device="cpu").embed(TEXTS[:5] + TEXTS[6:])
    assert np.array_equal([row["result_embedding"] for row in found], expected)


def test_a_job_that_cannot_run_is_refused_before_it_starts(ray, tiny):
    from fourfold.cluster import map_task

    dataset = ray.data.from_items([{"text": "a"}])
    for task, settings, message in (
        ("embed", {"columns": "body"}, "no column 'body'"),
        ("embed", {"columns": {"query": "text"}}, "reads 'text'"),
        ("embed", {"workers": 4}, "room for 3 copies"),
        ("embed", {"load": {"device": "cuda"}}, "and a GPU"),
        ("generate", {}, "encoder"),
        ("paint", {}, "task must be"),
    ):
        with pytest.raises(fourfold.Error, match=message):
            map_task(dataset, task, tiny("bert"), **settings)


def test_the_command_line_writes_every_row_once_and_in_order_though_a_worker_is_killed(ray, address, tiny, tmp_path):
    texts, folder = TEXTS[:1200], tiny("llama")
    (tmp_path / "in.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    command = [sys.executable, "-m", "fourfold", "generate", folder, "-i", "in.jsonl", "-o", "out.jsonl", "--json"]
    command += ["--max-tokens=3", "--temperature=0", "--batch-size=20", "--ray", address, "--workers=2", "--threads=1"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as job:
        job.stdout.readline()  # it cannot end until the rest is read
        os.kill(actors(ray, "Worker")[0], signal.SIGKILL)
        job.stdout.read()
    assert job.returncode == 0
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    expected = fourfold.load(folder, device="cpu").generate(texts, max_tokens=3, temperature=0)
    assert [(row["text"], row["token_ids"]) for row in rows] == [
        (t, g.token_ids) for t, g in zip(texts, expected, strict=True)
    ]


def test_replicas_get_the_prompts_that_they_have_cached_and_outlive_each_other(ray, address, tiny):
    import httpx2
    import openai

    command = [sys.executable, "-m", "fourfold", "serve", f"small={tiny('llama')}", "--port=0", "--api-key=secret"]
    command += ["--ray", address, "--replicas=2", "--threads=1", "--log-requests"]
    local = fourfold.load(tiny("llama"), device="cpu")
    prompts = [[first] * 70 for first in range(100, 106)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[0] for line in server.stderr if (found := re.search(r"(?<=Serving on )\S+", line)))
            http = httpx2.Client(base_url=url, trust_env=False, timeout=120)
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="secret", max_retries=0, http_client=http)

            def complete(prompt, **options):
                return client.completions.create(model="small", prompt=prompt, max_tokens=5, temperature=0, **options)

            def metric(name):
                text = http.get("/metrics", headers={"authorization": "Bearer secret"}).text
                return [float(line.split()[-1]) for line in text.splitlines() if line.startswith(f"fourfold_{name}{{")]

            assert [http.get(path).status_code for path in ("/health", "/v1/models", "/metrics")] == [200, 401, 401]
            for cached in (0, 64):
                for prompt in prompts if cached else prompts[::-1]:
                    assert complete([*prompt, cached + 5]).usage.prompt_tokens_details.cached_tokens == cached
            assert metric("prefix_cache_hit_tokens_total") == [3 * 64] * 2
            with pytest.raises(openai.BadRequestError, match="top_p"):
                complete("a", top_p=7)

            os.kill(actors(ray, "Replica")[0], signal.SIGKILL)
            for prompt in prompts:
                streamed = "".join(chunk.choices[0].text for chunk in complete(prompt, stream=True))
                assert streamed == local.generate(prompt, max_tokens=5, temperature=0).text
        finally:
            server.terminate()
            errors = server.stderr.read()
    assert server.returncode == 0, errors
    assert errors.count("200 /v1/completions small: 71 tokens in") == 12 and errors.count("401 - -") == 2
    until(lambda: not actors(ray, "Replica"))


def test_replicas_hold_their_cores_only_while_their_front_lives(ray, address, tiny, monkeypatch):
    from fourfold.cluster import placement

    command = [sys.executable, "-m", "fourfold", "serve", tiny("bert"), "--port=0", "--ray=auto", "--threads=2"]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | {"RAY_ADDRESS": address}
    ) as front:
        try:
            assert any(line.startswith("Serving on") for line in front.stderr)
            monkeypatch.setattr(placement, "_RELEASE_SECONDS", 0)
            assert placement.place(None, {"threads": 1}).count == 1
            with pytest.raises(fourfold.Error, match="room for 1 copies"):
                placement.place(2, {"threads": 1})
        finally:
            front.kill()
    until(lambda: not actors(ray, "Replica") and ray.available_resources().get("CPU") == 3)


def test_an_address_with_no_cluster_is_refused_at_once(ray, monkeypatch):
    from fourfold.cluster.placement import connected

    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", stale := f"127.0.0.1:{unused.getsockname()[1]}")
        for address in (stale, "auto"):
            with pytest.raises(fourfold.Error, match=f"Cannot reach.*{stale}"), connected(address):
                pass


def test_a_pipeline_from_parquet_to_parquet(ray, tiny, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    from fourfold.cluster import map_task

    folder = tiny("bert", "classes")
    pq.write_table(pa.table({"body": TEXTS[:30]}), tmp_path / "in.parquet")
    labelled = map_task(ray.data.read_parquet(str(tmp_path / "in.parquet")), "classify", folder, columns="body")
    labelled.write_parquet(str(tmp_path / "out"))
    found = {row["body"]: (row["label"], row["score"]) for row in pq.read_table(tmp_path / "out").to_pylist()}
    best = (labels[0] for labels in fourfold.load(folder, device="cpu").classify(TEXTS[:30]))
    assert found == {text: (each.label, each.score) for text, each in zip(TEXTS, best, strict=False)}
