"""The fit against models whose conversion can lose nothing, and distillation against the model that is served."""

import shutil
from random import Random

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import fourfold
from fourfold.conversion import boundary, corpus, distil, fit, saving, student
from fourfold.conversion.budget import Deadline
from fourfold.conversion.documents import document
from fourfold.conversion.recorder import Recorder
from fourfold.conversion.student import Segment, Student
from fourfold.conversion.teacher import Habits, Teacher
from fourfold.families import open_checkpoint
from fourfold.training.disk import write

WINDOW, LENGTH = 10, 140


@pytest.fixture(autouse=True)
def quietly():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with torch.no_grad():
        yield
    torch.set_num_threads(threads)


def recorded(folder, prose, at, documents=12):
    checkpoint = open_checkpoint(folder)
    text = corpus.Corpus(checkpoint, [prose.read_text(encoding="utf-8")])
    recorder = Recorder(Teacher(checkpoint, WINDOW, LENGTH), text, 1e6, Random(0))
    recorder.add(range(at, at + 1), Deadline(1e6), documents * LENGTH, study=True)
    return checkpoint, recorder


def served(checkpoint, found, weights, folder):
    folder.mkdir()
    for name, content in saving.files(checkpoint, found.design, WINDOW, weights).items():
        write(folder / name, content)
    return fourfold.load(folder, backend="reference", threads=1)


def original_logits(folder, tokens):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([tokens])).logits[0]


def divergence(wanted, given):
    wanted, given = (torch.as_tensor(logits).log_softmax(1) for logits in (wanted, given))
    return float((wanted.exp() * (wanted - given)).sum(1).mean())


def blinded(weights):
    return {name: weight - 100 * name.endswith("far_bias") for name, weight in weights.items()}


def test_the_teacher_is_the_original(tiny, prose):
    folder = tiny("mistral", num_hidden_layers=3, sliding_window=40)
    _, recorder = recorded(folder, prose, 1, documents=1)
    (recording,) = recorder.recordings
    logits = recording.final @ recorder.teacher.table.T
    torch.testing.assert_close(logits, original_logits(folder, recording.document.tokens), atol=1e-4, rtol=0)


def test_habits_are_those_of_the_originals_attention(tiny, prose):
    folder = tiny("llama")
    _, recorder = recorded(folder, prose, 1, documents=1)
    (recording,), habits = recorder.recordings, recorder.teacher.habits[1]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    weights = model(torch.tensor([recording.document.tokens]), output_attentions=True).attentions[1][0].tril(-WINDOW)
    weights[:, :, 0] = 0
    torch.testing.assert_close(recording.received[1], weights.sum(1).T, atol=1e-4, rtol=0)
    for distance in (WINDOW - 1, WINDOW, 50):  # the first run of queries adds nothing to this count
        expected = weights.diagonal(-distance, 1, 2)[:, 64 - distance :].sum(1)
        torch.testing.assert_close(habits.by_distance[:, distance], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("keys", ["content", "position"])
def test_a_last_layer_converts_almost_without_loss(tiny, prose, tmp_path, monkeypatch, keys):
    """Its keys are linear in the encoder's output. They need only not turn, or else be the same for every token."""
    monkeypatch.setattr(fit, "_READING_SHARE", 1)
    slowing = {"rope_type": "linear", "factor": 1e6 if keys == "content" else 12.0}
    folder = shutil.copytree(tiny("qwen2", use_sliding_window=False, rope_scaling=slowing), tmp_path / "original")
    if keys == "position":
        weights, name = load_file(folder / "model.safetensors"), "model.layers.1.self_attn.k_proj"
        changed = {f"{name}.weight": weights[f"{name}.weight"] * 0, f"{name}.bias": weights[f"{name}.bias"] * 20}
        save_file(weights | changed, folder / "model.safetensors", {"format": "pt"})
    checkpoint, recorder = recorded(folder, prose, 1)
    found, tokens = fit.fit(recorder.teacher, recorder.recordings, 1, 64, 48), recorder.corpus.take(LENGTH)
    wanted = original_logits(folder, tokens)
    fitted = served(checkpoint, found, found.weights, tmp_path / "fitted").logits(tokens)
    blind = served(checkpoint, found, blinded(found.weights), tmp_path / "blind").logits(tokens)
    assert divergence(wanted, fitted) < divergence(wanted, blind) / 50


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_the_student_computes_what_is_served(tiny, prose, tmp_path, family):
    settings = {"sliding_window": 40} if family == "mistral" else {}
    checkpoint, recorder = recorded(tiny(family, num_hidden_layers=3, **settings), prose, 1, documents=2)
    found, recording = fit.fit(recorder.teacher, recorder.recordings, 1, 32, 48), recorder.recordings[0]
    weights = {name: weight + 0.02 * torch.randn_like(weight) for name, weight in found.weights.items()}
    final = Student(recorder.teacher, found.design)(weights, [Segment(recording, WINDOW, LENGTH)] * 2)
    logits = served(checkpoint, found, weights, tmp_path / "out").logits(recording.document.tokens)[WINDOW:]
    # The teacher's keys in the first window are kept in 16 bits.
    torch.testing.assert_close(final @ recorder.teacher.table.T, torch.tensor(logits).repeat(2, 1), atol=0.03, rtol=0)


def test_the_sampled_gradient_is_unbiased():
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((6, 3, 5), (20, 5), (20, 4))]
    for_mixed, for_total = torch.randn(6, 3, 4), torch.randn(6, 3)
    with torch.enable_grad():
        q, k, v = inputs
        distance = torch.arange(14, 20)[:, None, None] - torch.arange(20)
        scores = (q @ k.T).masked_fill((distance < 0) | (distance > 9), -torch.inf)
        exact = torch.autograd.grad((scores.softmax(2) @ v, scores.logsumexp(2)), inputs, (for_mixed, for_total))
        outputs = student._Attend.apply(q, k, v, 9)
        samples = [torch.autograd.grad(outputs, inputs, (for_mixed, for_total), retain_graph=True) for _ in range(1000)]
    for wanted, sampled in zip(exact, zip(*samples, strict=True), strict=True):
        assert (torch.stack(sampled).mean(0) - wanted).norm() < 0.12 * wanted.norm()


