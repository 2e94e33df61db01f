"""The socket, and uvicorn on it until a signal says to drain."""

import gc
import logging
import signal
import socket
from ipaddress import ip_address

import uvicorn
from starlette.types import ASGIApp

from fourfold.errors import Error, InputError
from fourfold.server.settings import Settings

log = logging.getLogger("fourfold.server")

DRAIN_SECONDS = 30
_KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep theirs, so that they never reuse one as it closes


def bind(settings: Settings, host: str = "127.0.0.1", port: int = 8000, no_auth: bool = False) -> socket.socket:
    """Claim an address, before the slow work of loading. It takes no connection until `serve`."""
    if not 0 <= port <= 65535:
        raise InputError(f"The port must be from 0 (any free one) to 65535, not {port}.")
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise InputError(f"The host {host!r} is not an address of this machine: {error}.") from None
    if not ip_address(address[0]).is_loopback and not settings.api_keys and not no_auth:
        raise InputError(
            f"On {host}, other machines could use this server. Give it a key with --api-key or FOURFOLD_API_KEY, "
            "or pass --no-auth to let anyone in."
        )
    listener = socket.socket(family, kind, protocol)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise _cannot_listen(host, port, error) from None
    return listener


def _cannot_listen(host: str, port: int, error: OSError) -> Error:
    return Error(f"Cannot listen on {host} port {port}: {error.strerror}. Change --port or --host.")


class _Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if running := len(self.server_state.tasks):
            seconds = self.config.timeout_graceful_shutdown
            log.info("Stopping. Requests in progress (%d) have %d seconds. Ctrl-C ends them now.", running, seconds)
        await super().shutdown(sockets)


def server_for(app: ASGIApp, drain_seconds: int = DRAIN_SECONDS) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        http="h11",  # httptools sets no limit on headers
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=drain_seconds,
    )
    return _Server(config)


def serve(app: ASGIApp, listener: socket.socket, drain_seconds: int = DRAIN_SECONDS) -> None:
    """From the main thread. SIGTERM or Ctrl-C closes the socket, and lets requests finish for `drain_seconds`."""
    host, port = listener.getsockname()[:2]
    try:
        listener.listen()
    except OSError as error:
        raise _cannot_listen(host, port, error) from None
    server = server_for(app, drain_seconds)
    gc.freeze()  # a full collection of all that was loaded would stall every stream
    # uvicorn raises the signal again once it has drained, which would make a clean stop look like a kill.
    previous = signal.signal(signal.SIGTERM, server.handle_exit)
    try:
        log.info("Serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)
        server.run([listener])
    finally:
        signal.signal(signal.SIGTERM, previous)
