"""The ways in which models write tool calls."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

Schemas = Mapping[str, Mapping[str, Any]]  # each tool's parameters, by its name


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True)
class Dialect:
    opener: str  # "" where a reply is either calls or text, and only its first brace tells which
    closer: str  # "" where calls run to the end of the reply
    parse: Callable[[str, Schemas], Iterator[tuple[Any, Any]]]  # what lies between them, as names and arguments
    marks: tuple[str, ...] = ()  # other pieces of it that a tokenizer may count as special tokens
    arguments_key: str = "arguments"  # when a call is written as JSON
    lead: str = ""  # what makes such JSON the model's natural next words

    def read(self, text: str, schemas: Schemas) -> list[Call]:
        """No calls unless all of the text is well-formed calls to these tools. JSON is understood in any dialect."""
        text = text.strip()
        try:
            found = list((_json_calls if text.startswith(("{", "[")) else self.parse)(text, schemas))
            if all(isinstance(name, str) and name in schemas and isinstance(values, dict) for name, values in found):
                calls = [Call(name, json.dumps(values, ensure_ascii=False, allow_nan=False)) for name, values in found]
                "".join(call.arguments for call in calls).encode()  # JSON can spell half of a surrogate pair
                return calls
        except (ValueError, RecursionError):
            pass
        return []


_decode = json.JSONDecoder(strict=False).raw_decode  # models write real line breaks in strings
_BETWEEN = re.compile(r"[\s;,]*")


def _json_calls(text: str, schemas: Schemas) -> Iterator[tuple[Any, Any]]:
    """Objects with a name and arguments: one, several in a row, or a list of them."""
    place = 0
    while place < len(text):
        value, place = _decode(text, place)
        place = _BETWEEN.match(text, place).end()  # type: ignore[union-attr]
        for call in value if isinstance(value, list) else [value]:
            if not isinstance(call, dict) or call.keys() - {"name", "arguments", "parameters", "id", "type"}:
                raise ValueError
            values = call.get("arguments", call.get("parameters", {}))
            yield call.get("name"), json.loads(values) if isinstance(values, str) else values


def _each(pattern: str, text: str) -> Iterator[re.Match[str]]:
    """Matches that cover the whole text, but for white space."""
    compiled, place, text = re.compile(rf"\s*{pattern}", re.DOTALL), 0, text.rstrip()
    while place < len(text):
        if not (match := compiled.match(text, place)):
            raise ValueError
        yield match
        place = match.end()


def _mistral_calls(text: str, schemas: Schemas) -> Iterator[tuple[Any, Any]]:
    for match in _each(r"([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\](.*?)(?:\[TOOL_CALLS\]|\Z)", text):
        yield match[1], json.loads(match[2], strict=False)


def _deepseek_calls(text: str, schemas: Schemas) -> Iterator[tuple[Any, Any]]:
    """V3 names the kind of tool first and fences the arguments. V3.1 does neither."""
    pattern = r"<｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>(?=\w))?([\w.-]+)(?:<｜tool▁sep｜>|\s*```json)"
    for match in _each(pattern + r"(.*?)(?:```)?<｜tool▁call▁end｜>", text):
        yield match[1], json.loads(match[2], strict=False)


def _dsml_calls(text: str, schemas: Schemas) -> Iterator[tuple[Any, Any]]:
    parameter = r'<｜DSML｜ ?parameter name="([^"]*)" string="(true|false)">(.*?)</｜DSML｜ ?parameter>'
    for call in _each(r'<｜DSML｜ ?invoke name="([^"]*)">(.*?)</｜DSML｜ ?invoke>', text):
        found = (match.groups() for match in _each(parameter, call[2]))
        yield call[1], {name: value if is_text == "true" else json.loads(value) for name, is_text, value in found}


def _xml_calls(text: str, schemas: Schemas) -> Iterator[tuple[Any, Any]]:
    for call in _each(r"<function=([^>]*)>(.*?)</function>", text):
        properties = schemas.get(call[1], {}).get("properties")
        known = properties if isinstance(properties, dict) else {}
        found = (match.groups() for match in _each(r"<parameter=([^>]*)>\n?(.*?)\n?</parameter>", call[2]))
        yield call[1], {name: _typed(value, known.get(name)) for name, value in found}


def _typed(text: str, schema: Any) -> Any:
    """Bare text is a string wherever the schema allows one, so that a postcode does not become a number."""
    kinds = _types(schema)
    if "string" in kinds and not ("null" in kinds and text in ("null", "None")):
        return text
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text


def _types(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    if isinstance(options := schema.get("anyOf", schema.get("oneOf")), list):
        return [kind for option in options for kind in _types(option)]
    kind = schema.get("type")
    return kind if isinstance(kind, list) else [kind]


_GEMMA_QUOTE = '<|"|>'
_GEMMA_KEY = re.compile(r"([{,])\s*([^\s{}\[\],:\"][^{}\[\],:\"]*):")


def _gemma_calls(text: str, schemas: Schemas) -> Iterator[tuple[Any, Any]]:
    """JSON, but for bare keys, and a token of its own in place of quotes and escapes."""
    for call in _each(r"call:([\w.-]+)(\{.*)", text):
        pieces = call[2].split(_GEMMA_QUOTE)
        pieces[1::2] = map(json.dumps, pieces[1::2])
        pieces[::2] = (_GEMMA_KEY.sub(r'\1"\2":', piece).replace(":None", ":null") for piece in pieces[::2])
        yield call[1], json.loads("".join(pieces))


HERMES = Dialect("<tool_call>", "</tool_call>", _json_calls, lead="<tool_call>\n")
BARE = Dialect("", "", _json_calls, arguments_key="parameters")  # Llama 3

DIALECTS = (
    HERMES,
    Dialect("<tool_call>", "</tool_call>", _xml_calls),
    Dialect("[TOOL_CALLS]", "", _mistral_calls, ("[CALL_ID]", "[ARGS]")),
    Dialect("<|tool_call>", "<tool_call|>", _gemma_calls, (_GEMMA_QUOTE,)),
    Dialect(
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁calls▁end｜>",
        _deepseek_calls,
        ("<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"),
    ),
    *(
        Dialect(f"<｜DSML｜{name}>", f"</｜DSML｜{name}>", _dsml_calls, ("｜DSML｜",))
        for name in (" calls", "tool_calls", "function_calls")
    ),
    BARE,
)
