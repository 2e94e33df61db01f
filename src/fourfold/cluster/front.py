"""The one address of a replicated server. It keeps the gate, and passes each request on to a replica."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from hashlib import sha256
from types import SimpleNamespace
from typing import Any

import ray
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from ray import serve
from ray.exceptions import RayActorError
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import BackPressureError
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from fourfold.cluster.affinity import prefix_names
from fourfold.cluster.lease import take_lease
from fourfold.cluster.placement import place, portable
from fourfold.cluster.replicas import PrefixRouter, Replica
from fourfold.cluster.workers import ATTEMPTS
from fourfold.errors import Error
from fourfold.server import Settings
from fourfold.server.catalog import Adapters, by_name
from fourfold.server.gate import Gate
from fourfold.server.refusals import Refusal
from fourfold.server.responses import as_json
from fourfold.tasks.loading import open_adapted

log = logging.getLogger("fourfold.server")

_PASSED = ("type", "http_version", "method", "scheme", "path", "raw_path", "query_string")


@contextmanager
def replicated(
    sources: Iterable[str],
    replicas: int | None = None,
    settings: Settings | None = None,
    adapters: Adapters | None = None,
    **loading: Any,
) -> Iterator[ASGIApp]:
    """Deploy replicas of `fourfold.server`'s application on the connected cluster, and give one that fronts them.

    Ray Serve's own HTTP proxy is not used, so the replicas are reached only through the gate. They are removed on exit,
    and remove themselves if this process is killed.
    """
    settings, placement = settings or Settings(), place(replicas, loading)
    named = {name: portable(source) for name, source in by_name(sources).items()}
    for source in named.values():
        open_adapted("A model's source", source)
    # The cluster stores a deployment's arguments, so it is told only the keys' digests.
    digests = [sha256(key.encode()).hexdigest() for key in settings.api_keys]
    inner = replace(settings, api_keys=digests, log_requests=False)
    deployment = serve.deployment(
        Replica,
        num_replicas=placement.count,
        ray_actor_options=placement.resources,
        max_ongoing_requests=2 * settings.max_requests * len(named),  # a replica refuses the excess itself
        max_queued_requests=settings.max_requests,
        max_constructor_retry_count=1,
        request_router_config=RequestRouterConfig(request_router_class=PrefixRouter),
        logging_config={"enable_access_log": False, "log_level": "WARNING"},
    )
    folders = {name: (base, portable(folder)) for name, (base, folder) in (adapters or {}).items()}
    lease = take_lease()
    application = deployment.bind(named, placement.loading, inner, folders, lease)
    name = f"fourfold-{os.urandom(4).hex()}"
    log.info(
        "Starting replicas on the Ray cluster: %d, with %d threads each.", placement.count, placement.loading["threads"]
    )
    serve.start(proxy_location="Disabled")
    try:
        try:
            handle = serve.run(application, name=name, route_prefix=None)
        except RuntimeError as error:
            raise Error(f"The replicas did not start. Every node needs the models. {_last_line(error)}") from None
        yield Gate(_Front(handle), settings)
    finally:
        serve.delete(name)
        ray.kill(lease)


class _Front:
    def __init__(self, handle: Any) -> None:
        self._handle, self._respond = handle, handle.options(method_name="respond", stream=True)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        visit, body = scope["visit"], (await receive())["body"]
        if scope["path"] == "/health":
            visit.route = "/health"
            return await as_json({"status": "ok"})(scope, receive, send)
        headers = [pair for pair in scope["headers"] if pair[0] in (b"content-type", b"accept")]
        passed = {name: scope[name] for name in _PASSED}
        passed["headers"] = [*headers, (b"authorization", b"Bearer " + visit.key.hex().encode())]
        if (scope["method"], scope["path"]) == ("GET", "/metrics"):
            visit.route = "/metrics"
            return await Response(await self._metrics(passed), media_type=CONTENT_TYPE_LATEST)(scope, receive, send)
        names, begun = prefix_names(visit.key, body), False
        for _ in range(ATTEMPTS):
            response = self._respond.remote(names, passed, body)
            try:
                async for messages, tally in response:
                    visit.route, visit.model_name, visit.work.prompt_tokens, visit.work.written_tokens = tally
                    for message in messages:
                        begun = True
                        await send(message)
                return
            except BackPressureError:
                raise Refusal("No replica is free. Try again soon.", status=429, headers={"retry-after": "1"}) from None
            except RayActorError:
                if begun:  # else another replica can answer in its place
                    break
            except BaseException:
                with suppress(Exception):
                    response.cancel()
                raise
        raise Refusal("The replica stopped. Send the request again.", status=503, code="replica_stopped")

    async def _metrics(self, scope: Mapping[str, Any]) -> bytes:
        """Every living replica's, told apart by a label."""
        families: dict[str, Metric] = {}
        for answer in await self._handle.broadcast("metrics", scope).results_async(return_exceptions=True):
            replica, text = ("", b"") if isinstance(answer, BaseException) else answer
            for family in text_string_to_metric_families(text.decode()):
                merged = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                merged.samples += [each._replace(labels=each.labels | {"replica": replica}) for each in family.samples]
        return generate_latest(SimpleNamespace(collect=families.values))


def _last_line(error: Exception) -> str:
    return str(error).strip().splitlines()[-1]
