"""Chat templates. They come with a checkpoint, so they run in Jinja's sandbox and see only plain data."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, meta, nodes
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError

from fourfold.errors import CheckpointError, InputError


def render(template: str, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
    defaults = {"tools": None, "documents": None, "add_generation_prompt": True}
    try:
        data = json.loads(json.dumps({**defaults, **variables, "messages": messages}))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"Messages and template_options may hold only what JSON can: {error}") from None
    try:
        return _compile(template).render(data)
    except (SecurityError, jinja2.TemplateSyntaxError) as error:
        raise CheckpointError(f"The checkpoint's chat template is unsafe or damaged: {error}") from None
    except Exception as error:  # a template is a program, and can raise anything
        raise InputError(f"The checkpoint's chat template refused this conversation: {error}") from None


def variables_of(template: str) -> frozenset[str]:
    """The names that a template reads from outside."""
    try:
        return frozenset(meta.find_undeclared_variables(_environment().parse(template)))
    except jinja2.TemplateSyntaxError:  # which `render` explains
        return frozenset()


class _GenerationBlock(ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    return _environment().from_string(source)


def _environment() -> jinja2.Environment:
    extensions = [_GenerationBlock, ext.loopcontrols]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda layout: datetime.now().strftime(layout))
    return environment
