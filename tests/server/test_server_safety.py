"""Keys, browsers, limits and logs."""

import json
import logging
import socket
import threading

import pytest
from loopback import PATIENCE, Client, Valve, error_of, read_all, serving, until, user
from tiny import TEXT

import fourfold
from fourfold.server import Settings, bind, bodies, load_models

JSON = {"content-type": "application/json"}
LIMITS = {
    "max_body_bytes": 20_000,
    "max_inputs": 4,
    "max_request_tokens": 500,
    "max_requests": 2,
}


@pytest.fixture(scope="module")
def locked(models):
    with serving(models, api_keys=["first", "second"], max_body_bytes=20_000) as client:
        yield client


@pytest.fixture(scope="module")
def limited(models):
    with serving(models, allowed_hosts=["models.test"], **LIMITS) as client:
        yield client


def test_a_missing_key_is_refused_before_anything_else(locked):
    stranger, routes = Client(locked.port).http, locked.http.get("/openapi.json").json()["paths"]
    assert len(routes) > 12 and stranger.get("/health").json() == {"status": "ok"}
    for path in {*routes, "/", "/openapi.json", "/nowhere", "/health/"} - {"/health"}:
        for method in ("GET", "POST", "OPTIONS"):
            response = stranger.request(method, path, content=b"{" * 30_000, headers={"origin": "http://other.test"})
            assert error_of(response, 401)["code"] == "invalid_api_key"
    for wrong in (b"Bearer firs", b"Bearer", b"first", b"Basic first", b"Bearer \xff"):
        error_of(stranger.get("/v1/models", headers={"authorization": wrong}), 401)
    assert stranger.get("/v1/models", headers={"authorization": "bearer second"}).status_code == 200
    page = stranger.get("/", headers={"accept": "text/html"})
    assert page.status_code == 401 and "<form" in page.text and "llama" not in page.text


def test_prefixes_are_shared_only_within_a_key_and_a_salt(locked, server):
    def cached(client, **salt):
        reply = client.post("chat/completions", model="llama", messages=user(TEXT[3]), max_tokens=1, **salt)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    second = Client(locked.port, "second")
    askers = [(server, {}), (server, {"cache_salt": "a"}), (locked, {}), (locked, {"cache_salt": "a"}), (second, {})]
    askers += [(second, {"cache_salt": "a"}), (second, {"cache_salt": ""})]
    assert [cached(client, **salt) for client, salt in askers] == [0] * len(askers)
    assert all(cached(client, **salt) >= 16 for client, salt in askers)


def test_a_score_leaves_no_prefix_for_another_key(locked):
    prompt = " ".join(TEXT[1::-1])
    locked.post("score", model="llama", given=prompt, input=" Tea.")
    for key, shares in (("second", False), ("first", True)):
        usage = Client(locked.port, key).post("completions", model="llama", prompt=prompt, max_tokens=1)["usage"]
        assert (usage["prompt_tokens_details"]["cached_tokens"] > 0) == shares


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "rebound.test:8000"}, 403),
        ({"host": "rebound.test", "origin": "http://rebound.test"}, 403),
        ({"host": "127.0.0.1.rebound.test"}, 403),
        ({"origin": "https://other.test"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "localhost:8000", "origin": "http://localhost:3000"}, 403),
        ({"host": "LOCALHOST:8000", "origin": "http://localhost:8000"}, 200),
        ({"host": "[::1]:8000"}, 200),
        ({"host": "models.test:8000"}, 200),
        ({"origin": "https://models.test"}, 200),
    ],
)
def test_other_sites_cannot_reach_it(limited, headers, status):
    """These names are only headers. Every request goes to the test's own port."""
    response = limited.http.post("/v1/embeddings", json={"model": "bert", "input": "Tea"}, headers=headers)
    assert response.status_code == status
    assert not [name for name in response.headers if name.startswith("access-control")]


def test_another_address_needs_a_key_or_a_choice():
    with pytest.raises(fourfold.InputError, match="--api-key"):
        bind(Settings(), "0.0.0.0", 0)
    for keys in ([""], ["two words"], "text"):
        with pytest.raises(fourfold.InputError):
            Settings(api_keys=keys)
    assert "secret" not in repr(Settings(api_keys=["secret"]))
    with bind(Settings(), port=0) as taken:
        taken.listen()
        assert taken.getsockname()[0] == "127.0.0.1"
        with pytest.raises(fourfold.Error, match="--port"):
            bind(Settings(), port=taken.getsockname()[1])


