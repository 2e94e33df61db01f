"""What every request passes through: the key, the browser checks, the body's limit, and a watch on the client."""

import asyncio
import hmac
import logging
import re
import traceback
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from ipaddress import ip_address
from time import perf_counter

from starlette.datastructures import Headers
from starlette.responses import HTMLResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fourfold.errors import Error
from fourfold.server.page import page
from fourfold.server.refusals import Refusal, from_library
from fourfold.server.responses import EVENT_STREAM, events, refused
from fourfold.server.settings import Settings
from fourfold.server.visit import Visit

CLIENT_LEFT = 499  # nginx's status for it. It is counted, never sent
_PARTING_SECONDS = 2

log = logging.getLogger("fourfold.server")

_HOST = re.compile(r"(?:\[(.*)\]|([^:]*))(?::\d*)?", re.DOTALL)
_HEADERS = [
    (b"cache-control", b"no-store"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
    (b"x-frame-options", b"DENY"),
]


class _ClientLeft(Exception):
    pass


class _Outgoing:
    """Passes a response on, and knows how far it has got."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.status = 0
        self.streams = self.complete = False

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status, self.streams = message["status"], (b"content-type", EVENT_STREAM) in message["headers"]
            message["headers"] = [*message["headers"], *(each for each in _HEADERS if each not in message["headers"])]
        elif not message.get("more_body"):
            self.complete = True
        await self._send(message)


class Gate:
    """ASGI middleware. A route finds its `Visit` in the scope, and is cancelled if the client leaves."""

    def __init__(self, app: ASGIApp, settings: Settings, record: Callable[[Visit, int], None] | None = None) -> None:
        self.app, self.settings, self._record = app, settings, record
        self._keys = [sha256(key.encode()).digest() for key in settings.api_keys]
        self._hosts = {host.lower() for host in settings.allowed_hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        visit = scope["visit"] = Visit(self.settings)
        reply, headers = _Outgoing(send), Headers(scope=scope)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        refusal = None
        try:
            if path != "/health":
                visit.key = self._check_key(headers)
                self._check_site(headers)
            await self._attend(scope, await self._body(headers, receive), receive, reply)
        except _ClientLeft:
            reply.status = CLIENT_LEFT
        except (Exception, asyncio.CancelledError) as error:
            refusal = _explain(error, visit)
        finally:
            visit.leave()
        if "route" in scope:
            visit.route = scope["route"].path
        self._report(visit, refusal.status if refusal else reply.status)
        if refusal is None or reply.complete:
            return
        with suppress(TimeoutError):  # a client who has stopped reading must not keep the server from ending
            async with asyncio.timeout(_PARTING_SECONDS if refusal.code == "shutting_down" else None):
                if reply.streams:
                    await send({"type": "http.response.body", "body": events([refusal.body()])})
                elif refusal.status == 401 and path == "/" and "text/html" in headers.get("accept", ""):
                    # A browser cannot send a key until it has the page, which holds nothing about this server.
                    await HTMLResponse(page(), 401, refusal.headers)(scope, receive, reply.send)
                elif not reply.status:
                    await refused(refusal)(scope, receive, reply.send)

    def _report(self, visit: Visit, status: int) -> None:
        if self._record:
            self._record(visit, status)
        if self.settings.log_requests:
            names, work = f"{visit.route or '-'} {visit.model_name or '-'}", visit.work
            tokens = f"{work.prompt_tokens} tokens in, {work.written_tokens} out"
            log.info("%d %s: %s, %.0f ms", status, names, tokens, 1e3 * (perf_counter() - visit.arrived))

    def _check_key(self, headers: Headers) -> bytes:
        if not self._keys:
            return b""
        scheme, _, given = headers.get("authorization", "").partition(" ")
        digest = sha256(given.strip().encode()).digest()
        if scheme.lower() == "bearer" and any(hmac.compare_digest(digest, key) for key in self._keys):
            return digest
        reason = f"The API key is {'wrong' if given else 'missing'}. Send it in the header Authorization: Bearer KEY."
        raise Refusal(reason, status=401, code="invalid_api_key", headers={"www-authenticate": "Bearer"})

    def _check_site(self, headers: Headers) -> None:
        """Any web page can send requests to this machine, under its own origin or by pointing its name here."""
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        name = _name(host)
        if not self._keys and not _cannot_be_rebound(name) and self._hosts.isdisjoint((name, "*")):
            reason = f"This server does not go by the name {name!r:.200}. Start it with --allow-host, or with a key."
            raise Refusal(reason, status=403, code="host_not_allowed")
        site = host if origin is None else origin.lower().partition("://")[2]
        if site != host and _name(site) not in self._hosts - {"*"}:
            raise Refusal("Pages from other origins may not call this server.", status=403, code="origin_not_allowed")

    async def _body(self, headers: Headers, receive: Receive) -> bytes:
        most, seconds = self.settings.max_body_bytes, self.settings.upload_seconds
        body, stated = bytearray(), int(headers.get("content-length", 0))
        try:
            async with asyncio.timeout(seconds):
                while max(stated, len(body)) <= most:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise _ClientLeft
                    body += message.get("body", b"")
                    if not message.get("more_body") and len(body) <= most:
                        return bytes(body)
        except TimeoutError:
            reason = f"The body did not arrive within {seconds:g} seconds."
            raise Refusal(reason, status=408, headers={"connection": "close"}) from None
        reason = f"The body is over this server's limit of {most} bytes. Send several smaller requests."
        raise Refusal(reason, status=413, code="body_too_large")

    async def _attend(self, scope: Scope, body: bytes, receive: Receive, reply: _Outgoing) -> None:
        unread: asyncio.Queue[Message] = asyncio.Queue()
        unread.put_nowait({"type": "http.request", "body": body})
        patience = asyncio.timeout(None)

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            if not reply.complete:
                patience.reschedule(0)

        watcher = asyncio.create_task(watch())
        try:
            async with patience:
                await self.app(scope, unread.get, reply.send)
        except TimeoutError:
            if patience.expired():
                raise _ClientLeft from None
            raise
        finally:
            watcher.cancel()


def _explain(error: BaseException, visit: Visit) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, Error) and visit.entered:
        return from_library(error, visit.served.model.checkpoint.source, visit.served.desk.name)
    if isinstance(error, asyncio.CancelledError):
        return Refusal("The server is shutting down. Send the request again.", status=503, code="shutting_down")
    cause = error.__cause__ or error
    # Without the exception's message, which may quote a prompt.
    log.error("A request failed with %s:\n%s", type(cause).__name__, "".join(traceback.format_tb(cause.__traceback__)))
    return Refusal(f"The server failed with {type(cause).__name__}. Its log says where.", status=500)


def _name(host: str) -> str:
    match = _HOST.fullmatch(host)
    return (match[1] or match[2] or "") if match else ""


def _cannot_be_rebound(name: str) -> bool:
    try:
        return name == "localhost" or bool(ip_address(name))
    except ValueError:
        return False
