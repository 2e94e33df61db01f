"""`convert`: one call from a decoder to a causal encoder-decoder that `load` opens, within a time."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from random import Random
from typing import Literal

import torch

from fourfold.api import Folder, Model, load
from fourfold.backends.machine import cores
from fourfold.backends.threads import torch_threads
from fourfold.conversion import boundary as boundaries
from fourfold.conversion import corpus, options, saving
from fourfold.conversion.budget import Deadline
from fourfold.conversion.corpus import Corpus
from fourfold.conversion.distil import distil
from fourfold.conversion.fit import Fit, fit
from fourfold.conversion.options import Shape
from fourfold.conversion.recorder import LENGTHS, Recorder
from fourfold.conversion.report import Report, measure
from fourfold.conversion.student import Design, Weights
from fourfold.conversion.teacher import Teacher
from fourfold.errors import InputError, TrainingError
from fourfold.families import Checkpoint
from fourfold.files.readers import checked_encoding
from fourfold.storage import log
from fourfold.tasks import arguments
from fourfold.tasks.loading import open_source
from fourfold.training import checks
from fourfold.training.disk import CONVERSION, ModelFolder, as_json
from fourfold.training.memory import allocating

FORMAT_VERSION = 1  # of the report's file

Text = Literal["given", "generated", "given and generated"]

# Shares of the time that is left when each stage begins.
_WRITING, _LEARNING, _SEARCHING, _RECORDING = 0.25, 0.85, 0.25, 0.5
_MARGIN, _MARGIN_SECONDS = 0.02, 2  # for a process to start and end in
_PACKING_RATE, _COMPILING_SECONDS = 4e7, 8  # weights a second, to save and pack them; and new kernels
_SEARCH_TOKENS = 12_000
_ENOUGH_CHARACTERS, _CHARACTERS_A_TOKEN = 80_000, 4
_LEAST_READ, _READ_A_SECOND = 20_000_000, 20_000  # characters in all, and for each second and thread


@dataclass(frozen=True)
class Converted:
    folder: Path
    source: str
    encoder_layers: int
    decoder_layers: int
    window: int
    key_dim: int  # of the global cache
    value_dim: int
    text: Text
    fitted_tokens: int
    distilled_tokens: int
    seconds: float
    report: Report


def convert(
    model: Folder,
    out: Folder,
    *,
    text: Folder | Iterable[Folder] | None = None,
    encoding: str = "utf-8",
    minutes: float = 10,
    boundary: int | None = None,
    window: int | None = None,
    key_dim: int | None = None,
    value_dim: int | None = None,
    threads: int | None = None,
    overwrite: bool = False,
) -> Converted:
    """Turn a Llama, Mistral or Qwen decoder into a causal encoder-decoder in the folder `out`, and measure the two.

    Args:
        text: Files to fit on, of which an eighth is held out for the report. By default the model writes its own.
        encoding: That of the files.
        minutes: The time for all of it, once the model is downloaded.
        boundary: How many layers become the encoder. By default, the fewest that keep retrieval.
        window: The tokens for which each decoder layer keeps its own keys and values. By default 128.
        key_dim: The width of the global cache's keys. By default that of two and a half heads.
        value_dim: That of its values. By default that of three and a half.
        threads: By default, the cores that this process may use.
        overwrite: Replace a model that `out` holds.
    """
    seconds, path = 60 * checks.positive("minutes", minutes), checks.path("The output", out)
    files, encoding = options.text_files(text), checked_encoding(encoding)
    threads = cores() if threads is None else checks.threads("threads", threads)
    checkpoint = open_source("The model", model)
    total, random = Deadline((1 - _MARGIN) * seconds - _MARGIN_SECONDS), Random(0)
    shape = options.shape_of(checkpoint, boundary, window, key_dim, value_dim)
    if os.path.exists(path) and os.path.samefile(path, checkpoint.folder):
        raise InputError(f"{out} is the model that is to be converted. Choose another folder.")
    with ExitStack() as stack, allocating("Convert a smaller model, or close other programs."):
        folder = ModelFolder(path)
        folder.claim(stack)
        if not arguments.flag("overwrite", overwrite):
            folder.require_no_model()
        with folder.reserving(saving.most_bytes(checkpoint, shape)):
            most = max(_LEAST_READ, int(_READ_A_SECOND * seconds * threads))
            sources = corpus.given(checkpoint, files, most, encoding)
            original = load(model, device="cpu", threads=threads)
            kind = _complete(sources, original, total.share(_WRITING), random)
            fitted, held_out = corpus.divide(checkpoint, sources, random)
            with torch_threads(threads), torch.no_grad():
                design, weights, tokens = _learn(checkpoint, fitted, shape, total, random)
            content = saving.files(checkpoint, design, shape.window, weights)
        folder.put(list(content.items()))
        del content  # a second copy of most weights
        log.info("Saved %s. Measuring both models on text that was held out.", path)
        with _noting(f"The converted model in {path} is whole, and can be used. Only its report is missing."):
            report = measure(original, path, held_out, shape.window, total)
            assert checkpoint.spec.decoder
            layers = design.boundary, len(checkpoint.spec.decoder.layers) - design.boundary
            sizes = *layers, shape.window, shape.key_dim, shape.value_dim
            result = Converted(path, checkpoint.source, *sizes, kind, *tokens, total.spent, report)
            record = {name: value for name, value in asdict(result).items() if name != "folder"}
            folder.put([(CONVERSION, as_json({"format_version": FORMAT_VERSION, **record}))])
    if total.spent > seconds:
        log.warning(
            "This took %.1f minutes: the least that a conversion does needed more than was given.", total.spent / 60
        )
    return result


@contextmanager
def _noting(note: str) -> Iterator[None]:
    try:
        yield
    except BaseException as stop:
        stop.add_note(note)
        raise


def _complete(sources: list[list[str]], model: Model, deadline: Deadline, random: Random) -> Text:
    """Add the model's own writing, if there is no text or too little."""
    missing = _ENOUGH_CHARACTERS - sum(map(len, {passage for source in sources for passage in source}))
    if missing <= 0:
        return "given"
    kind: Text = "given and generated" if sources else "generated"
    log.info("There is %s text, so the model writes some.", "little" if sources else "no")
    tokens = missing // _CHARACTERS_A_TOKEN if sources else _LEAST_READ // _CHARACTERS_A_TOKEN
    sources.append(corpus.passages(corpus.write(model, tokens, deadline, random)))
    return kind


