"""`fourfold attention`: what one token reads as a table, all the weights as JSON, or the interactive page."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import fourfold
from fourfold.bulk import Role
from fourfold.cli import options, terminal
from fourfold.cli.batches import BadRow
from fourfold.cli.inputs import Inputs
from fourfold.cli.options import Option, chosen, group, integer
from fourfold.errors import InputError

if TYPE_CHECKING:
    from fourfold.tasks.attention.result import Attention, Layer

HELP = (
    "See what each token reads, by layer and head.\n\n"
    "Prints what one token reads in every layer. --output writes an interactive page of all of them."
)
USAGE = "MODEL TEXT [--output page.html] [OPTIONS]"

_STRONGEST = 3
_MOST_IN_JSON = 20_000_000  # weights, of some 13 bytes each
_MOST_LAYERS = 2**16


def _layers(text: str) -> list[int]:
    ends = [[integer(end) for end in part.split("-", 1)] for part in text.split(",")]
    if not all(each[0] <= each[-1] <= _MOST_LAYERS for each in ends):
        raise ValueError(f"{text!r} must be numbers of layers, or ranges that rise, such as 0,4-7.")
    return [number for each in ends for number in range(each[0], each[-1] + 1)]


_GENERATION = tuple(option for option in options.GENERATION if option.name not in ("n", "logprobs"))
OPTIONS = (
    options.MODEL,
    Option("texts", "One text, of up to 4,096 tokens. Default: all of --input, or standard input.", form="arguments"),
    Option("target", "The continuation, or an encoder-decoder's output. To generate one, give --max-tokens."),
    Option("pair", "An encoder's second text."),
    Option("layers", "Only these, counted from 0, such as 0,4-7. A page of fewer holds more of each.", "LIST", _layers),
    Option("token", "The table's token: its position, or its text. Default: the last; an encoder's first.", "TOKEN"),
    Option("head", "The table's head. Default: the mean of all.", "N", integer),
    *options.SOURCE,
    *group(
        "Output",
        Option("output", "Write the page here.", "FILE.html", short="o"),
        Option("overwrite", "Replace the output even if it is not a page of ours.", form="flag"),
        Option("json", "Print the tokens and every weight as one JSON object.", form="flag"),
        *(option for option in options.PRINTING if option.name == "quiet"),
    ),
    *_GENERATION,
    *options.LOAD,
)


def run_attention(given: dict[str, Any]) -> int:
    from fourfold.pages import saving

    if "output" in given:
        saving.destination(given["output"], "overwrite" in given, [given.get("input")], saving.HTML)
    found = _attention(given)
    positions = _positions(found, given.get("token"))
    if "head" in given and given["head"] not in range(heads := min(layer.heads for layer in found.layers)):
        raise InputError(f"--head must be from 0 to {heads - 1}, not {given['head']}.")
    try:
        if "json" in given:
            _write_json(found)
        else:
            _write_tables(found, positions, given.get("head"))
    finally:  # either may fail, and must not take the other with it
        if "output" in given:
            found.save(given["output"], "overwrite" in given)
            terminal.log.info("The page is %s.", given["output"])
    return 0


def _attention(given: dict[str, Any]) -> Attention:
    """As `Model.attention`, but the model is loaded only if it has to write."""
    from fourfold.tasks.adapters import Adapters
    from fourfold.tasks.attention import attention
    from fourfold.tasks.loading import choose_threads, open_adapted

    text: str | tuple[str, str] = _text(given)
    checkpoint, adapter = open_adapted("The source", given["model"], given.get("adapter"))
    if "pair" in given:
        if (architecture := checkpoint.spec.architecture) != "encoder":
            raise InputError(f"--pair is for an encoder, and this is a {architecture} model. Use --target.")
        text = str(text), given["pair"]
    return attention(
        checkpoint,
        lambda: fourfold.load(given["model"], **chosen(options.LOAD, given)).engine,
        given.get("replay", "exact"),
        text,
        given.get("target"),
        given.get("layers"),
        choose_threads(given.get("threads")),
        Adapters(checkpoint, adapter).choose(None),
        chosen(_GENERATION, given),
    )


def _text(given: dict[str, Any]) -> str:
    inputs = Inputs([Role("text", ("text",))], given)
    if not inputs.arguments and "format" not in given and not inputs.file.has_columns:
        inputs = Inputs([Role("text", ("text",))], given | {"format": "document"})
    rows = inputs.rows()
    if (row := next(rows, None)) is None or next(rows, None):
        raise InputError("attention takes exactly one text. Put it in quotes, or give a file that holds just one.")
    if row.problem:
        raise BadRow(row)
    return inputs.texts([row])["text"][0]


def _positions(found: Attention, token: str | None) -> dict[str, int]:
    """The token's position, for each group of layers that runs on it."""
    positions = {}
    for layer in {layer.group: layer for layer in found.layers}.values():
        queries, count = found.sides(layer)[0], layer.queries
        if token is None:
            reads_ahead = layer.group == "encoder" and layer.sources[0].visibility.ahead != 0
            positions[layer.group] = 0 if reads_ahead else count - 1
        elif token.removeprefix("-").isdecimal() and len(token) < 9 and -count <= int(token) < count:
            positions[layer.group] = int(token) % count
        elif places := [at for at, text in enumerate(queries.texts) if token in (text.strip(), queries.names[at])]:
            positions[layer.group] = places[0]
    if not positions:
        raise InputError(f"--token {token!r} is no token or position of this text. --json lists the tokens.")
    return {name: positions[name] for name in ("encoder", "decoder", "cross") if name in positions}


