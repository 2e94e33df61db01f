"""JSON bodies, whole or as server-sent events."""

from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from fourfold.server.refusals import Refusal

Json = dict[str, Any]

EVENT_STREAM = b"text/event-stream; charset=utf-8"
DONE = b"data: [DONE]\n\n"


def encode(value: Any) -> bytes:
    """In ASCII, because many clients also end a line at characters such as U+2028."""
    return to_json(value, ensure_ascii=True, inf_nan_mode="null")


def events(values: Iterable[Any]) -> bytes:
    return b"".join([b"data: %b\n\n" % encode(value) for value in values])


def as_json(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode(value), status, headers, "application/json")


def as_list(head: Json, data: Iterable[Json]) -> Response:
    """`head` with one more field, `data`. Its items are encoded singly, since no other thread runs during that."""
    body = b'%b,"data":[%b]}' % (encode(head)[:-1], b",".join([encode(item) for item in data]))
    return Response(body, media_type="application/json")


def refused(refusal: Refusal) -> Response:
    return as_json(refusal.body(), refusal.status, refusal.headers)


class EventStream(Response):
    """Starlette's streaming response without its task group: the gate already watches for the client to leave."""

    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks, self.background = chunks, None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [(b"content-type", EVENT_STREAM), (b"x-accel-buffering", b"no")]  # or nginx would hold events back
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        async for chunk in self._chunks:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body", "body": DONE})
