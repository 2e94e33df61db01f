"""Where a task's texts come from: arguments, options that hold for every input, and the columns of a file."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from fourfold.bulk import Role
from fourfold.cli.options import READING, Option, chosen
from fourfold.errors import InputError
from fourfold.files.readers import TEXT_COLUMN, InputFile
from fourfold.files.rows import Row, find_column, listed

_UNDECODED = re.compile("[\udc80-\udcff]")  # how Python keeps an argument's bytes that do not decode

log = logging.getLogger("fourfold")


def role_options(roles: Sequence[Role]) -> Iterator[Option]:
    for role in roles:
        if role.help:
            yield Option(role.name, role.help)
            yield Option(f"{role.name}_column", f"The column that holds each row's {role.name}.", "NAME")


class Inputs:
    def __init__(self, roles: Sequence[Role], given: dict[str, Any]) -> None:
        self.arguments = _arguments(given.get("texts", ()))
        path, reading = given.get("input"), chosen(READING, given)
        self.file = InputFile(None if str(path) == "-" else path, **reading)
        self.fixed: dict[str, str] = {role.name: given[role.name] for role in roles if role.name in given}
        named = {role.name: given[key] for role in roles if (key := f"{role.name}_column") in given}
        if both := sorted(named.keys() & self.fixed.keys()):
            raise InputError(f"--{both[0]} and --{both[0]}-column each give the {both[0]}. Use one of them.")

        needed = self._roles_to_read(roles, named, has_file=path is not None)
        if self.arguments and (path or reading):
            raise InputError("There are TEXT arguments, and also options for reading a file. Give one or the other.")
        self.main = needed[-1]
        if "column" in given and named.setdefault(self.main.name, given["column"]) != given["column"]:
            raise InputError(f"--column and --{self.main.name}-column each give the {self.main.name}. Use one of them.")

        self._roles = [role for role in roles if role in needed or role.name in named]
        self._tabular = not self.arguments and self.file.has_columns
        if not self._tabular and named:
            raise InputError("Plain text has no columns. Give a table with --input, or pass --format csv or jsonl.")
        if not self._tabular and len(needed) == 2:
            first = needed[0].name
            raise InputError(f"There is no {first}. Give it as the first TEXT, with --{first}, or in a table's column.")
        self._wanted = {role.name: (named[role.name],) if role.name in named else role.columns for role in self._roles}
        self._any_lone_column = not named and len(self._roles) == 1
        self._guessed = False  # whether a column was taken only because its row had no other
        self.columns: dict[str, str] = {} if self._tabular else {self.main.name: TEXT_COLUMN}

    def _roles_to_read(self, roles: Sequence[Role], named: Collection[str], has_file: bool) -> list[Role]:
        """The texts that each input must bring. Of two, the first argument is the one for all."""
        needed = [role for role in roles if role.columns and role.name not in self.fixed]
        if len(needed) == 2 and self.arguments and needed[0].name not in named:
            self.fixed[needed.pop(0).name] = self.arguments.pop(0)
        if needed:
            return needed
        if self.arguments or has_file:
            raise InputError(f"--{' and --'.join(self.fixed)} leave nothing to read. Leave one of them out.")
        self.arguments = [self.fixed.pop(roles[-1].name)]  # the options hold the whole input
        return [roles[-1]]

    @property
    def identity(self) -> dict[str, Any]:
        """What decides which texts a row gives."""
        return {"column": self._wanted, **self.fixed}

    def rows(self) -> Iterator[Row]:
        for number, text in enumerate(self.arguments, 1):
            yield Row(f"Text {number}" if len(self.arguments) > 1 else "", {TEXT_COLUMN: text})
        if not self.arguments:
            for row in self.file.rows(list(self._wanted.values())):
                if self._tabular and not row.problem:
                    row.problem = next(filter(None, (self._problem(role, row) for role in self._roles)), None)
                yield row

    def texts(self, rows: Sequence[Row]) -> dict[str, list[Any]]:
        """By role, one for each row."""
        read = {role: [row.columns[column] for row in rows] for role, column in self.columns.items()}
        return read | {role: [text] * len(rows) for role, text in self.fixed.items()}

    def _problem(self, role: Role, row: Row) -> str | None:
        if (column := self._column(role, row)) in row.columns:
            return role.problem(column, row.columns[column])
        option = "--column" if role is self.main else f"--{role.name}-column"
        fix = "Add it, or remove the row." if role.name in self.columns else f"Name one with {option}."
        return f"There is no column {column!r}. This row has {listed(row.columns) or 'none'}. {fix}"

    def _column(self, role: Role, row: Row) -> str:
        """The first row to have a column settles its name, so that no later row is read from another by chance."""
        wanted, settled = self._wanted[role.name], self.columns.get(role.name)
        if settled is not None:
            if self._guessed and (better := find_column(wanted, row.columns)):
                raise InputError(
                    f"{row.place} has a column {better!r}, but the rows before it had none and were read from "
                    f"{settled!r}. Name the right one with --column."
                )
            return settled
        column = find_column(wanted, row.columns)
        if column is None and self._any_lone_column and len(row.columns) == 1:
            [(lone, value)] = row.columns.items()
            if role.problem(lone, value) is None:
                column, self._guessed = lone, True
        return wanted[0] if column is None else self.columns.setdefault(role.name, column)


def _arguments(texts: Sequence[str]) -> list[str]:
    if any(_UNDECODED.search(text) for text in texts):
        raise InputError("A TEXT has bytes that are not text in this terminal's locale. Use a UTF-8 one.")
    if name := next((text for text in texts if "." in text and os.path.isfile(text)), None):
        log.info("%s is taken as the text itself. To read the file of that name, pass it as --input.", name)
    return list(texts)