def _learn(
    checkpoint: Checkpoint, text: Corpus, shape: Shape, total: Deadline, random: Random
) -> tuple[Design, Weights, tuple[int, int]]:
    """With the tokens that were fitted, and those that were distilled."""
    teacher = Teacher(checkpoint, shape.window, min(checkpoint.spec.context, max(*LENGTHS, 4 * shape.window)))
    closing = sum(weight.numel() for weight in teacher.model.parameters()) / _PACKING_RATE + _COMPILING_SECONDS
    deadline = Deadline(max(total.left / 4, _LEARNING * (total.left - closing)))
    recorder, widths = Recorder(teacher, text, deadline.seconds, random), (shape.key_dim, shape.value_dim)
    found, fit_seconds = _first_fit(recorder, shape, deadline)
    chosen, searched_tokens = found.design.boundary, recorder.tokens
    log.info("The encoder is the first %d of %d layers. Recording the original.", chosen, len(teacher.layers))

    recorder.keep(chosen)
    # A fit costs about a tenth of its tokens' recording, besides what the first one took.
    recording = Deadline((_RECORDING * deadline.left - fit_seconds) / 1.1)
    recorder.add(range(chosen, chosen + 1), recording, study=True)
    if (fitted := recorder.tokens) > searched_tokens:
        log.info("Fitting the global cache to %s tokens.", f"{fitted:,}")
        found = fit(teacher, recorder.recordings, chosen, *widths)
    weights, distilled = distil(recorder, found, deadline)
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise TrainingError(f"The fit to {checkpoint.source} gives numbers that are not finite. Try other text.")
    return found.design, weights, (fitted, distilled)


def _first_fit(recorder: Recorder, shape: Shape, deadline: Deadline) -> tuple[Fit, float]:
    """To a little text, at the boundary that is given or found. With the seconds that such a fit takes."""
    teacher, widths = recorder.teacher, (shape.key_dim, shape.value_dim)
    allowed = boundaries.searched(teacher) if shape.boundary is None else range(shape.boundary, shape.boundary + 1)
    drill = recorder.drill(allowed)
    candidates = boundaries.candidates(teacher) if shape.boundary is None else allowed
    teacher.habits.clear()
    search = deadline.share(_SEARCHING)
    recorder.add(candidates, search.share(0.5), _SEARCH_TOKENS, study=True)
    trial = Deadline(0)
    found, tries = boundaries.choose(teacher, recorder.recordings, drill, candidates, widths, search)
    return found, trial.spent / tries
