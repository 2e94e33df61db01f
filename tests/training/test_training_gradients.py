"""Losses and gradients beside transformers', PEFT's and the model's plain ops."""

import shutil

import peft
import pytest
import torch
from lessons import DEVICES, assert_same, gradients, loop_for, padded, rows, sentences
from safetensors.torch import save_file
from tiny import ENCODER_DECODERS, ENCODERS, FAMILIES, auto_class
from torch.nn import functional

from fourfold.batch import Batch, Span
from fourfold.families import open_checkpoint
from fourfold.model import KVCache, Transformer
from fourfold.training import attention, dropout, losses
from fourfold.training.optimizer import AdamW

DECODERS = [family for family in FAMILIES if family not in (*ENCODERS, *ENCODER_DECODERS, "gemma3")]
CASES = [
    *((family, "mlm") for family in ENCODERS),
    *((family, "next-token") for family in DECODERS),
    *((family, "seq2seq") for family in ENCODER_DECODERS),
    *((family, "classify") for family in ("bert", "distilbert", "roberta", "modernbert", "llama", "t5", "bart")),
    *((family, "tag") for family in ("bert", "deberta-v2", "gpt2", "t5")),
]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content) if isinstance(content, bytes) else save_file(content, folder / name)
    return folder


def theirs_for(loop, family, folder):
    """What we would save before any step, loaded by transformers with nothing missing or left over."""
    student = loop.job.student
    write(folder, student.model_files(loop.learner.with_whole_table(loop.world.gather(loop.weights))))
    model, report = auto_class(family, student.head).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    assert model.config.architectures == [type(model).__name__]
    return model.eval()


def their_loss(model, examples, objective):
    inputs = padded(examples, model.config.pad_token_id, pooled=objective == "classify")
    if inputs["labels"].dtype == torch.int32:
        inputs["labels"] = inputs["labels"].long()
    if objective == "next-token":  # they shift the labels themselves
        inputs = {
            name: functional.pad(x, (1, 0), value=-100) if name == "labels" else functional.pad(x, (0, 1))
            for name, x in inputs.items()
        }
    loss = model(**inputs).loss
    loss.backward()
    return loss.item()


def compare(loop, model, objective):
    examples = loop.job.training.fixed()
    loss, ours = gradients(loop, examples)
    assert loss == pytest.approx(their_loss(model, examples, objective), rel=2e-5)
    theirs = {name: p.grad for name, p in model.named_parameters(remove_duplicate=False) if p.grad is not None}
    if loop.learner.rows is not None:
        held = torch.from_numpy(loop.learner.rows >= 0)
        ours["tokens"] = torch.zeros(len(held), ours["tokens"].shape[1]).index_put_((held,), ours["tokens"])
    ours = loop.job.student.exporter.checkpoint(ours)
    fixed = "embed_positions" if model.config.model_type == "marian" else "nothing"  # sinusoids
    assert len(ours) >= sum(p.grad is not None and fixed not in name for name, p in model.named_parameters())
    assert_same(ours, theirs)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("family", "objective"), CASES)
def test_gradients_equal_transformers(tiny, tmp_path, monkeypatch, family, objective, device):
    monkeypatch.setitem(losses.LOGITS_AT_ONCE, device, 5000)
    monkeypatch.setitem(attention._WASTE, device, 400)
    monkeypatch.setitem(attention._TILE, device, 16)
    loop = loop_for(objective, rows(objective, 7, 14), device, source=tiny(family), pass_tokens=150)
    compare(loop, theirs_for(loop, family, tmp_path), objective)


@pytest.mark.parametrize(
    ("objective", "family", "data", "options"),
    [
        ("next-token", "llama", rows("chat"), {}),
        ("seq2seq", "bart", rows("text", longest=30), {}),
        ("classify", "bert", [{"text": t, "text_pair": t[::-1], "label": len(t) / 7} for t in sentences(5)], {}),
        ("classify", "bert", [{"text": t, "labels": t.split()[1:3]} for t in sentences(5)], {}),
    ],
    ids=["chats", "corrupted spans", "regression on pairs", "several labels"],
)
def test_gradients_of_the_variants(tiny, tmp_path, objective, family, data, options):
    loop = loop_for(objective, data, source=tiny(family), **options)
    compare(loop, theirs_for(loop, family, tmp_path), objective)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("family", "objective"), [("llama", "next-token"), ("gpt2", "next-token"), ("t5", "seq2seq")])
