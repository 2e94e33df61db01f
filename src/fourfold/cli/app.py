"""The commands, assembled for Typer from the tables of tasks and options."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import typer
from typer.core import TyperCommand

import fourfold
from fourfold.cli import attention, check, compare, convert, profile, run, serve, terminal, train
from fourfold.cli import inspect as inspection
from fourfold.cli.options import Option
from fourfold.cli.tasks import TASKS

# With no default, --help would go through Typer's conversion, which `Parsed` explains.
_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 110, "default_map": {"help": False}}


@dataclass(frozen=True)
class Command:
    help: str
    options: Sequence[Option]
    run: Callable[[dict[str, Any]], int]  # takes the options that were given, and returns the exit status
    usage: str = "MODEL [TEXT]... [OPTIONS]"


COMMANDS = {
    **{name: Command(task.help, run.options_of(task), partial(run.run_task, task)) for name, task in TASKS.items()},
    "check": Command(check.HELP, check.OPTIONS, check.run_check),
    "inspect": Command(inspection.HELP, inspection.OPTIONS, inspection.run_inspect, inspection.USAGE),
    "profile": Command(profile.HELP, profile.OPTIONS, profile.run_profile),
    "train": Command(train.HELP, train.OPTIONS, train.run_train, train.USAGE),
    "convert": Command(convert.HELP, convert.OPTIONS, convert.run_convert, convert.USAGE),
    "attention": Command(attention.HELP, attention.OPTIONS, attention.run_attention, attention.USAGE),
    "compare": Command(compare.HELP, compare.OPTIONS, compare.run_compare, compare.USAGE),
    "serve": Command(serve.HELP, serve.OPTIONS, serve.run_serve, serve.USAGE),
}


def dispatch(arguments: list[str]) -> int:
    if arguments == ["--version"]:
        terminal.write(f"fourfold {fourfold.__version__}\n")
        return 0
    app = typer.Typer(
        help="Run Hugging Face checkpoints of every transformer architecture.",
        epilog="fourfold COMMAND --help lists a command's options, and fourfold --version names the release.",
        add_completion=False,
        no_args_is_help=True,
        rich_markup_mode=None,  # plain help is quicker, and never shortens an option's name to fit
        context_settings=_SETTINGS,
    )
    app.callback()(lambda: None)  # a group, even with one command in it
    pending: list[Callable[[], int]] = []
    # Building a command takes milliseconds, so build only the one that is named.
    for name in arguments[:1] if arguments and arguments[0] in COMMANDS else COMMANDS:
        _add(app, name, COMMANDS[name], pending)
    try:
        typer.main.get_command(app).main(arguments, prog_name="fourfold")
    except SystemExit as exit:
        if exit.code or not pending:  # help was shown, or a usage error
            return int(exit.code or 0)
    return pending[0]()


def _add(app: typer.Typer, name: str, command: Command, pending: list[Callable[[], int]]) -> None:
    by_name = {option.name: option for option in command.options}

    class Parsed(TyperCommand):
        """Converts values by our table. Typer's own conversion imports pydantic, which takes 0.1 s of every start."""

        def __init__(self, *args: Any, **settings: Any) -> None:
            super().__init__(*args, **settings)
            for parameter in self.params:
                parameter.process_value = partial(_convert, by_name[str(parameter.name)])  # type: ignore[method-assign]

        def collect_usage_pieces(self, context: Any) -> list[str]:
            return [command.usage]

        def format_options(self, context: Any, formatter: Any) -> None:
            for panel, group in groupby(command.options, lambda option: option.panel):
                with formatter.section(panel):
                    formatter.write_dl([(option.usage, option.help) for option in group])

    def accept(**values: Any) -> None:
        given = {key: value for key, value in values.items() if value is not None}
        if given.get("quiet"):
            terminal.be_quiet()
        pending.append(partial(command.run, given))  # run outside Typer, which would hide Ctrl-C and a closed pipe

    accept.__signature__ = inspect.Signature([_parameter(option) for option in command.options])  # type: ignore[attr-defined]
    accept.__annotations__ = {}
    app.command(name, cls=Parsed, help=command.help, context_settings=_SETTINGS)(accept)


def _parameter(option: Option) -> inspect.Parameter:
    if option.form in ("argument", "arguments"):
        declared = typer.Argument(... if option.form == "argument" else None)
    else:
        declared = typer.Option(None, *option.spellings)
    kind = {"flag": bool, "switch": bool, "repeated": list[str], "arguments": list[str]}.get(option.form, str)
    return inspect.Parameter(option.name, inspect.Parameter.KEYWORD_ONLY, default=declared, annotation=kind)


def _convert(option: Option, context: Any, value: Any) -> Any:
    try:
        if isinstance(value, str):
            return option.parse(value)
        if isinstance(value, list | tuple):
            return [option.parse(item) for item in value] or None
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    if option.form == "argument":
        context.fail(f"Missing argument {option.metavar}. {option.help}")
    return value if isinstance(value, bool) and (value or option.form == "switch") else None