def test_a_schema_cannot_name_a_file(server, tmp_path):
    (path := tmp_path / "schema.json").write_text('{"type": "boolean"}')
    layout = {"type": "json_schema", "json_schema": {"schema": {"$ref": path.as_uri()}}}
    server.refusal("chat/completions", model="llama", messages=user("Hi"), response_format=layout)


def test_limits_are_refused_before_any_step(limited, models):
    long, steps = "tea " * 600, limited.metric("step_seconds_total")
    for route, code, body in [
        ("embeddings", "too_many_inputs", {"model": "bert", "input": ["a"] * 5}),
        ("rerank", "too_many_inputs", {"model": "ranker", "query": "a", "documents": [{"unchecked": 1}] * 5}),
        ("completions", "too_many_inputs", {"model": "llama", "prompt": ["a"] * 3, "n": 2}),
        ("chat/completions", "too_many_inputs", {"model": "llama", "messages": user("a") * 5}),
        ("classify", "too_many_inputs", {"model": "classes", "input": ["a", "b"], "labels": ["a", "b", "c"]}),
        ("embeddings", "too_many_tokens", {"model": "bert", "input": long}),
        ("tag", "too_many_tokens", {"model": "tags", "input": long}),
        ("rerank", "too_many_tokens", {"model": "ranker", "query": long[:600], "documents": ["a"] * 4}),
        ("answer", "too_many_tokens", {"model": "spans", "question": ["a"] * 4, "context": long[:600]}),
        ("summarize", "too_many_tokens", {"model": "t5", "input": ["a"] * 4, "max_tokens": 140}),
        ("completions", "too_many_tokens", {"model": "llama", "prompt": "a", "n": 2, "max_tokens": 300}),
    ]:
        assert limited.refusal(route, **body)["code"] == code
    assert limited.metric("step_seconds_total") == steps
    assert limited.post("embeddings", model="bert", input="tea " * 400)["data"]


def test_the_limit_on_tokens_is_exact(limited, models):
    count = len(models["bert"].checkpoint.tokenizer.encode("tea " * 125, special_tokens=False))
    assert count == 125 and limited.post("embeddings", model="bert", input=["tea " * 125] * 4)
    assert limited.refusal("embeddings", model="bert", input=["tea " * 125] * 3 + ["tea " * 126])["code"]


def test_checking_a_large_body_holds_up_nobody_else(server, monkeypatch):
    begun, done, validate = threading.Event(), threading.Event(), bodies.Tag.model_validate

    def slow(given):
        begun.set()
        assert done.wait(PATIENCE)
        return validate(given)

    monkeypatch.setattr(bodies.Tag, "model_validate", slow)
    large = server.send("tag", model="tags", input="Tea", user="a" * 100_000)
    assert begun.wait(PATIENCE) and server.post("embeddings", model="bert", input="Tea")
    done.set()
    assert read_all(large).startswith("HTTP/1.1 200")


def test_a_body_is_limited_in_size_and_in_time(limited, models):
    assert limited.refusal("embeddings", 413, model="bert", input="a" * 20_000)["code"] == "body_too_large"
    error_of(limited.http.post("/v1/embeddings", content=iter([b" " * 9_000] * 3), headers=JSON), 413)
    with serving(models, upload_seconds=0.2) as impatient:  # of its own: a slow machine's good requests would miss this
        for length, status in ((10**12, 413), (10, 408)):
            connection = socket.create_connection(("127.0.0.1", impatient.port))
            head = f"POST /v1/tag HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n"
            connection.sendall(head.encode())
            assert read_all(connection).startswith(f"HTTP/1.1 {status}")


