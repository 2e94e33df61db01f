"""Servers as child processes on a loopback port, and the lightest of clients for them."""

import asyncio
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

_START_SECONDS = 600  # a first start packs weights and compiles kernels


def fourfold_command(*arguments: object) -> list[object]:
    return [sys.executable, "-m", "fourfold", "serve", *arguments, "--quiet"]


@contextmanager
def running(command: list[object], **streams: Any) -> Iterator[int]:
    """Gives the port, once /health answers on it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    process = subprocess.Popen([*map(str, command), "--host", "127.0.0.1", "--port", str(port)], **streams)
    try:
        deadline = time.monotonic() + _START_SECONDS
        while not _is_healthy(port):
            if process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"The server did not start: {' '.join(map(str, command))}")
            time.sleep(0.1)
        yield port
    finally:
        process.terminate()
        process.wait()


def _is_healthy(port: int) -> bool:
    with suppress(OSError, IndexError):
        return asyncio.run(request(port, "/health"))[0] == 200
    return False


async def request(port: int, path: str, body: Any = None) -> tuple[int, bytes]:
    """The status and the whole body. Cancelling this closes the connection."""
    data = b"" if body is None else body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"{'GET' if body is None else 'POST'} {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(head.encode() + data)
        headers, _, rest = (await reader.read()).partition(b"\r\n\r\n")
    finally:
        writer.close()
    if b"transfer-encoding: chunked" in headers.lower():
        rest = b"".join(rest.split(b"\r\n")[1::2])  # events end their lines without a carriage return
    return int(headers.split()[1]), rest


def events_of(body: bytes) -> list[dict[str, Any]]:
    return [json.loads(block[len("data: ") :]) for block in body.split(b"\n\n") if block.startswith(b"data: {")]
