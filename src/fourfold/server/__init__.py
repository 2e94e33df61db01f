"""One HTTP server for every architecture: OpenAI's routes, and routes for the tasks that it has none for."""

from importlib.util import find_spec

from fourfold.errors import Error

if _missing := [name for name in ("fastapi", "prometheus_client", "uvicorn") if find_spec(name) is None]:
    raise Error(f"The server needs {', '.join(_missing)}. Install them with: pip install 'fourfold[server]'")

from fourfold.server.app import create_app
from fourfold.server.catalog import load_models
from fourfold.server.listen import DRAIN_SECONDS, bind, serve
from fourfold.server.settings import Settings

__all__ = ["DRAIN_SECONDS", "Settings", "bind", "create_app", "load_models", "serve"]
