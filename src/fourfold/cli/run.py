"""One task's command from end to end: inputs, the model, and results on the screen or in a file."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import fourfold
from fourfold.bulk import Result, Texts
from fourfold.cli import options, terminal
from fourfold.cli.batches import BadRow, finished
from fourfold.cli.inputs import Inputs, role_options
from fourfold.cli.options import Option, chosen
from fourfold.cli.tasks import Task
from fourfold.errors import Error, InputError
from fourfold.files.rows import Row

if TYPE_CHECKING:
    from fourfold.api import Model

SOME_ROWS_FAILED = 3

_TEXTS = Option("texts", "The inputs. With none and no --input, lines of standard input.", "TEXT", form="arguments")

log = logging.getLogger("fourfold")


def options_of(task: Task) -> tuple[Option, ...]:
    shared = (*options.SOURCE, *options.PRINTING, *options.BULK, *options.LOAD)
    shared += () if task.name == "logits" else options.CLUSTER
    return options.MODEL, _TEXTS, *role_options(task.work.roles), *task.options, *shared


def run_task(task: Task, given: dict[str, Any]) -> int:
    if "shard" in given and os.environ.get("RANK", "0") != "0":  # the input and the output are the first process's
        fourfold.load(given["model"], **chosen(options.LOAD, given))
    if task.name == "logits" and "tokenize" not in given and all(map(str.isdecimal, given.get("texts", [""]))):
        given["texts"] = [" ".join(given["texts"])]
    run = _Run(task, given)
    failed = run.to_file() if "output" in given else run.to_screen()
    if failed:
        log.warning("Rows with an error in place of a result: %s.", f"{failed:,}")
    return SOME_ROWS_FAILED if failed else 0


def _by_score(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: -row.result.get("score", float("-inf")))


class _Run:
    def __init__(self, task: Task, given: dict[str, Any]) -> None:
        self.task, self.given = task, given
        self.inputs = Inputs(task.work.roles, given)
        self.options = chosen(task.options, given)
        self.typed = not self.inputs.arguments and self.inputs.file.path is None and sys.stdin.isatty()
        self.ranked = task.name == "rerank" and "query" in self.inputs.fixed and "output" not in given
        self.best = self.options.pop("top_k", None) if task.name == "rerank" else None
        self.cut_short = 0
        if self.best and not self.ranked:
            raise InputError("--top-k prints the best documents for one query. With --output, every row is kept.")
        if "workers" in given and "ray" not in given:
            raise InputError("--workers are processes on a Ray cluster. Name it with --ray, or use --threads.")
        if "output" not in given and given.keys() & {"overwrite", "result_prefix"}:
            raise InputError("--overwrite and --result-prefix are about a file. Name it with --output.")

    def to_screen(self) -> int:
        from fourfold.cli import live

        streams = sys.stdout.isatty() and self.given.keys().isdisjoint({"json", "ray"})
        if self.task.name == "chat" and self.typed and "json" not in self.given and not self.inputs.file.has_columns:
            if "ray" in self.given:
                raise InputError("--ray shares out a file's rows, not a typed chat. Give --input, or leave it out.")
            live.converse(self._load(), self.task, **self.options)
            return 0
        model, rows = self._start()
        if streams and len(self.inputs.arguments) == 1 and live.can_stream(self.task, self.options):
            live.reply(model, self.task, self.inputs.arguments[0], **self.options)
            return 0
        failed, printed, ranking = 0, 0, list[Row]()
        with self._progress(0, bar=self.ranked or terminal.prints_to_file()) as advance:
            for batch in self._finished(model, rows, 0, advance):
                failed += sum(row.problem is not None for row in batch)
                if self.ranked:
                    ranking += batch
                    if self.best:
                        ranking = _by_score(ranking)[: self.best]
                else:
                    self._print(model, batch, printed)
                    printed += len(batch)
        self._print(model, _by_score(ranking), 0)
        self._report_cut_short()
        return failed

    def to_file(self) -> int:
        from fourfold.files.output import Output
        from fourfold.files.writers import open_writer, output_format

        path, prefix = self.given["output"], self.given.get("result_prefix", "")
        suffix = output_format(path, vectors=self.task.name == "embed")
        rereadable = bool(self.inputs.arguments) or self.inputs.file.rereadable
        with Output(path, "overwrite" in self.given, self.inputs.file.path) as output:
            model, rows = self._start()
            writer = open_writer(suffix, model.embed([]).shape[1] if suffix == ".npy" else 0)
            rows = output.begin(writer, self._identity(model), rows, self.inputs.rows if rereadable else None)
            try:
                with self._progress(output.rows, bar="json" not in self.given) as advance:
                    for batch in self._finished(model, rows, output.rows, advance):
                        output.write(batch, (*self.task.work.fields, "error"), prefix)
                        if "json" in self.given:
                            self._print(model, batch, 0)
                output.finish()
            except (Error, KeyboardInterrupt) as stop:
                if output.rows:
                    if isinstance(stop, InputError):
                        output.publish()
                    saved = f"The first {output.rows:,} rows are saved. Run the command again to go on from there"
                    bad_row = " once the row is put right, or with --keep-going" if isinstance(stop, BadRow) else ""
                    stop.add_note(f"{saved}{bad_row}.")
                raise
        self._report_cut_short()
        log.info("Wrote %s %s to %s.", f"{output.rows:,}", "row" if output.rows == 1 else "rows", path)
        return output.failed

    def _load(self) -> Model:
        from fourfold.tasks.abilities import require

        model = fourfold.load(self.given["model"], **chosen(options.LOAD, self.given))
        require(model.checkpoint, self.task.name)
        if self.task.name == "rerank":
            log.info("Each score is a %s.", model.rerank_scale)
        return model

    def _start(self) -> tuple[Model, Iterator[Row]]:
        """Reads a row first, so that a wrong file or column is reported before a model is downloaded."""
        rows = self.inputs.rows()
        if self.typed:
            model = self._load()
            log.info("Type one input a line, and Ctrl-D to end.")
            return model, rows
        first = list(islice(rows, 1))
        if not first:
            raise InputError(f"There is nothing to read: {self.inputs.file.name} has no rows.")
        if first[0].problem and "keep_going" not in self.given:
            raise BadRow(first[0])
        return self._load(), chain(first, rows)

    def _finished(
        self, model: Model, rows: Iterable[Row], done: int, advance: Callable[[int], None]
    ) -> Iterator[list[Row]]:
        size = 1 if self.typed else self.given.get("batch_size", self.task.work.batch_size)
        keep_going = "keep_going" in self.given
        with self._workers(model) as (run, at_once):
            for batch in finished(rows, lambda batch: run(self.inputs.texts(batch)), size, keep_going, at_once):
                for index, row in enumerate(batch, done):
                    if "index" in self.task.work.fields:
                        row.result = {"index": index} | row.result
                    self.cut_short += row.result.get("finish_reason") == "length"
                yield batch
                done += len(batch)
                advance(done)

    def _workers(self, model: Model) -> AbstractContextManager[tuple[Callable[[Texts], list[Result]], int]]:
        """What runs a batch, and how many it can take at once."""
        if "ray" not in self.given:
            return nullcontext((lambda texts: self.task.work.call(model, texts, **self.options), 1))
        from fourfold.cluster.workers import crew

        loading = chosen(options.LOAD, self.given)
        return crew(self.given["ray"], self.task.name, model, self.given.get("workers"), loading, self.options)

    def _progress(self, done: int, bar: bool) -> AbstractContextManager[Callable[[int], None]]:
        if self.typed or len(self.inputs.arguments) == 1:
            return nullcontext(lambda done: None)
        return terminal.progress(done, lambda: len(self.inputs.arguments) or self.inputs.file.estimate_rows(), bar)

    def _print(self, model: Model, rows: list[Row], before: int) -> None:
        if "json" in self.given:
            from fourfold.files.jsontext import to_json

            terminal.write("".join(to_json(row.result) + "\n" for row in rows))
            return
        for number, row in enumerate(rows, before):
            if row.problem:
                text = f"(error: {row.problem})"
            else:
                texts = {role: column[0] for role, column in self.inputs.texts([row]).items()}
                text = self.task.show(texts | row.result, model)
            terminal.write(("\n" if number and self.task.blocks else "") + text + "\n")

    def _report_cut_short(self) -> None:
        if self.cut_short and "max_tokens" not in self.given and "json" not in self.given:
            log.info("Outputs that reached the length limit: %s. --max-tokens sets it.", f"{self.cut_short:,}")

    def _identity(self, model: Model) -> dict[str, Any]:
        """Everything but the rows that decides the results, in terms that are the same in a later release."""
        adapter = model.adapters.default
        return {
            "command": self.task.name,
            "model": model.checkpoint.content,
            "adapter": adapter and adapter.content,
            "precision": model.precision,
            "kv": self.given.get("kv"),
            "replay": self.given.get("replay", "exact"),
            "result_prefix": self.given.get("result_prefix"),
            **self.inputs.identity,
            **self.options,
        }