def _write_tables(found: Attention, positions: dict[str, int], head: int | None) -> None:
    paragraphs = [_table(found, group, position, head) for group, position in positions.items()]
    if found.written.ids:
        paragraphs.append(f"Written: {''.join(found.written.texts).strip()}")
    terminal.write("\n\n".join(paragraphs) + "\n")


def _table(found: Attention, name: str, position: int, head: int | None) -> str:
    from fourfold.pages.tables import Table

    layers = [layer for layer in found.layers if layer.group == name]
    queries, keys = found.sides(layers[0])
    kinds = list(dict.fromkeys(kind for layer in layers if len(layer.sources) > 1 for kind in layer.names))

    def spelt(text: str) -> str:
        return repr(text.strip(" ") or text)[1:-1]

    def row(layer: Layer) -> list[str]:
        parts = layer.parts(range(position, position + 1))
        parts = {kind: part[:, 0].mean(0) if head is None else part[head, 0] for kind, part in parts.items()}
        weights = layer.by_token(parts)
        best = [at for at in (-weights).argsort(kind="stable")[:_STRONGEST] if weights[at]]
        cells = [f"{weights[at]:4.0%} {spelt(keys.texts[at])} ({at})" for at in best]
        shares = [f"{parts[kind].sum():.0%}" if kind in parts else "" for kind in kinds]
        return [f"layer {layer.number}", *cells, *[""] * (_STRONGEST - len(cells)), *shares]

    whose = "the mean of the heads" if head is None else f"head {head}"
    header = ["first", "second", "third", *kinds]
    aligns = name == "cross" and found.written.ids
    purpose = f" to write '{spelt(found.written.texts[position])}'" if aligns else ""
    note = f"What '{spelt(queries.texts[position])}' ({position}) reads most{purpose}, in {whose}."
    return Table(name.capitalize(), header, list(map(row, layers)), note, words=1 + _STRONGEST).text()


def _write_json(found: Attention) -> None:
    """A layer at a time, so that only one is ever held."""
    from fourfold.files.jsontext import to_json

    count = sum(layer.heads * layer.queries * layer.keys for layer in found.layers)
    if not (fits := count <= _MOST_IN_JSON):
        terminal.log.warning(
            "The %s weights are too many to print, so they are null. Choose fewer --layers, or use Python.",
            f"{count:,}",
        )
    names = ("model", "architecture", "tokens", "token_ids", "target_tokens", "prompt_tokens")
    opening = {name: getattr(found, name) for name in names} | {"written_tokens": found.written.names}
    terminal.write(f'{to_json(opening)[:-1]}, "layers": [')
    for index, layer in enumerate(found.layers):
        entry: dict[str, Any] = {name: getattr(layer, name) for name in ("group", "number", "heads")}
        entry["sources"] = layer.names
        entry["replayed"] = layer.replayed and [layer.replayed.start, layer.replayed.stop]
        parts = layer.parts() if fits else None
        entry["weights"] = parts and layer.by_token(parts)
        if len(layer.sources) > 1:
            entry["parts"] = parts
        terminal.write(", " * bool(index) + to_json(entry))
    terminal.write("]}\n")
