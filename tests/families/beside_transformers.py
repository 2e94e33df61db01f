"""Running a checkpoint here and in transformers, and making changed copies of one."""

import json
import shutil

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from tiny import ENCODER_DECODERS, VOCABULARY, auto_class

from fourfold.backends import Settings, open_backend
from fourfold.batch import Batch, Span, pages_for
from fourfold.families import open_checkpoint

BACKENDS = ("reference", "native")
TOKENS = np.random.default_rng(0).integers(5, VOCABULARY, 41).tolist()


def run(checkpoint, backend, head, tokens, source=None, segments=None, adapter=None):
    backend = open_backend(backend, checkpoint, Settings("float32", "float32", "cpu", 1))
    own = pages_for(len(tokens))
    source_pages = range(own, own + pages_for(len(source or ())))
    backend.pages.reserve(source_pages.stop)
    backend.windows.reserve(own)
    if source:
        backend.run("source", Batch([Span(source, range(0), pages=source_pages)]), adapter)
    span = Span(tokens, range(len(tokens)), 0, range(own), segments, len(source or ()), source_pages, range(own))
    return backend.run(head, Batch([span]), adapter).copy()


def assert_close(ours, theirs):
    theirs = np.asarray(theirs)
    assert ours.shape == theirs.shape
    assert np.abs(ours - theirs).max() <= 1e-4 * np.abs(theirs).max()


@torch.no_grad()
def compare(folder, family, head, backends=BACKENDS, model=None, adapter=None):
    checkpoint = open_checkpoint(folder)
    model = (model or auto_class(family, head).from_pretrained(folder, dtype=torch.float32)).eval()
    ours, theirs = {"tokens": TOKENS}, {"input_ids": TOKENS}
    if family in ENCODER_DECODERS and head == "tokens":
        ours, theirs = {"tokens": TOKENS[:-30:-1], "source": TOKENS}, theirs | {"decoder_input_ids": TOKENS[:-30:-1]}
    elif family in ENCODER_DECODERS and head == "classes":
        source = [*TOKENS, model.config.eos_token_id]
        ours, theirs = (
            {"tokens": [model.config.decoder_start_token_id, *TOKENS], "source": source},
            {"input_ids": source},
        )
    elif getattr(model.config, "type_vocab_size", 0) > 1:
        ours["segments"] = theirs["token_type_ids"] = [0] * 15 + [1] * (len(TOKENS) - 15)
    if head in (None, "encoder") and family in ENCODER_DECODERS:
        model = model.get_encoder()
    output = model(**{name: torch.tensor([ids]) for name, ids in theirs.items()})
    if head in (None, "encoder"):
        head, expected = "embedding", output.last_hidden_state.mean(1)
    elif head == "spans":
        expected = torch.stack([output.start_logits[0], output.end_logits[0]], dim=1)
    else:
        expected = output.logits if head == "classes" else output.logits[0]
    for backend in backends:
        assert_close(run(checkpoint, backend, head, **ours, adapter=adapter), expected)
    return checkpoint


def edit_json(path, **changes):
    """A change to `...` removes the setting."""
    settings = (json.loads(path.read_text()) if path.exists() else {}) | changes
    path.write_text(json.dumps({name: value for name, value in settings.items() if value is not ...}))


def edit_tensors(path, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(change(tensors), path, {"format": "pt"})


def copied(folder, to, tensors=None, **config):
    folder = shutil.copytree(folder, to / "copy")
    edit_json(folder / "config.json", **config)
    if tensors:
        edit_tensors(folder / "model.safetensors", tensors)
    return folder


def without(*names):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if not name.startswith(names)}


def output(folder, head="tokens", backend="reference"):
    checkpoint = open_checkpoint(folder)
    has_source = checkpoint.spec.architecture == "encoder-decoder" and checkpoint.spec.heads[head].stack == "decoder"
    return run(checkpoint, backend, head, TOKENS, TOKENS[::-1] if has_source else None)