def test_lora_gradients_equal_pefts(tiny, tmp_path, family, objective, device):
    loop = loop_for(objective, rows(objective), device, source=tiny(family), lora=4)
    student, examples = loop.job.student, loop.job.training.fixed()
    with torch.no_grad():
        for weight in loop.optimizer.weights.values():
            weight.normal_(std=0.05)
    write(tmp_path, student.lora_files(loop.world.gather(loop.optimizer.weights)))
    base = auto_class(family).from_pretrained(tiny(family))
    model = peft.PeftModel.from_pretrained(base, tmp_path, is_trainable=True, torch_device="cpu").eval()
    loss, ours = gradients(loop, examples)
    assert loss == pytest.approx(their_loss(model, examples, objective), rel=2e-5)
    theirs = {name.replace(".default", ""): p.grad for name, p in model.named_parameters() if p.requires_grad}
    ours = student.lora_files(ours)["adapter_model.safetensors"]
    assert ours.keys() == theirs.keys()
    assert_same(ours, theirs)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kept_keys", [512, 8])
def test_causal_encoder_decoder_gradients_equal_the_plain_models(tiny, monkeypatch, kept_keys, device):
    monkeypatch.setattr(attention, "_KEPT_KEYS", kept_keys)
    monkeypatch.setitem(attention._TILE, device, 16)
    loop = loop_for("next-token", rows("chat", 5), device, source=tiny("ced"))
    examples = loop.job.training.fixed()
    loss, ours = gradients(loop, examples)
    model = Transformer.pretrained(open_checkpoint(tiny("ced"))).requires_grad_()
    logits = [model("tokens", Batch([Span(e.tokens.tolist(), range(len(e)))]), KVCache())[e.scored] for e in examples]
    plain = functional.cross_entropy(torch.cat(logits), torch.tensor([t for e in examples for t in e.targets]).long())
    plain.backward()
    assert loss == pytest.approx(plain.item(), rel=2e-5)
    assert_same(ours, {name: weight.grad for name, weight in model.named_parameters()})


def test_distillation_gradients_equal_autograds(tiny, tmp_path):
    teacher = tiny("llama", hidden_size=32, vocab_size=340)  # its table is padded past the tokenizer
    loop = loop_for("distill", rows("text"), source=tiny("llama"), teacher=teacher, temperature=3)
    model, inputs = theirs_for(loop, "llama", tmp_path), padded(loop.job.training.fixed(), 0)
    scored = inputs.pop("labels") >= 0
    taught = auto_class("llama").from_pretrained(teacher)(**inputs).logits[scored, :331].detach()
    pair = [(logits / 3).log_softmax(1) for logits in (model(**inputs).logits[scored], taught)]
    expected = 9 * functional.kl_div(*pair, reduction="batchmean", log_target=True)
    expected.backward()
    loss, ours = gradients(loop)
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    assert_same(loop.job.student.exporter.checkpoint(ours), {name: p.grad for name, p in model.named_parameters()})


