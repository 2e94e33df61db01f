"""Small made-up data for every objective, and a run stopped before its first step."""

import random
import tempfile
from pathlib import Path

import pytest
import torch

from fourfold.training.job import prepare
from fourfold.training.loop import Loop
from fourfold.training.options import checked
from fourfold.training.world import World

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]

WORDS = ["the", "ferry", "leaves", "island", "at", "noon", "and", "train", "cat", "sleeps", "on", "warm", "wall"]
PLACES = ["lisbon", "paris", "france"]


def sentences(count, longest=12, seed=0):
    generator = random.Random(seed)
    return [" ".join(generator.choices(WORDS, k=generator.randint(1, longest))) for _ in range(count)]


def rows(objective, count=6, longest=12):
    texts = sentences(count, longest)
    if objective == "classify":
        return [{"text": f"{text} {PLACES[i % 3]}", "label": PLACES[i % 3]} for i, text in enumerate(texts)]
    if objective == "tag":
        words = [[*text.split(), PLACES[i % 3], "cat"] for i, text in enumerate(texts)]
        return [{"tokens": row, "tags": ["B-CITY" if word in PLACES else "O" for word in row]} for row in words]
    if objective == "seq2seq":
        return [
            {"source": text, "target": other} for text, other in zip(texts, sentences(count, longest, 1), strict=True)
        ]
    if objective == "chat":
        turns = zip(texts, sentences(count, longest, 1), strict=True)
        return [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in turns]
    return [{"text": text} for text in texts]


def job_for(objective, data, **options):
    options = checked({"objective": objective, "precision": "float32", "dropout": 0, **options})
    with tempfile.TemporaryDirectory() as workspace:
        return prepare(data, False, options, Path(workspace))


def loop_for(objective, data, device="cpu", **options):
    torch.manual_seed(0)
    return Loop(job_for(objective, data, **options), World(torch.device(device)), None)


def gradients(loop, examples=None):
    """The mean loss, and its gradients by our names."""
    loss, *_ = loop.gradient(examples or loop.job.training.fixed(), 0)
    return loss, {name: weight.grad.cpu().clone() for name, weight in loop.optimizer.weights.items()}


def assert_same(ours, theirs, tolerance=2e-4):
    """Tables of tensors. Some gradients are zero but for rounding, so errors count against the largest too."""
    largest = max(tensor.abs().max() for tensor in theirs.values())
    for name, tensor in ours.items():
        error = (tensor - theirs[name]).abs().max()
        assert error <= tolerance * (theirs[name].abs().max() + 0.01 * largest), name


def padded(examples, pad, pooled=False):
    """The examples as transformers takes them, with a label at each position that is scored."""

    def block(sequences, fill):
        tensors = [torch.tensor(list(each), dtype=torch.long) for each in sequences]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=fill)

    read = [example.tokens if example.source is None else example.source for example in examples]
    inputs = {"input_ids": block(read, pad), "attention_mask": block([[1] * len(each) for each in read], 0)}
    if examples[0].segments is not None:
        inputs["token_type_ids"] = block([example.segments for example in examples], 0)
    if pooled:
        return inputs | {"labels": torch.cat([torch.from_numpy(example.targets) for example in examples])}
    labels = torch.full((len(examples), max(len(example.tokens) for example in examples)), -100)
    for row, example in zip(labels, examples, strict=True):
        row[list(example.scored)] = torch.from_numpy(example.targets).long()
    return inputs | {"labels": labels}
