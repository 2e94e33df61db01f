"""Errors in OpenAI's shape."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from fourfold.errors import Error

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_OVER_CONTEXT = re.compile(r"this model's context|this model reads at most")
_UNION_MEMBER = re.compile(r"bool|constrained-\w+|[A-Z]\w*|.*\[.*")  # pydantic puts these among the names of fields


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


def from_validation(problems: Sequence[Mapping[str, Any]]) -> Refusal:
    """The first field's fault. Of the forms that a field may take, the one that fitted furthest explains it best."""
    first = problems[0]
    if first["type"] == "json_invalid":
        return Refusal(f"The body is not JSON: {first['ctx']['error']}, at character {first['loc'][1]}.")
    if len(first["loc"]) == 1 and first["type"] != "unsupported":
        return Refusal("The body must be a JSON object, sent with the header Content-Type: application/json.")
    places = [(_place(problem), problem) for problem in problems if problem["loc"][:2] == first["loc"][:2]]
    place, problem = max(places, key=lambda pair: len(pair[0]))
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in place)[1:]
    if problem["type"] == "unsupported":
        return Refusal(f"{param} is not supported. Leave it out.", param, code="unsupported_parameter")
    if problem["type"] == "missing":
        return Refusal(f"{param} is required.", param, code="missing_required_parameter")
    faults = dict.fromkeys(each["msg"].removeprefix("Input should be ") for at, each in places if at == place)
    joint = "must be" if problem["msg"].startswith("Input should be ") else "is not valid:"
    return Refusal(f"{param} {joint} {' or '.join(faults)}.", param, code="invalid_value")


def _place(problem: Mapping[str, Any]) -> list[str | int]:
    steps = [step for step in problem["loc"][1:] if isinstance(step, int) or not _UNION_MEMBER.fullmatch(step)]
    return [*steps, problem["ctx"]["name"]] if problem["type"] == "unsupported" else steps
