"""The ASGI application: which route does what."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import HTMLResponse, Response

from fourfold import __version__
from fourfold.api import Model
from fourfold.server import bodies, tasks
from fourfold.server.catalog import Adapters, Catalog
from fourfold.server.chat import ChatReply
from fourfold.server.completions import CompletionReply
from fourfold.server.gate import Gate
from fourfold.server.metrics import Metrics
from fourfold.server.page import page
from fourfold.server.refusals import Refusal, from_validation
from fourfold.server.responses import as_json, refused
from fourfold.server.settings import Settings
from fourfold.server.visit import Visit

Handler = Callable[[Visit, Any], Awaitable[Response]]


def _threaded(task: Callable[[Visit, Any], Any]) -> Handler:
    return lambda visit, body: visit.call(lambda: as_json(task(visit, body)))


_ROUTES: dict[str, tuple[type[bodies.Body], Handler]] = {
    "/v1/chat/completions": (bodies.Chat, ChatReply.respond),
    "/v1/completions": (bodies.Completion, CompletionReply.respond),
    "/v1/embeddings": (bodies.Embed, _threaded(tasks.embed)),
    "/v1/rerank": (bodies.Rerank, _threaded(tasks.rerank)),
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
        exception_handlers={HTTPException: _no_route, RequestValidationError: _invalid},
        responses={"4XX": {"description": "An error in OpenAI's shape."}},
    )
    app.add_middleware(Gate, settings=settings, record=metrics.record)
    for path, (kind, handler) in _ROUTES.items():
        app.post(path, name=kind.__name__)(_endpoint(catalog, kind, handler))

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


def _endpoint(catalog: Catalog, kind: type[bodies.Body], handler: Handler) -> Callable[..., Awaitable[Response]]:
    async def endpoint(request: Request, body: Any) -> Response:
        visit: Visit = request.scope["visit"]
        visit.enter(catalog.find(body.model), body.cache_salt)
        return await handler(visit, body)

    endpoint.__annotations__["body"] = kind
    return endpoint


async def _no_route(request: Request, error: HTTPException) -> Response:
    reasons = {
        400: "The body is not JSON that can be read. It must be UTF-8, and not nested too deeply.",
        404: "There is no such route. /openapi.json lists them.",
        405: "This route does not take that method.",
    }
    reason = reasons.get(error.status_code, error.detail)
    return refused(Refusal(reason, status=error.status_code, headers=error.headers))


async def _invalid(request: Request, error: RequestValidationError) -> Response:
    return refused(from_validation(error.errors()))
