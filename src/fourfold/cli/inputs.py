"""Where a task's texts come from: arguments, options that hold for every input, and the columns of a file."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from fourfold.bulk import Role
from fourfold.cli.options import READING, Option, chosen
from fourfold.errors import InputError
from fourfold.files.readers import TEXT_COLUMN, InputFile
from fourfold.files.rows import Row, find_column, listed


def role_options(roles: Sequence[Role]) -> Iterator[Option]:
    for role in roles:
        if role.help:
            yield Option(role.name, role.help)
            yield Option(f"{role.name}_column", f"The column that holds each row's {role.name}.", "NAME")


class Inputs:
    def __init__(self, roles: Sequence[Role], given: dict[str, Any]) -> None:
        self.arguments: list[str] = list(given.get("texts", ()))
        if any("\udc80" <= character <= "\udcff" for text in self.arguments for character in text):
            raise InputError("A TEXT has bytes that are not text in this terminal's locale. Use a UTF-8 one.")
        path = given.get("input")
        self.file = InputFile(None if str(path) == "-" else path, **chosen(READING, given))
        self.fixed: dict[str, str] = {role.name: given[role.name] for role in roles if role.name in given}
        named = {role.name: given[key] for role in roles if (key := f"{role.name}_column") in given}
        if both := sorted(named.keys() & self.fixed.keys()):
            raise InputError(f"--{both[0]} and --{both[0]}-column each give the {both[0]}. Use one of them.")

        needed = [role for role in roles if role.columns and role.name not in self.fixed]
        if len(needed) == 2 and self.arguments and needed[0].name not in named:
            self.fixed[needed.pop(0).name] = self.arguments.pop(0)
        if not needed:  # the options hold the whole input
            if self.arguments or path:
                raise InputError(f"--{' and --'.join(self.fixed)} leave nothing to read. Leave one of them out.")
            needed = [roles[-1]]
            self.arguments = [self.fixed.pop(roles[-1].name)]
        if self.arguments and (path or chosen(READING, given)):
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
        self.columns: dict[str, str] = {} if self._tabular else {self.main.name: TEXT_COLUMN}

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
        # The first row to have a column settles its name, so that no later row is read from another by chance.
        wanted = self._wanted[role.name]
        column = self.columns.get(role.name) or find_column(wanted, row.columns)
        if column is None and self._any_lone_column and len(row.columns) == 1:
            column = next(iter(row.columns))
        if column is None or column not in row.columns:
            option = "--column" if role is self.main else f"--{role.name}-column"
            fix = f"Name one with {option}." if column is None else "Add it, or remove the row."
            return f"There is no column {column or wanted[0]!r}. This row has {listed(row.columns) or 'none'}. {fix}"
        self.columns[role.name] = column
        return role.problem(column, row.columns[column])
