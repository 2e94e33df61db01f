"""Errors in OpenAI's shape."""

import re
from collections.abc import Mapping
from typing import Any

from fourfold.errors import Error

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_OVER_CONTEXT = re.compile(r"this model's context|this model reads at most")


class Refusal(Error):
    """A request that is answered with an error status."""

    def __init__(
        self,
        reason: str,
        param: str | None = None,
        *,
        status: int = 400,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(reason)
        self.param, self.status, self.code, self.headers = param, status, code, headers

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        message = self.reason.encode(errors="backslashreplace").decode()  # it may quote half a surrogate pair
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}


def from_library(error: Error, source: str, name: str) -> Refusal:
    """The library names a model by its source, which may be a path that clients have no need to know."""
    message = re.sub(rf"(?<!\S){re.escape(source)}(?=,? )", lambda _: name, str(error), count=1)
    option = re.match(r"([a-z_]+) (?:must|cannot|is not|\()", error.reason)
    code = "context_length_exceeded" if _OVER_CONTEXT.search(message) else None
    return Refusal(message, option[1] if option else None, code=code)