def test_a_full_queue_refuses_at_once_and_only_for_its_model(limited, models):
    body = {"model": "llama", "prompt": "Tea", "max_tokens": 2}
    with Valve(models["llama"]):
        waiting = [limited.send("completions", **body) for _ in range(2)]
        until(lambda: limited.metric("requests_in_flight", model="llama") == 2)
        response = limited.http.post("/v1/completions", json=body)
        assert error_of(response, 429)["code"] == "queue_full" and response.headers["retry-after"]
        waiting.append(limited.send("embeddings", model="bert", input="Tea"))
        until(lambda: limited.metric("requests_in_flight", model="bert") == 1)
    assert all(read_all(each).startswith("HTTP/1.1 200") for each in waiting)
    assert limited.post("completions", **body)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"null",
        b"\xff\xfe\xfd",
        b"[" * 100_000,
        b'{"model": "llama", "prompt": "\\ud800"}',
        b'{"model": "\\ud800", "prompt": "a"}',
        b'{"model": "llama", "prompt": "a", "logit_bias": {"\\ud800": "\\ud800"}}',
        b'{"model": "llama", "prompt": "a", "\\ud800": 1}',
        b'{"model": "llama", "prompt": "a", "stop": "\\ud800"}',
        b'{"model": "llama", "prompt": "a", "temperature": NaN}',
        b'{"model": "llama", "prompt": "a", "temperature": 1' + b"0" * 400 + b"}",
        b'{"model": "llama", "prompt": "a", "seed": 1' + b"0" * 5000 + b"}",
        b'{"model": "llama", "prompt": [1' + b"0" * 30 + b"]}",
        b'{"model": "llama", "prompt": [true]}',
        b'{"model": "llama", "prompt": [[]]}',
    ],
    ids=lambda body: repr(body[:60]),
)
def test_a_malformed_body_is_a_400(server, body):
    error_of(server.http.post("/v1/completions", content=body, headers=JSON))


def test_other_mistakes_have_the_same_shape(server):
    body = json.dumps({"model": "bert", "input": "Tea"})
    assert "Content-Type" in error_of(server.http.post("/v1/embeddings", content=body))["message"]
    error_of(server.http.get("/v1/embeddings"), 405)
    error_of(server.http.get("/v2"), 404)
    message = server.refusal("chat/completions", model="llama", messages=["Hi"])["message"]
    assert message == "messages[0] must be an object."


def test_an_error_numbers_an_input_only_among_several(server):
    assert server.refusal("fill", model="bert", input=["[MASK]", "Tea"])["message"].startswith("Item 1: ")
    assert "Item" not in server.refusal("fill", model="bert", input="Tea")["message"]
    assert (
        "Item"
        not in server.refusal("chat/completions", model="llama", messages=user("a") * 2, max_tokens=9999)["message"]
    )


def test_every_body_is_described(server):
    document = server.http.get("/openapi.json").json()
    body = document["paths"]["/v1/tag"]["post"]["requestBody"]
    assert body["required"] and body["content"]["application/json"]["schema"] == {"$ref": "#/components/schemas/Tag"}
    assert document["components"]["schemas"]["Tag"]["required"] == ["input"]


def test_no_text_of_a_request_reaches_a_log_or_a_metric(models, caplog, monkeypatch):
    def fail(*arguments):
        raise ValueError(f"bad: {secret}")

    secret = "my-" + "private-words"
    caplog.set_level(logging.WARNING, "httpx2")  # the client's own
    caplog.set_level(logging.INFO)
    with serving(models, log_requests=True) as client:
        client.post("chat/completions", model="llama", messages=user(secret), max_tokens=1, user=secret)
        client.refusal("completions", 404, model=secret, prompt=secret)
        client.refusal("completions", model="llama", prompt=secret, top_k=secret)
        client.http.get(f"/{secret}?{secret}")
        monkeypatch.setattr(models["tags"].engine.backend, "run", fail)
        assert secret not in client.refusal("tag", 500, model="tags", input=secret)["message"]
        assert secret not in client.http.get("/metrics").text
    assert "200 /v1/chat/completions llama" in caplog.text and "ValueError" in caplog.text
    assert secret not in caplog.text


def test_models_share_one_budget_for_their_caches(tiny, llama_folder):
    sources = [f"a={llama_folder}", f"b={tiny('t5')}", str(tiny("bert"))]
    loaded = load_models(sources, threads=1, device="cpu", cache_memory="2MB", speculate="lookup")
    assert list(loaded) == ["a", "b", sources[2]]
    sizes = [loaded[name].engine.usage().page_limit * loaded[name].engine.backend.pages.page_bytes for name in "ab"]
    assert all(0.9e6 < size <= 1e6 for size in sizes)
    with pytest.raises(fourfold.InputError, match="Two models"):
        load_models([sources[0]] * 2)
