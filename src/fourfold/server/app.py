"""The ASGI application: which route does what."""

from collections.abc import Awaitable, Callable, Coroutine, Mapping
from functools import partial
from typing import Any

from fastapi import FastAPI, Request
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import HTMLResponse, Response

from fourfold import __version__
from fourfold.api import Model
from fourfold.errors import Error
from fourfold.server import bodies, tasks
from fourfold.server.catalog import Adapters, Catalog
from fourfold.server.chat import ChatReply
from fourfold.server.completions import CompletionReply
from fourfold.server.gate import Gate
from fourfold.server.metrics import Metrics
from fourfold.server.page import page
from fourfold.server.parsing import read_body
from fourfold.server.refusals import Refusal
from fourfold.server.responses import as_json, refused
from fourfold.server.settings import Settings
from fourfold.server.visit import Visit

Handler = Callable[[Visit, Any], Awaitable[Response]]


def _threaded(task: Callable[[Visit, Any], Response]) -> Handler:
    return lambda visit, body: visit.call(task, visit, body)


_ROUTES: dict[str, tuple[type[bodies.Body], Handler]] = {
    "/v1/chat/completions": (bodies.Chat, ChatReply.respond),
    "/v1/completions": (bodies.Completion, CompletionReply.respond),
    "/v1/embeddings": (bodies.Embed, _threaded(tasks.embed)),
    "/v1/rerank": (bodies.Rerank, _threaded(tasks.rerank)),
    "/v2/rerank": (bodies.Rerank, _threaded(tasks.rerank)),  # where Cohere's newer client sends the same
    "/v1/classify": (bodies.Classify, _threaded(tasks.classify)),
    "/v1/tag": (bodies.Tag, _threaded(tasks.tag)),
    "/v1/answer": (bodies.Answer, _threaded(tasks.answer)),
    "/v1/fill": (bodies.Fill, _threaded(tasks.fill)),
    "/v1/translate": (bodies.Translate, _threaded(tasks.translate)),
    "/v1/summarize": (bodies.Summarize, _threaded(tasks.summarize)),
    "/v1/score": (bodies.Score, _threaded(tasks.score)),
}


def create_app(
    models: Mapping[str, Model], settings: Settings | None = None, adapters: Adapters | None = None
) -> FastAPI:
    """Serve loaded models by name. `adapters` gives further names, each a model's name and a LoRA folder.

    From now on one background thread runs the models' steps. They can still be called as a library.
    """
    settings = settings or Settings()
    catalog = Catalog(models, adapters or {}, settings)
    metrics = Metrics(catalog)
    app = FastAPI(
        title="fourfold",
        version=__version__,
        docs_url=None,  # those pages load scripts from other sites
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False},  # which could record what a request held
        exception_handlers={HTTPException: _no_route},
        responses={"4XX": {"description": "An error in OpenAI's shape."}},
    )
    app.add_middleware(Gate, settings=settings, record=metrics.record)
    for path, (kind, handler) in _ROUTES.items():
        endpoint = _endpoint(catalog, kind, handler)
        app.router.add_api_route(path, endpoint, methods=["POST"], name=kind.__name__, route_class_override=_RawRoute)

    @app.get("/v1/models")
    async def list_models() -> Response:
        return as_json({"object": "list", "data": [catalog.describe(served) for served in catalog.names.values()]})

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        return as_json(catalog.describe(catalog.find(name)))

    @app.get("/health")
    async def health() -> Response:
        return as_json({"status": "ok"})

    @app.get("/metrics", response_class=Response)
    async def scrape() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def home() -> Response:
        return HTMLResponse(page())

    return app


class _RawRoute(APIRoute):
    """Its endpoint reads the body itself. FastAPI would do so on the event loop, where a large one stalls everyone."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        return partial(self.endpoint, described=None)


def _endpoint(catalog: Catalog, kind: type[bodies.Body], handler: Handler) -> Callable[..., Awaitable[Response]]:
    async def endpoint(request: Request, described: Any) -> Response:
        visit: Visit = request.scope["visit"]
        body = await read_body(request, kind, visit)
        visit.enter(catalog.find(body.model), body.cache_salt)
        try:
            return await handler(visit, body)
        except Error as error:
            if not body.has_several_inputs():
                error.index = None
            raise

    endpoint.__annotations__["described"] = kind  # for /openapi.json
    return endpoint


async def _no_route(request: Request, error: HTTPException) -> Response:
    reasons = {404: "There is no such route. /openapi.json lists them.", 405: "This route does not take that method."}
    reason = reasons.get(error.status_code, error.detail)
    return refused(Refusal(reason, status=error.status_code, headers=error.headers))
