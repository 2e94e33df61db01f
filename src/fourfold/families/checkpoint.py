"""A checkpoint as the rest of the package sees it."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from fourfold import storage
from fourfold.errors import CheckpointError
from fourfold.families import files, hub, sentence
from fourfold.families.sentence import Pipeline
from fourfold.families.tokenizer import Tokenizer, parse_tokenizer
from fourfold.spec import ModelSpec, Precision, from_json

if TYPE_CHECKING:
    from torch import Tensor

    from fourfold.families.mapped import MappedWeights
    from fourfold.families.weights import Join, Shapes

_MOST_READ = 2**34  # weights of more bytes than this are not read through just to name them
_MOST_PADDING = 1024  # rows that round an embedding table up
_LEAST_SHARE = 0.6  # of its table's rows, that a whole vocabulary fills
_BYTES = 256  # the tokens that no merge makes


@dataclass(frozen=True)
class Checkpoint:
    source: str  # as the user gave it
    folder: Path
    family: str  # the config's model_type
    spec: ModelSpec
    precision: Precision  # the checkpoint's own
    fingerprint: str  # follows the content of the config and the weights, and the code that reads them
    tokenizer: Tokenizer | None
    input_limit: int  # the most tokens that an encoder reads at once, special tokens included
    generation: dict[str, Any]  # the settings that the checkpoint states, under transformers' names
    task_settings: dict[str, dict[str, Any]]  # the config's task_specific_params
    labels: tuple[str, ...]  # of the "classes" or "tags" head
    problem_type: str | None  # the config's
    score_activation: str | None  # a cross-encoder's stated activation: "identity" or "sigmoid"
    pipeline: Pipeline
    weight_digests: dict[Path, str] = field(default_factory=dict, repr=False)
    in_place: bool = False  # whether its weights are used where they lie, in the formats that they are stored in
    image_token: int | None = None  # stands for an image, in a model whose vision is left out
    padding: int | None = None  # a decoder's, which its classes head looks past
    content: str = ""  # follows all of its files and nothing else, so that a later release can tell it is the same

    @cached_property
    def mapped(self) -> MappedWeights | None:
        """Those weights, found without PyTorch."""
        if not self.in_place:
            return None
        from fourfold.families.mapped import MappedWeights
        from fourfold.families.registry import family_of

        check_unchanged(self.weight_digests)
        layout = family_of(self.family).layout
        assert layout
        return MappedWeights(list(self.weight_digests), partial(layout, self.spec))

    def unpadded(self, tokens: list[int]) -> list[int]:
        """What is classified. A decoder's head reads the last token that is not padding, and an end token often is."""
        stop = len(tokens)
        while stop > 1 and tokens[stop - 1] == self.padding:
            stop -= 1
        return tokens[:stop]

    def weights(self, shapes: Shapes, join: Join | None = None) -> dict[str, Tensor]:
        """Every weight by its name in our model. One that is missing, misshapen or left over is an error."""
        from fourfold.families.registry import family_of
        from fourfold.families.weights import Stored

        check_unchanged(self.weight_digests)
        if self.mapped:
            from fourfold.families.packed import take

            family = family_of(self.family)
            return take(self.mapped, shapes, family.is_leftover) | family.derived(self)
        modules = sentence.modules(self.folder)
        stored = Stored(family_of(self.family).fitted(self.spec), modules[0][1], sentence.dense_folders(modules))
        return stored.take(self.spec, shapes, join)


