"""What every page shares: one style, data that stays data, and a policy that allows no network."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from fourfold.files.jsontext import to_json

OPENING = '<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><meta name="generator" content="fourfold">\n'


def asset(name: str) -> str:
    """A style sheet or a script that lies beside this file."""
    return Path(__file__).with_name(name).read_text("utf-8")


def document(
    title: str, body: str, *, style: str = "", script: str = "", data: object = None, connects: bool = False
) -> str:
    """A whole page. `title` is text; `body`, `style` and `script` are our own markup and code.

    `script` is the only code that the browser will run, and finds `data` as the constant DATA. With `connects` it may
    call the server that the page came from.
    """
    policy = "default-src 'none'; base-uri 'none'; form-action 'none'; img-src data:; style-src 'unsafe-inline'"
    policy += "; connect-src 'self'" * connects
    if script:
        code = f'"use strict";\nconst DATA = JSON.parse(document.getElementById("data").textContent);\n{script}'
        policy += f"; script-src 'sha256-{base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()}'"
        inert = to_json(data).replace("<", "\\u003c")  # so that nothing in it can end the element, or open a comment
        body += f'\n<script type="application/json" id="data">{inert}</script>\n<script>{code}</script>'
    return (
        f'{OPENING}<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">\n'
        f"<title>{escape(title)}</title>\n<style>\n{asset('shell.css')}{style}</style></head>\n"
        f"<body>\n{body}\n</body></html>\n"
    )


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """Every cell is text. The first column names a row, and the others are set as figures."""

    def row(tag: str, cells: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>\n"

    body = "".join(row("td", cells) for cells in rows)
    return f'<div class="scrolls"><table><thead>{row("th", header)}</thead><tbody>{body}</tbody></table></div>'


def framed(page: str) -> str:
    """For a notebook: in a frame of its own, the page and the notebook cannot reach each other."""
    look = "width:100%;height:860px;border:0;resize:vertical"
    return f'<iframe title="fourfold" sandbox="allow-scripts" style="{look}" srcdoc="{escape(page)}"></iframe>'
