"""A request's bytes as one of `bodies`, or else the reason why not."""

import asyncio
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError
from starlette.requests import Request

from fourfold.server.bodies import INPUTS, Body, input_count
from fourfold.server.refusals import Refusal
from fourfold.server.visit import Visit

_QUICK_BYTES = 2**15  # a larger body could hold up the event loop for milliseconds, or for seconds
_JSON_TYPE = re.compile(r"application/([^;]*\+)?json\s*(;.*)?", re.IGNORECASE)
_UNION_MEMBER = re.compile(r"bool|constrained-\w+|[A-Z]\w*|.*\[.*")  # pydantic puts these among the names of fields

# Where pydantic's own words do not follow "must be".
_FORMS = {
    "model_type": "an object",
    "too_short": "a list of {min_length} or more items",
    "too_long": "at most {max_length} items long",
    "string_too_long": "at most {max_length} characters long",
    "string_pattern_mismatch": "a string that matches {pattern}",
    "string_unicode": "valid Unicode (it has half of a surrogate pair)",
}


async def read_body(request: Request, kind: type[Body], visit: Visit) -> Body:
    # A page of another site can send any other type without asking first.
    if not _JSON_TYPE.fullmatch(request.headers.get("content-type", "")):
        raise Refusal("The body must be JSON, sent with the header Content-Type: application/json.")
    data = await request.body()
    return (
        _parse(data, kind, visit) if len(data) <= _QUICK_BYTES else await asyncio.to_thread(_parse, data, kind, visit)
    )


def _parse(data: bytes, kind: type[Body], visit: Visit) -> Body:
    try:
        given = json.loads(data)
    except json.JSONDecodeError as error:
        raise Refusal(f"The body is not JSON: {error.msg}, at character {error.pos}.") from None
    except (ValueError, RecursionError):
        raise Refusal("The body must be JSON in UTF-8, with no huge numbers and not nested too deeply.") from None
    if not isinstance(given, dict):
        raise Refusal("The body must be a JSON object.")
    for name in (*INPUTS, "messages"):  # before the work of checking each of them
        visit.limit_inputs(input_count(given.get(name)), name, f"items in {name}")
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        raise _explain(error.errors()) from None


def _explain(problems: Sequence[Mapping[str, Any]]) -> Refusal:
    """The first field's fault. Of the forms that a field may take, the one that fitted furthest explains it best."""
    places = [(_place(problem), problem) for problem in problems if problem["loc"][:1] == problems[0]["loc"][:1]]
    place, problem = max(places, key=lambda pair: len(pair[0]))
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in place)[1:]
    if problem["type"] == "unsupported":
        return Refusal(f"{param} is not supported. Leave it out.", param, code="unsupported_parameter")
    if problem["type"] == "missing":
        return Refusal(f"{param} is required.", param, code="missing_required_parameter")
    forms = dict.fromkeys(_form(each) for at, each in places if at == place)
    return Refusal(f"{param} must be {' or '.join(forms)}.", param, code="invalid_value")


def _form(problem: Mapping[str, Any]) -> str:
    """What the value should have been."""
    if form := _FORMS.get(problem["type"]):
        return form.format_map(problem.get("ctx", {}))
    return problem["msg"].removeprefix("Input should be ")


def _place(problem: Mapping[str, Any]) -> list[str | int]:
    steps = [step for step in problem["loc"] if isinstance(step, int) or not _UNION_MEMBER.fullmatch(step)]
    return [*steps, problem["ctx"]["name"]] if problem["type"] == "unsupported" else steps
