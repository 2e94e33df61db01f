"""A model's backend driven by hand, for what the public interface does not show."""

import numpy as np

import fourfold
from fourfold.batch import Batch, Span, pages_for
from fourfold.model import ops
from fourfold.model.deepseek import dspark

MODES = {"plain": {"precision": "float32", "kv": "float32"}, "cache": {"precision": "float32"}, "full": {}}


def load(folder, mode="plain", backend="reference", **options):
    return fourfold.load(folder, backend=backend, device="cpu", threads=1, **MODES[mode], **options)


def assert_close(found, wanted):
    np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-4)


class Steps:
    """Some sequences of one length, which go through every step together. Their pages interleave."""

    def __init__(self, backend, spec, texts):
        self.backend, self.spec, self.texts = backend, spec, np.asarray(texts).tolist()
        pages = len(texts) * (pages_for(len(texts[0])) + 1)
        self.tables = [list(range(index, pages, len(texts))) for index in range(len(texts))]
        backend.pages.reserve(pages)
        backend.windows.reserve(pages)

    @classmethod
    def of(cls, model, texts):
        return cls(model.engine.backend, model.checkpoint.spec, texts)

    def run(self, start, stop, read=1, program="tokens", **replay):
        """[sequences, read, vocabulary]: the logits of the last few of those positions."""
        spans = [
            Span(text[start:stop], range(stop - start - read, stop - start), start, table, windows=table, **replay)
            for text, table in zip(self.texts, self.tables, strict=True)
        ]
        for span, text in zip(spans, self.texts, strict=True):
            span.before = text[max(0, start - self.spec.lookback) : start]
        return self.backend.run(program, Batch(spans)).reshape(len(spans), read, self.spec.vocabulary).copy()

    def one_by_one(self, start, **replay):
        return np.concatenate([self.run(at, at + 1, **replay) for at in range(start, len(self.texts[0]))], axis=1)

    def draft(self, start, tokens):
        """Each sequence's proposals after its token at `start`, their logits and their confidences."""
        drafter, logits = self.spec.drafter, []
        blocks = [[int(token), *[drafter.filler] * (drafter.block - 1)] for token in tokens]
        spans = [
            Span(block, range(drafter.block), start, table, windows=table)
            for block, table in zip(blocks, self.tables, strict=True)
        ]

        def watch(op, *args, **kwargs):
            result = op(*args, **kwargs)
            if op.__name__ == "propose":  # which gives only the best of its logits
                previous = result[:, 0].long().view(len(blocks), -1).roll(1, 1)
                previous[:, 0] = previous.new_tensor(tokens)
                logits.append(dspark.corrected(*args[:2], previous.flatten(), *args[2:5])[0])
            return result

        with ops.intercepted(watch):
            found = self.backend.run("draft", Batch(spans)).reshape(len(blocks), drafter.block, 2).copy()
        return found[:, :, 0], logits and logits[0].view(len(blocks), drafter.block, -1).numpy(), found[:, :, 1]
