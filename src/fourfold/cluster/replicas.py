"""The server's application as a Ray Serve deployment, and the router that chooses among its replicas."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from typing import Any

from ray import serve
from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica
from starlette.types import Message, Scope

from fourfold.cluster.affinity import Affinity
from fourfold.cluster.lease import when_it_ends
from fourfold.server import Settings, create_app, load_models
from fourfold.server.catalog import Adapters

Tally = tuple[str, str, int, int]  # for the front's log: the route, the model, and tokens read and written


class Replica:
    def __init__(
        self, sources: Mapping[str, str], loading: Mapping[str, Any], settings: Settings, adapters: Adapters, lease: Any
    ) -> None:
        application = serve.get_replica_context().app_name
        when_it_ends(lease, lambda: serve.delete(application))  # or it would hold its cores for ever
        self._app = create_app(load_models(sources, **loading), settings, adapters)

    async def respond(
        self, names: list[bytes], scope: Scope, body: bytes
    ) -> AsyncIterator[tuple[list[Message], Tally]]:
        """The response's ASGI messages, as many at a time as are ready. `names` is for the router."""
        incoming, outgoing = asyncio.Queue[Message](), asyncio.Queue[Message | None]()
        incoming.put_nowait({"type": "http.request", "body": body})
        work = asyncio.ensure_future(self._app(scope, incoming.get, outgoing.put))
        work.add_done_callback(lambda _: outgoing.put_nowait(None))
        try:
            while True:
                ready = [await outgoing.get(), *(outgoing.get_nowait() for _ in range(outgoing.qsize()))]
                visit = scope["visit"]
                tally = visit.route, visit.model_name, visit.work.prompt_tokens, visit.work.written_tokens
                yield [message for message in ready if message], tally
                if ready[-1] is None:
                    break
            work.result()
        finally:
            incoming.put_nowait({"type": "http.disconnect"})  # if the call was cancelled, this frees its work

    async def metrics(self, scope: Scope) -> tuple[str, bytes]:
        parts = [message.get("body", b"") async for sent, _ in self.respond([], scope, b"") for message in sent]
        return serve.get_replica_context().replica_id.unique_id, b"".join(parts)


class PrefixRouter(RequestRouter):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._affinity = Affinity()
        self._taken: set[tuple[ReplicaID, str]] = set()  # a request that a replica turned down is completed too

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        replicas: dict[Any, RunningReplica] = {replica.replica_id: replica for replica in candidate_replicas}
        if pending_request:
            pending_request.routing_context.should_backoff = True
        return [
            [replicas[each]]
            for each in self._affinity.rank(replicas, pending_request.args[0] if pending_request else ())
        ]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: object) -> None:
        self._taken.add((replica_id, pending_request.metadata.internal_request_id))
        self._affinity.started(replica_id, pending_request.args[0])

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        if (replica_id, internal_request_id) in self._taken:
            self._taken.remove((replica_id, internal_request_id))
            self._affinity.ended(replica_id)