def test_distillation_brings_unseen_text_closer(tiny, prose):
    _, recorder = recorded(tiny("llama", num_hidden_layers=3), prose, 1, documents=20)
    teacher, found = recorder.teacher, fit.fit(recorder.teacher, recorder.recordings, 1, 32, 48)
    unseen = (document(recorder.corpus, LENGTH, WINDOW, Random(seed)) for seed in range(4))
    segments = [Segment(teacher.record(each, range(1, 2), study=False), WINDOW, LENGTH) for each in unseen]
    weights, tokens = distil.distil(recorder, found, Deadline(400))
    before, after = (distil.divergence(Student(teacher, found.design), w, segments) for w in (found.weights, weights))
    assert tokens > 0
    assert after < 0.97 * before


@pytest.mark.parametrize(
    ("copying", "expected"),
    [({17: 0.9, 18: 0.93, 20: 0.6}, [18, 19, 20]), ({29: 0.9}, [24, 25, 26]), ({22: 0.1}, [18, 19, 20])],
)
def test_the_search_starts_at_the_last_strong_copying_head(tiny, copying, expected):
    teacher = Teacher(open_checkpoint(tiny("llama", num_hidden_layers=30)), WINDOW, LENGTH)
    for index in boundary.searched(teacher):
        habits = teacher.habits[index] = Habits(teacher.heads, teacher.dim, LENGTH)
        habits.copying[1], habits.copies = 50 * copying.get(index, 0.01), 50
    assert list(boundary.candidates(teacher)) == expected


def test_the_search_goes_up_until_copying_survives(tiny, prose, monkeypatch):
    checkpoint = open_checkpoint(tiny("llama", num_hidden_layers=4))
    recorder = Recorder(
        Teacher(checkpoint, WINDOW, LENGTH), corpus.Corpus(checkpoint, [prose.read_text()]), 1e6, Random(0)
    )
    drill = recorder.drill(range(1, 4))
    recorder.add(range(1, 4), Deadline(1e6), LENGTH, study=True)
    shares = iter([0.9, 0.1, 0.7, 0.9])  # the original's, then each boundary's
    monkeypatch.setattr(boundary, "_copied", lambda *_: next(shares))
    found, tries = boundary.choose(recorder.teacher, recorder.recordings, drill, range(1, 4), (32, 48), Deadline(1e6))
    assert (found.design.boundary, tries) == (2, 2)


@pytest.mark.parametrize("seed", range(8))
def test_a_drill_marks_where_each_repeat_goes_on_from(tiny, prose, seed):
    text, random = corpus.Corpus(open_checkpoint(tiny("llama")), [prose.read_text(encoding="utf-8")]), Random(seed)
    window = random.randint(1, 40)
    drill = document(text, length := random.randint(4 * window + 40, 600), window, random, drill=True)
    marked = [(place, source) for place, source in enumerate(drill.copied) if source]
    assert len(drill.tokens) == length and marked
    assert all(drill.tokens[place + 1] == drill.tokens[source] and place - source >= window for place, source in marked)
