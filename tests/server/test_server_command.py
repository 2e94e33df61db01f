"""`fourfold serve` as a process."""

import asyncio
import os
import re
import signal
import socket
import subprocess
import sys

import pytest
from loopback import PATIENCE, Client, error_of, read_all, until

from fourfold.cli import main
from fourfold.server import Settings, gate
from fourfold.server.responses import EVENT_STREAM


@pytest.fixture
def start(models, llama_folder):
    processes = []

    def run(*arguments, **environment):
        command = [sys.executable, "-m", "fourfold", "serve", f"m={llama_folder}", "--port", "0", "--threads", "1"]
        process = subprocess.Popen(
            [*command, "--device", "cpu", *arguments], stderr=subprocess.PIPE, text=True, env=os.environ | environment
        )
        processes.append(process)
        line = next(line for line in process.stderr if line.startswith(("Serving", "Error", "Traceback")))
        return process, int(re.fullmatch(r"Serving on http://127\.0\.0\.1:(\d+)\n", line)[1])

    yield run
    for process in processes:
        process.kill()
        process.communicate()


def refuses_connections(port):
    try:
        socket.create_connection(("127.0.0.1", port)).close()
    except ConnectionError:
        return True


def test_sigterm_lets_requests_finish(start):
    process, port = start()
    client, body = Client(port), {"prompt": "Tea", "max_tokens": 1500, "ignore_eos": True, "n": 2}
    connections = [client.send("completions", **body), client.send("completions", stream=True, **body)]
    assert connections[1].recv(12) == b"HTTP/1.1 200"
    until(lambda: client.metric("requests_in_flight") + client.metric("requests_total", route="/v1/completions") == 2)
    process.send_signal(signal.SIGTERM)
    whole, streamed = map(read_all, connections)
    assert '"completion_tokens":3000' in whole and "data: [DONE]" in streamed
    assert process.wait(PATIENCE) == 0 and "Traceback" not in process.stderr.read()
    assert refuses_connections(port)


def test_what_outlasts_the_drain_is_told_so(start):
    process, port = start("--drain-seconds", "1", "--max-request-tokens", "10000000", FOURFOLD_API_KEY="one,two")
    error_of(Client(port).http.get("/v1/models"), 401)
    client, body = Client(port, "two"), {"prompt": ["Tea"] * 2000, "max_tokens": 2000, "ignore_eos": True}
    with client.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
        process.send_signal(signal.SIGTERM)
        assert '"code":"shutting_down"' in response.read().decode().splitlines()[-2]
    assert process.wait(PATIENCE) == 0 and "Traceback" not in process.stderr.read()


def test_a_client_who_has_stopped_reading_does_not_hold_up_the_end(monkeypatch):
    monkeypatch.setattr(gate, "_PARTING_SECONDS", 0)

    async def stream(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", EVENT_STREAM)]})
        await send({"type": "http.response.body", "body": b"data: 1\n\n", "more_body": True})

    async def cancel_once():
        incoming, unread = asyncio.Queue(), asyncio.Queue(1)
        incoming.put_nowait({"type": "http.request"})
        scope = {"type": "http", "path": "/", "headers": []}
        request = asyncio.create_task(gate.Gate(stream, Settings())(scope, incoming.get, unread.put))
        while unread.empty():
            await asyncio.sleep(0)
        request.cancel()
        return (await asyncio.wait([request], timeout=PATIENCE))[0] == {request}

    assert asyncio.run(cancel_once())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "at least one model"),
        (["m", "--host", "0.0.0.0"], "--no-auth"),
        (["m", "--api-key", ""], "An API key must be"),
        (["m", "--port", "70000"], "to 65535"),
        (["a=m", "b=m", "--adapter", "poet=folder"], "--adapter a:NAME=folder"),
        (["m", "--adapter", "poet=a", "--adapter", "poet=b"], "a name of its own"),
    ],
)
def test_bad_options_are_refused_before_loading(capsys, monkeypatch, arguments, words):
    monkeypatch.delenv("FOURFOLD_API_KEY", raising=False)
    assert main(["serve", *arguments]) == 1
    assert words in capsys.readouterr().err


def test_without_the_extra_it_says_what_to_install():
    code = "import sys; sys.modules['fastapi'] = None; from fourfold.cli import main; sys.exit(main(['serve', 'm']))"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 1 and "pip install 'fourfold[server]'" in result.stderr
