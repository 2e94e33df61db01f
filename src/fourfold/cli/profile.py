"""`fourfold profile`: prefill and decode measured apart, and saved reports compared."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

from fourfold.cli import options, terminal
from fourfold.cli.check import given_texts
from fourfold.cli.options import Option, chosen, group
from fourfold.errors import InputError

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
    from fourfold.analysis.profiling import Profile, profile, views
    from fourfold.files.jsontext import to_json
    from fourfold.pages import shell

    output, overwrite = given.get("output"), "overwrite" in given
    for path in filter(None, (output, given.get("trace"))):
        shell.destination(path, overwrite, [given.get("input")])
    kind = None if output is None else shell.destination(output, overwrite).suffix.lower()
    if kind not in (None, ".json", ".html", ".htm"):
        raise InputError(f"The output is a report or a page, so {output} should end in .json or .html.")
    if output and "trace" in given and shell.destination(output, True) == shell.destination(given["trace"], True):
        raise InputError("--output and --trace name the same file. Give each its own.")
    baseline = Profile.load(given["baseline"]) if "baseline" in given else None
    measuring = chosen((*_WORKLOAD, _TRACE, *options.LOAD), given)
    if os.path.isfile(os.path.expanduser(given["model"])):
        report = Profile.load(given["model"])
        if unused := [*measuring, *chosen((_TEXTS, *options.SOURCE), given)]:
            raise InputError(f"{given['model']} is a saved report, so nothing is measured. Leave out {unused[0]}.")
    else:
        report = profile(given["model"], given_texts(given), overwrite=overwrite, **measuring)
    comparison = report.against(baseline) if baseline else None
    if "json" in given:
        shown = to_json(report.to_json() | ({"comparison": comparison.to_json()} if comparison else {}))
    else:
        shown = f"{report}\n\n{comparison}" if comparison else str(report)
    try:
        terminal.write(shown + "\n")
    finally:  # a closed pipe must not lose what was measured, and nor must a full disk
        if output and comparison and kind != ".json":
            shell.write(output, views.page(report, comparison.tables()), overwrite)
        elif output:
            report.save(output, overwrite)
    return 0
