"""The page for trying each model. It is the same for every server, and asks its own for the list of models."""

from functools import cache

from fourfold.pages import shell


@cache
def page() -> str:
    body, style, script = (shell.asset(f"playground.{kind}") for kind in ("html", "css", "js"))
    return shell.document("fourfold", body, style=style, script=script, connects=True)
