"""Distillation of the new weights alone, towards the original's predictions.

The fit is already close and there are few steps, so what matters is that no step does harm. Each change is therefore
learned in units of its effect: whitened features, whitened queries, and the spread of the values.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from statistics import fmean

import torch
from torch import Tensor

from fourfold.conversion.budget import Deadline
from fourfold.conversion.fit import Fit
from fourfold.conversion.recorder import Recorder
from fourfold.conversion.student import Segment, Student, Weights
from fourfold.conversion.teacher import Recording, Teacher
from fourfold.storage import log

_SEGMENTS, _SEGMENT_TOKENS = 3, 64  # of a step
_LIKELY = 3000  # tokens that a step's predictions are compared over
_FEWEST_STEPS, _WARM_UP = 10, 5
_CLIP = 1.5  # times the usual length of a gradient
_LOG_SECONDS = 30
# Adam moves every number by about its rate. For a matrix, these are divided by the root of the terms in an output.
_TUNED_STEPS, _TUNED_LOSS = 40, 0.025  # the run that the rates suit
_RATES = {
    "memory": 0.005,
    "query_map": 0.016,
    "query_bias": 0.01,
    "value_map": 0.006,
    "far_key": 0.01,
    "sink_key": 0.01,
    "far_bias": 0.004,
    "value_bias": 0.0012,
    "sink_value": 0.0012,
    "query_gain": 0.001,
    "value_gain": 0.002,
}


class Changes:
    def __init__(self, teacher: Teacher, found: Fit, sample: Recording) -> None:
        self.found, self.scale, keys = found, teacher.scale, found.design.keys
        assert keys.rotary
        self.learned = {name: torch.zeros_like(w) for name, w in found.weights.items() if name != "memory_bias"}
        # Queries weigh the channels that stand for position heavily, so nothing else may get into those.
        self._content = torch.arange(keys.key_dim + keys.value_dim) >= 2 * len(keys.rotary.frequencies)
        self._to_queries, self._query_units, self._spreads = {}, {}, {}
        for index, readers in found.design.readers.items():
            habits = teacher.habits[index]
            moments = (habits.queries / (habits.by_distance.sum(1) + 1e-12)[:, None, None])[list(readers)]
            sizes, axes = torch.linalg.eigh(moments)
            sizes = sizes.clamp(min=0) + 0.01 * sizes.mean(1, keepdim=True) + 1e-6
            self._to_queries[index] = (axes * sizes.rsqrt()[:, None]) @ axes.mT / teacher.scale
            self._query_units[index] = sizes.mean().rsqrt() / teacher.scale
            self._spreads[index] = sample.values[index][1:].float().std(0).mean()
            self.learned |= {
                f"{index}.{name}": torch.zeros(len(readers), 1, 1) for name in ("query_gain", "value_gain")
            }
        terms = {"memory": len(found.mean), "query_map": teacher.dim * keys.key_dim, "query_bias": keys.key_dim}
        terms |= {"value_map": keys.value_dim, "far_key": teacher.dim, "sink_key": teacher.dim}
        self.groups = [
            {
                "params": [w.requires_grad_() for name, w in self.learned.items() if name.rpartition(".")[2] == kind],
                "peak": rate / terms.get(kind, 1) ** 0.5,
            }
            for kind, rate in _RATES.items()
        ]

    def applied(self) -> Weights:
        found, learned = self.found, self.learned
        memory = (learned["memory"] * self._content[:, None]) @ found.whitening.T
        changes = {"memory": memory, "memory_bias": -memory @ found.mean}
        for index, to_queries in self._to_queries.items():
            own = {name.partition(".")[2]: w for name, w in learned.items() if name.startswith(f"{index}.")}
            content = found.weights[f"{index}.query_map"] * self._content[: found.design.keys.key_dim]
            spread = self._spreads[index]
            layer = {
                "query_map": to_queries @ own["query_map"] + content * own["query_gain"],
                "query_bias": own["query_bias"] / self.scale,
                "far_key": (to_queries @ own["far_key"][:, :, None])[:, :, 0],
                "far_bias": own["far_bias"],
                "sink_key": own["sink_key"] * self._query_units[index],
                "value_map": own["value_map"] * spread + found.weights[f"{index}.value_map"] * own["value_gain"],
                "value_bias": own["value_bias"] * spread,
                "sink_value": own["sink_value"] * spread,
            }
            changes |= {f"{index}.{name}": change for name, change in layer.items()}
        return {name: weight + changes[name] for name, weight in found.weights.items()}


def distil(recorder: Recorder, found: Fit, deadline: Deadline) -> tuple[Weights, int]:
    """The weights, and the number of tokens that they learned from. With time for too few steps, those of the fit."""
    teacher, length = recorder.teacher, min(_SEGMENT_TOKENS, recorder.shortest - recorder.teacher.window)
    step_seconds = 2 * recorder.pace.seconds(_SEGMENTS * length)
    if deadline.left < _FEWEST_STEPS * step_seconds:
        log.info("There is no time to distil, so the fit stands as it is.")
        return found.weights, 0
    student, changes = Student(teacher, found.design), Changes(teacher, found, recorder.recordings[0])
    optimizer = torch.optim.Adam(changes.groups, betas=(0.85, 0.98), eps=1e-12, fused=True)
    clock, logged, steps, usual = Deadline(deadline.left), 0.0, 0, 0.0
    losses: deque[float] = deque(maxlen=_TUNED_STEPS)
    for segments, wear in _batches(recorder, found.design.boundary, length, clock):
        with torch.enable_grad():
            loss = divergence(student, changes.applied(), segments)
            optimizer.zero_grad()
            loss.backward()
        size = float(torch.nn.utils.clip_grad_norm_(changes.learned.values(), _CLIP * usual if usual else torch.inf))
        usual = 0.9 * usual + 0.1 * min(size, 3 * usual) if usual else size
        steps += 1
        losses.append(loss.item())
        spent = clock.spent
        factor = _rate(steps, min(1.0, max(wear, spent / clock.seconds)), fmean(losses))
        for group in optimizer.param_groups:
            group["lr"] = group["peak"] * factor
        optimizer.step()
        if spent > logged + _LOG_SECONDS:
            logged = spent
            log.info("Distilling: step %s, KL %.4f, %.0f s left.", f"{steps:,}", fmean(losses), clock.left)
        if spent + spent / steps > clock.seconds:
            break
    return changes.applied(), steps * _SEGMENTS * length


def _rate(steps: int, progress: float, loss: float) -> float:
    """Steps are smaller in a longer run, whose noise adds up, and larger while there is much left to learn."""
    length = min(1.0, _TUNED_STEPS * progress / steps) ** 0.25
    return min(steps / _WARM_UP, 1 - progress) * length * min(3.0, max(0.0, loss / _TUNED_LOSS) ** 0.5)


def divergence(student: Student, weights: Weights, segments: Sequence[Segment]) -> Tensor:
    """The mean KL divergence from the teacher, among the tokens that it finds likeliest anywhere in the segments."""
    table = student.teacher.table
    logits = torch.cat([segment.final for segment in segments]) @ table.T
    likely = (logits - logits.amax(1, keepdim=True)).amax(0).topk(min(_LIKELY, len(table))).indices
    wanted, given = logits[:, likely].log_softmax(1), (student(weights, segments) @ table[likely].T).log_softmax(1)
    return (wanted.exp() * (wanted - given)).sum(1).mean()


def _batches(recorder: Recorder, boundary: int, length: int, clock: Deadline) -> Iterator[tuple[list[Segment], float]]:
    """Each recorded token, and each plant once more; then those of new recordings. With the text's wear."""
    done = 0
    while True:
        segments = [
            Segment(recording, start, start + length)
            for recording in recorder.recordings
            for start in range(len(recording) - length, recorder.teacher.window - 1, -length)
        ]
        segments += [
            Segment(recording, stop - length, stop)
            for recording in recorder.recordings
            for stop in recording.document.recalls
            if stop - length >= recorder.teacher.window
        ]
        recorder.random.shuffle(segments)
        tokens, began = sum(map(len, recorder.recordings)), clock.spent
        for first in range(0, len(segments), _SEGMENTS):
            yield segments[first : first + _SEGMENTS], recorder.wear(done + tokens * first / len(segments))
        done += tokens
        if recorder.wear(done) >= 1:
            return
        del segments
        # Recording takes less time than learning from it, and the last recordings should all be learned from.
        recorder.recordings.clear()
        affordable = int(tokens * clock.left / (1.6 * (clock.spent - began)))
        recorder.add(range(boundary, boundary + 1), clock.share(0.4), affordable, study=False)