def test_p26_accumulation_divides_by_all_the_targets(tiny):
    """Examples with 3 and 30 targets give the same gradient in one pass as in two."""
    data = [{"prompt": "The ferry", "completion": "~" * (count - 1)} for count in (3, 30)]
    together, apart = (loop_for("next-token", data, source=tiny("gpt2"), pass_tokens=most) for most in (1000, 1))
    examples = together.job.training.fixed()
    assert [len(example.targets) for example in examples] == [3, 30]
    assert [len(list(loop._passes(examples))) for loop in (together, apart)] == [1, 2]
    (loss, ours), (other_loss, others) = gradients(together), gradients(apart)
    assert loss == pytest.approx(other_loss, rel=1e-6)
    assert_same(ours, others, 2e-5)
    (_, short), (_, long) = (gradients(apart, [example]) for example in examples)
    assert_same(ours, {name: (3 * short[name] + 30 * long[name]) / 33 for name in ours}, 2e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "objective", "lora"), [("ced", "next-token", None), ("t5", "seq2seq", 4), ("bert", "tag", None)]
)
def test_bfloat16_gradients_are_near_float32s(tiny, family, objective, lora, device):
    options = {"source": tiny(family), "lora": lora}
    (loss, exact), (near_loss, near) = (
        gradients(loop_for(objective, rows(objective, 3), device, precision=name, **options))
        for name in ("float32", "bfloat16")
    )
    flat = [torch.cat([gradient.flatten() for gradient in each.values()]) for each in (exact, near)]
    assert near_loss == pytest.approx(loss, rel=0.01) and near_loss != loss
    assert flat[1].dtype == torch.float32 and functional.cosine_similarity(*flat, dim=0) > 0.99


@pytest.mark.parametrize("device", DEVICES)
def test_updates_equal_pytorchs_adamw_with_clipping(device):
    torch.manual_seed(0)
    ours = {
        name: torch.randn(shape, device=device)
        for name, shape in (("a.weight", (5, 7)), ("a.bias", 5), ("tokens", (4, 7)))
    }
    theirs = [weight.clone() for weight in ours.values()]
    groups = [{"params": theirs[:1], "weight_decay": 0.1}, {"params": theirs[1:], "weight_decay": 0}]
    optimizer, reference = AdamW(ours, 0.1), torch.optim.AdamW(groups, 0.05, (0.9, 0.98))
    for step, size in enumerate((3.0, 0.01, 1.0), 1):
        for weight, twin in zip(ours.values(), theirs, strict=True):
            twin.grad = torch.randn_like(weight) * size
            weight.grad = twin.grad.clone()
        optimizer.update(step, 0.05, optimizer.squared_norm().sqrt().item())
        torch.nn.utils.clip_grad_norm_(theirs, 1.0)
        reference.step()
    torch.testing.assert_close(list(ours.values()), theirs)


@pytest.mark.parametrize(
    ("family", "objective"),
    [case for case in CASES if case[0] in ("bert", "distilbert", "roberta", "modernbert", "gpt2", "t5", "bart")],
)
def test_dropout_is_applied_as_often_and_as_strongly_as_in_transformers(tiny, tmp_path, monkeypatch, family, objective):
    source = shutil.copytree(tiny(family), tmp_path / "source")
    config = auto_class(family).from_pretrained(source).config
    names = [name for name in config.to_dict() if ("dropout" in name or "pdrop" in name) and "layerdrop" not in name]
    config.update({name: 0.1 + index / 100 for index, name in enumerate(names)})
    config.save_pretrained(source)
    loop = loop_for(objective, rows(objective, 3, 3), source=source, dropout=None)
    examples = loop.job.training.fixed()[:1]
    model = theirs_for(loop, family, tmp_path / "saved").train()
    model.set_attn_implementation("eager")
    ours, theirs = [], []
    monkeypatch.setattr(dropout._Masked, "apply", lambda x, kept, share: ours.append(round(1 - share, 3)) or x)
    monkeypatch.setattr(functional, "dropout", lambda x, p, *_, **__: theirs.append(round(p, 3)) or x)
    gradients(loop, examples)
    their_loss(model, examples, objective)
    assert ours and ours == [rate for rate in theirs if rate]


def test_dropout_keeps_the_mean_and_follows_the_seed():
    x = torch.ones(300, 301, requires_grad=True)
    torch.manual_seed(1)
    first, second = dropout.drop(x, 0.3), dropout.drop(x, 0.3)
    torch.manual_seed(1)
    assert dropout.drop(x, 0.3).equal(first) and not second.equal(first)
    assert (first == 0).float().mean().item() == pytest.approx(0.3, abs=0.01)
    assert first.mean().item() == pytest.approx(1, abs=0.01)
    assert torch.autograd.grad(first.sum(), x)[0].equal(first)
