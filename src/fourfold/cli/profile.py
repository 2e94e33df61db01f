"""`fourfold profile`: prefill and decode measured apart, and saved reports compared."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fourfold.cli import options, terminal
from fourfold.cli.check import given_texts
from fourfold.cli.options import Option, chosen, group
from fourfold.errors import InputError

if TYPE_CHECKING:
    from fourfold.analysis.profiling import Profile

HELP = (
    "Measure prefill and decode apart.\n\n"
    "Reports each phase's speed, work and time by op beside this machine's limits, and the latency of tokens."
)
_TEXTS = Option("texts", "Your own prompts. Default: a built-in text.", "TEXT", form="arguments")
_WORKLOAD = (
    Option("prompt_tokens", "The length of the built-in prompt. Default: 512, or what fits.", "N", options.count),
    Option("max_tokens", "New tokens for each prompt. Default: 32.", "N", options.count),
    Option("batch", "Prompts that are submitted together. Default: 1.", "N", options.count),
    Option("repeats", "Times that the prompts are run. Default: enough for five batches.", "N", options.count),
)
_TRACE = Option("trace", "Write a trace of the last batch, for ui.perfetto.dev.", "FILE.json", panel="Output")
OPTIONS = (
    replace(options.MODEL, help="A Hugging Face name or a folder; or a saved report, to show it again."),
    _TEXTS,
    *_WORKLOAD,
    *options.SOURCE,
    *options.PRINTING,
    *group(
        "Output",
        Option("output", "Save the report as .json, or as an .html page.", "FILE", short="o"),
        Option("baseline", "Compare with a saved report.", "FILE.json"),
        _TRACE,
        Option("overwrite", "Replace files that exist.", form="flag"),
    ),
    *options.LOAD,
)


def run_profile(given: dict[str, Any]) -> int:
    from fourfold.analysis.profiling import Profile, profile
    from fourfold.pages.saving import Unsaved

    _check_outputs(given)
    baseline = Profile.load(given["baseline"]) if "baseline" in given else None
    measuring, path = chosen((*_WORKLOAD, _TRACE, *options.LOAD), given), os.path.expanduser(given["model"])
    if os.path.isfile(path) or (path.endswith(".json") and not os.path.isdir(path)):
        report = Profile.load(given["model"])
        if unused := [*measuring, *chosen((_TEXTS, *options.SOURCE), given)]:
            raise InputError(f"{given['model']} is a saved report, so nothing is measured. Leave out {unused[0]}.")
    else:
        try:
            report = profile(given["model"], given_texts(given), overwrite="overwrite" in given, **measuring)
        except Unsaved as error:  # the trace
            _deliver(error.result, baseline, given)
            raise
    _deliver(report, baseline, given)
    return 0


def _check_outputs(given: dict[str, Any]) -> None:
    from fourfold.pages.saving import HTML, destination

    overwrite, prompts, files = "overwrite" in given, given.get("input"), []
    if "output" in given:  # it may replace the baseline, which is read first
        files.append(destination(given["output"], overwrite, [prompts], (".json", *HTML)))
    if "trace" in given:
        files.append(destination(given["trace"], overwrite, [prompts, given.get("baseline")]))
    if len(set(files)) < len(files):
        raise InputError("--output and --trace name the same file. Give each its own.")


def _deliver(report: Profile, baseline: Profile | None, given: dict[str, Any]) -> None:
    from fourfold.analysis.profiling import views
    from fourfold.files.jsontext import to_json
    from fourfold.pages import saving

    comparison = report.against(baseline) if baseline else None
    if "json" in given:
        shown = to_json(report.to_json() | ({"comparison": comparison.to_json()} if comparison else {}))
    else:
        shown = f"{report}\n\n{comparison}" if comparison else str(report)
    output, overwrite = given.get("output"), "overwrite" in given
    try:
        terminal.write(shown + "\n")
    finally:  # either may fail, and must not take the other with it
        if output and comparison and saving.is_page(output):
            saving.write(output, views.page(report, comparison.tables()), overwrite)
        elif output:
            report.save(output, overwrite)