def digests(paths: Iterable[Path]) -> dict[Path, str]:
    """Of their content; or for files that would take minutes to read, of what changes whenever their content does."""
    try:
        stats = {path: path.stat() for path in paths}
        if sum(stat.st_size for stat in stats.values()) <= _MOST_READ:
            return {path: storage.file_digest(path) for path in stats}
        return {path: storage.digest(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats.items()}
    except OSError as error:
        raise files.unreadable(error.filename, error) from error


def check_unchanged(known: dict[Path, str]) -> None:
    """Weights are read when first needed, and what is made from them is cached under the fingerprint."""
    for path, digest in digests(known).items():
        if digest != known[path]:
            raise CheckpointError(f"{path} has changed since it was opened. Load it again.")


def open_checkpoint(source: str | Path) -> Checkpoint:
    """Only the first opening of given content imports transformers or PyTorch: later ones read what it found."""
    folder = hub.locate(source, vet=read_spec)
    files.refuse_adapter(folder)
    modules = sentence.modules(folder)
    model_folder = modules[0][1]
    if not files.has(model_folder, "config.json") or not files.present(model_folder, files.WEIGHTS):
        from fourfold.families.description import read_config

        read_config(model_folder)  # an unknown family is more use to hear about than absent weights
    weights = digests(p for each in (model_folder, *sentence.dense_folders(modules)) for p in files.weight_files(each))
    settings = _settings(folder, modules)

    def describe(file: BinaryIO) -> None:
        if "transformers" not in sys.modules:  # importing it is what takes the time
            storage.log.info("Reading the config and tokenizer of %s. Later runs reuse the result.", source)
        from fourfold.families.description import describe

        file.write(json.dumps(describe(folder, modules)).encode())

    entry = storage.cached("checkpoints", _key(folder, settings | weights), describe)
    found = json.loads(entry.read_bytes())
    spec = from_json(found["spec"])
    tokenizer_files = digests(files.present(model_folder, files.TOKENIZER))
    tokenizer = _open_tokenizer(model_folder, tokenizer_files, spec.vocabulary)
    # What such a model derives from its tokenizer is among its weights.
    derived_from = tokenizer_files.values() if found["in_place"] else ()
    limit = found["stated_limit"] or (tokenizer and tokenizer.max_length) or found["trained_length"]
    return Checkpoint(
        source=str(source),
        folder=folder,
        family=found["family"],
        spec=spec,
        precision=found["precision"],
        fingerprint=storage.digest(
            entry.name, *weights.values(), *derived_from, storage.code_digest("families", "spec")
        ),
        tokenizer=tokenizer,
        input_limit=min(limit, spec.context),
        generation=found["generation"],
        task_settings=found["task_settings"],
        labels=tuple(found["labels"]),
        problem_type=found["problem_type"],
        score_activation=found["score_activation"],
        pipeline=Pipeline(**found["pipeline"]),
        weight_digests=weights,
        in_place=found["in_place"],
        image_token=found["image_token"],
        padding=found["padding"],
        content=storage.digest(sorted(_named(folder, settings | weights | tokenizer_files))),
    )


def read_spec(source: str | Path) -> ModelSpec:
    """A model's spec from its configs alone, with no weights downloaded or read."""
    return from_json(read_settings(hub.locate(source, hub.settings_only))["spec"])


def read_settings(folder: Path) -> dict[str, Any]:
    """What `describe` makes of a folder's configs alone. As with a checkpoint, only the first reading is slow."""
    files.refuse_adapter(folder)
    modules = sentence.modules(folder)

    def describe(file: BinaryIO) -> None:
        from fourfold.families.description import describe

        file.write(json.dumps(describe(folder, modules, weights=False)).encode())

    return json.loads(storage.cached("configs", _key(folder, _settings(folder, modules)), describe).read_bytes())


def _settings(folder: Path, modules: list[sentence.Module]) -> dict[Path, str]:
    folders = dict.fromkeys([folder, *(each for _, each in modules)])
    return digests(path for each in folders for path in files.present(each, files.SETTINGS))


def _open_tokenizer(folder: Path, content: dict[Path, str], vocabulary: int) -> Tokenizer | None:
    if not (sources := files.present(folder, files.VOCABULARIES)):  # AutoTokenizer would invent an empty one
        return None
    content = content | digests(files.present(folder, ("config.json", files.TOOL_TEMPLATE)))

    def convert(file: BinaryIO) -> None:
        from fourfold.families.tokenizer_conversion import convert

        file.write(convert(list(content)))

    tokenizer = parse_tokenizer(storage.cached("tokenizers", _key(folder, content), convert).read_bytes())
    names = {path.name: path for path in sources}
    if "tokenizer.json" not in names:
        if "vocab.txt" in names:
            _check_whole(names["vocab.txt"], vocabulary, "the model")
        elif "merges.txt" in names:
            _check_whole(names["merges.txt"], tokenizer.backend.get_vocab_size(False) - _BYTES, "vocab.json")
    return tokenizer


def _check_whole(path: Path, expected: int, other: str) -> None:
    """A list of lines does not state its length, and what is left of a cut one still tokenises, wrongly.

    Being short is not proof: tables are padded, and IndoBERT's has 50,000 rows for 30,521 tokens.
    """
    text = path.read_bytes()
    count, ends_line = len(text.splitlines()), text.endswith((b"\n", b"\r"))
    finding = f"{path} has {count:,} lines, where {other} calls for {expected:,}."
    if expected - count > _MOST_PADDING and (not ends_line or count < _LEAST_SHARE * expected):
        raise CheckpointError(
            f"{finding} It is cut short, or another model's. Download it again. If it is right as it is, save the "
            "tokenizer with transformers, which adds a tokenizer.json."
        )
    if count < 0.9 * expected:
        storage.log.warning("%s It may be cut short.", finding)


def _named(folder: Path, content: dict[Path, str]) -> list[tuple[str, str]]:
    return [(str(path.relative_to(folder)), digest) for path, digest in content.items()]


def _key(folder: Path, content: dict[Path, str]) -> str:
    return storage.digest(_named(folder, content), storage.code_digest("families", "spec"), _library_versions())


@cache
def _library_versions() -> list[str]:
    """transformers' `__init__.py` states its version, and is far quicker to read than its package metadata."""
    import tokenizers

    library = find_spec("transformers")
    assert library and library.origin
    return [storage.file_digest(Path(library.origin)), tokenizers.__version__]
