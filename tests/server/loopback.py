"""A real server on a loopback port, and ways to hold or to script a model's steps."""

import json
import socket
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import httpx2
import numpy as np
import openai
from prometheus_client.parser import text_string_to_metric_families

from fourfold import Model
from fourfold.engine import Engine
from fourfold.server import Settings, bind, create_app
from fourfold.server.listen import server_for

PATIENCE = 60  # seconds before a test gives up. None waits this long unless it fails


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return value


def user(text):
    return [{"role": "user", "content": text}]


class Client:
    def __init__(self, port, key=None):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        headers = {"authorization": f"Bearer {key}"} if key else {}
        self.http = httpx2.Client(base_url=self.url, headers=headers, timeout=PATIENCE, trust_env=False, verify=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "-", max_retries=0, http_client=self.http)

    def post(self, route, **body):
        response = self.http.post(f"/v1/{route}", json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def refusal(self, route, status=400, **body):
        return error_of(self.http.post(f"/v1/{route}", json=body), status)

    def events(self, route, **body):
        *blocks, done, _ = self.http.post(f"/v1/{route}", json=body | {"stream": True}).text.split("\n\n")
        assert done == "data: [DONE]"
        return [json.loads(block.removeprefix("data: ")) for block in blocks]

    def send(self, route, **body):
        """A connection with a request on it, for the caller to read or to close."""
        data, connection = json.dumps(body).encode(), socket.create_connection(("127.0.0.1", self.port), PATIENCE)
        head = (
            f"POST /v1/{route} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nConnection: close\r\n"
        )
        connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
        return connection

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples if sample.name == f"fourfold_{name}")
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def error_of(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"} and error["message"]
    return error


def read_all(connection):
    with connection, connection.makefile("rb") as file:
        return file.read().decode()


@contextmanager
def serving(models, adapters=None, **settings):
    settings = Settings(**settings)
    server = server_for(create_app(models, settings, adapters), drain_seconds=1)
    with bind(settings, port=0) as listener:
        listener.listen()
        client = Client(listener.getsockname()[1], *settings.api_keys[:1])
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            until(lambda: server.started)
            yield client
        finally:
            client.http.close()
            server.should_exit = True
            thread.join(PATIENCE)


class Valve:
    """While it is open a model's steps are recorded, and each waits for `allow`. So do all other models' steps."""

    def __init__(self, model):
        self._backend, self._permits = model.engine.backend, threading.Semaphore(0)
        self.steps = []  # for each, the number of tokens in each sequence

    def __enter__(self):
        run = self._backend.run

        def held(program, batch, adapter=None):
            self.steps.append([len(span.tokens) for span in batch.spans])
            assert self._permits.acquire(timeout=PATIENCE)
            return run(program, batch, adapter)

        self._backend.run = held
        return self

    def allow(self, steps=10**6):
        self._permits.release(steps)

    def reach(self, step):
        """Let the steps before this one run, and wait until it has begun."""
        until(lambda: self.steps)
        if step > len(self.steps):
            self.allow(step - len(self.steps))
        until(lambda: len(self.steps) >= step)

    def __exit__(self, *exception):
        self.allow()
        del self._backend.run


class Parrot(Model):
    """A decoder that prefers to write `text` and then to end, whatever its prompt. It serves one request at a time."""

    def __init__(self, model, template=None, special=()):
        tokenizer, real = model.checkpoint.tokenizer, model.engine.backend
        words = type(tokenizer.backend).from_str(tokenizer.backend.to_str())
        words.add_special_tokens(list(special))
        tokenizer = replace(tokenizer, backend=words, chat_template=template or tokenizer.chat_template)
        backend = SimpleNamespace(**vars(real) | {"run": self._run})
        super().__init__(
            Engine(replace(model.checkpoint, tokenizer=tokenizer), backend), model.settings, model.adapters
        )
        self.text, self._prompt = "", []

    @property
    def prompt(self):
        return self.checkpoint.tokenizer.backend.decode(self._prompt, skip_special_tokens=False)

    def _run(self, program, batch, adapter=None):
        tokens = (
            self.checkpoint.tokenizer.encode(self.text, special_tokens=False) if type(self.text) is str else self.text
        )
        rows = np.zeros((len(batch.read), self.checkpoint.spec.vocabulary), np.float32)
        for span in batch.spans:
            if span.start == 0 or len(span.tokens) > 1:
                self._prompt = self._prompt[: span.start] + list(span.tokens)
        for row, span in zip(rows, batch.spans, strict=False):
            place = span.stop - len(self._prompt)
            row[tokens[place] if place < len(tokens) else self.checkpoint.generation["eos_token_id"]] = 30
        return rows
