"""What every page shares: one style, data that stays data, a policy that allows no network, and safe writing."""

from __future__ import annotations

import base64
import hashlib
import os
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from fourfold.errors import Error, InputError
from fourfold.files.jsontext import to_json

_OPENING = '<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><meta name="generator" content="fourfold">\n'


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
        f'{_OPENING}<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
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


def framed(page: str, height: int) -> str:
    """For a notebook: in a frame of its own, the page and the notebook cannot reach each other."""
    look = f"width:100%;height:{height}px;border:0;resize:vertical"
    return f'<iframe title="fourfold" sandbox="allow-scripts" style="{look}" srcdoc="{escape(page)}"></iframe>'


def destination(path: str | os.PathLike[str], overwrite: bool = False, inputs: Iterable[object] = ()) -> Path:
    """Where a page may be written; ask before slow work. Without `overwrite`, only one of our pages is replaced."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InputError(f"The output must be a file's name, such as page.html, not {path!r}.")
    try:
        found = Path(os.path.realpath(os.path.expanduser(path)))
        if not found.parent.is_dir() or not os.access(found.parent, os.W_OK):
            raise InputError(f"Cannot write {path}: {found.parent} is not a folder that can be written to.")
        if found.exists() and not found.is_file():
            raise InputError(f"The output must be an ordinary file, and {path} is not. Give a name such as page.html.")
        read = (os.path.expanduser(each) for each in inputs if isinstance(each, str | os.PathLike))
        if found.exists() and any(os.path.exists(each) and found.samefile(each) for each in read):
            raise InputError(f"{path} is an input, which is never overwritten. Choose another --output.")
        if found.exists() and not overwrite:
            with found.open("rb") as file:
                if file.read(len(_OPENING)) not in (b"", _OPENING.encode()):
                    raise InputError(f"{path} exists. Pass --overwrite to replace it, or choose another --output.")
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror}. Choose another --output.") from error
    return found


def write(path: str | os.PathLike[str], page: str, overwrite: bool = False) -> Path:
    """The file is whole or as it was, whenever this is stopped."""
    found = destination(path, overwrite)
    draft = found.with_name(f".{os.urandom(8).hex()}.fourfold-draft")
    try:
        with draft.open("xb") as file:
            file.write(page.encode(errors="replace"))  # a file's name may hold a lone surrogate
            file.flush()
            os.fsync(file.fileno())
        draft.replace(found)
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror}. Free some space, or choose another --output.") from error
    finally:
        draft.unlink(missing_ok=True)
    return found
