"""A task as a stage of a Ray Data pipeline."""

import os
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import ray.data

from fourfold.bulk import WORK, Role, attempt
from fourfold.cluster.placement import place, portable, portable_options
from fourfold.cluster.workers import Worker
from fourfold.errors import InputError
from fourfold.files.output import result_names
from fourfold.files.parquet import column_of
from fourfold.files.rows import Row, find_column, listed
from fourfold.tasks import arguments
from fourfold.tasks.abilities import require
from fourfold.tasks.loading import open_adapted


def map_task(
    dataset: ray.data.Dataset,
    task: str,
    model: str | os.PathLike[str],
    *,
    columns: str | Mapping[str, str] | None = None,
    load: Mapping[str, Any] | None = None,
    workers: int | None = None,
    batch_size: int | None = None,
    keep_going: bool = False,
    **options: Any,
) -> ray.data.Dataset:
    """The dataset with each row's result in further columns, named as the command line's fields are.

    Args:
        task: embed, classify, fill, rerank, tag, answer, generate, chat, translate, summarize or score.
        model: A Hugging Face name, or a folder that every node has.
        columns: The column of the text, or of each text, as {"question": "q", "context": "passage"}.
        load: The options of `fourfold.load`. Each worker takes `threads` cores, and a GPU if `device` is "cuda".
        workers: By default as many as fit, less one core for reading and writing.
        keep_going: Give a bad row a reason in the column "error". Otherwise it fails the job.
        options: The task's own.
    """
    work = WORK[arguments.choice("task", task, tuple(WORK))]
    checkpoint = open_adapted("The model", model)[0]
    require(checkpoint, task)
    present = dataset.columns() or []
    read = _columns(work.roles, columns, present)
    fields = [
        name for name in work.fields if name != "index" and (name != "generations" or options.get("n") not in (None, 1))
    ]
    names = result_names(present, (*fields, *["error"] * arguments.flag("keep_going", keep_going)))
    placement = place(workers, load or {}, spare_cores=1)
    return dataset.map_batches(
        _Stage,
        batch_size=arguments.count("batch_size", work.batch_size if batch_size is None else batch_size),
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(size=placement.count),
        fn_constructor_args=(
            task,
            portable(model),
            checkpoint.fingerprint,
            placement.loading,
            portable_options(options),
        ),
        fn_args=(read, names),
        udf_modifying_row_count=False,
        **placement.resources,
    )


def _columns(roles: tuple[Role, ...], given: str | Mapping[str, str] | None, present: list[str]) -> dict[str, str]:
    needed = [role.name for role in roles if role.columns]
    named = {needed[-1]: given} if isinstance(given, str) else dict(given or {})
    if unknown := named.keys() - {role.name for role in roles}:
        raise InputError(f"This task reads {listed(role.name for role in roles)}, not {listed(unknown)}.")
    found = {}
    for role in roles:
        if wanted := [named[role.name]] if role.name in named else role.columns:
            if (column := find_column(wanted, present)) is None:
                raise InputError(f"There is no column {wanted[0]!r}, only {listed(present)}. Name one with columns.")
            found[role.name] = column
    return found


class _Stage(Worker):
    def __call__(self, table: pa.Table, read: dict[str, str], names: dict[str, str]) -> pa.Table:
        cells = zip(*(table[column].to_pylist() for column in read.values()), strict=True)
        rows = [Row("", dict(zip(read, values, strict=True))) for values in cells]
        for row in rows:
            for role in self.work.roles:
                if role.name in read:
                    row.problem = row.problem or role.problem(read[role.name], row.columns[role.name])
        keep_going = "error" in names
        attempt(rows, lambda part: self.run({role: [row.columns[role] for row in part] for role in read}), keep_going)
        for row in rows:
            if row.problem and not keep_going:
                raise InputError(f"The row {row.columns!r:.80}: {row.problem} Or pass keep_going=True.")
        for field, name in names.items():
            if field == "error":
                table = table.append_column(name, pa.array([row.problem for row in rows], pa.string()))
            else:
                table = table.append_column(name, column_of([row.result.get(field) for row in rows]))
        return table
