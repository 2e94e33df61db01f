"""A new model from a config: all of it learns, and what is saved is the model that was trained."""

import json

import numpy as np
import pytest
import random_checkpoint
import torch
from safetensors.torch import load_file
from stepping import assert_close, load
from token_oracle import Oracle

import fourfold
from fourfold.batch import Batch, Span
from fourfold.cli import main
from fourfold.families import open_checkpoint
from fourfold.training.deepseek_losses import DeepSeekKernels
from fourfold.training.job import prepare
from fourfold.training.learner import Learner
from fourfold.training.options import checked
from fourfold.training.world import World

SHAPE = dict(
    num_hidden_layers=3, compress_ratios=[2, 1, 1], kv_source_layer_ids=[0, 1], index_source_layer_ids=[0, 1, 2]
)
SHAPE |= dict(candidate_source_layer_id=1, engram_layer_ids=[0], dspark_target_layer_ids=[1, 2], hc_sinkhorn_iters=2)
CONFIG = {
    "model_type": "deepseek_v41",
    "text_config": random_checkpoint.SMALL | SHAPE | {"num_nextn_predict_layers": 1},
}
LETTERS = "abcdefghijklmnopqrstuvwxyz"
ROWS = [{"text": " ".join((LETTERS * 2)[first : first + 20])} for first in range(26)]
COMMON = {"objective": "next-token", "device": "cpu", "threads": 1, "precision": "float32", "batch_size": 4}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    return fourfold.train(
        folder, data=ROWS, config=CONFIG, steps=30, learning_rate=0.01, weight_decay=0, validation=False, **COMMON
    )


def untrained(workspace):
    torch.manual_seed(0)
    return prepare(ROWS, False, checked({"config": CONFIG, **COMMON}), workspace)


def test_every_trainable_parameter_moves(trained, tmp_path):
    start = fourfold.train(tmp_path, data=ROWS, config=CONFIG, steps=1, learning_rate=1e-12, validation=False, **COMMON)
    assert start.losses[0] == trained.losses[0]
    before, after = (load_file(run.folder / "model.safetensors") for run in (start, trained))
    still = [name for name in before if (before[name] - after[name]).abs().max() < 1e-4]
    assert still == [name for name in before if name.endswith("gate.bias_vl")]  # which only images would use


def test_the_result_generates_what_it_learned_and_drafts_it(trained):
    assert trained.losses[-1] < trained.losses[0] / 4
    model = load(trained.folder, "cache", speculate="self")
    assert model.generate("c d e f", max_tokens=10).text == " g h i j k l m n o p"
    usage = model.engine.usage()
    assert usage.accepted_tokens > usage.drafted_tokens / 2


def test_the_result_is_in_the_published_layout(trained):
    ids = list(range(260, 280))
    assert_close(load(trained.folder).logits(ids), Oracle(trained.folder).logits(ids))


def test_the_side_losses_reach_only_what_the_next_token_does_not(tmp_path):
    job = untrained(tmp_path)
    learner, examples = Learner(job, torch.float32, World(torch.device("cpu"))), job.training.examples[:3]
    names, weights = zip(*((n, w) for n, w in learner.model.named_parameters() if w.requires_grad), strict=True)
    kernels = learner.kernels()
    logits = learner.project(examples, kernels).logits()
    side, main = (
        torch.autograd.grad(loss, weights, allow_unused=True, retain_graph=True)
        for loss in (kernels.side_loss(), logits.square().sum())
    )
    for name, from_side, from_main in zip(names, side, main, strict=True):
        aside = name.startswith("drafter.") or ".index" in name or name.endswith("router.bias")
        assert (from_side is not None, from_main is not None) == (aside, not aside), name


def test_indexers_learn_to_rank_as_attention_does_and_routers_to_spread_the_load(tmp_path):
    job = untrained(tmp_path)
    model = Learner(job, torch.float32, World(torch.device("cpu"))).model
    for name, weight in model.named_parameters():
        weight.requires_grad_((".index" in name or name.endswith("router.bias")) and "drafter" not in name)
        if name.endswith("query_up.weight"):
            weight.mul_(4)  # so that attention has preferences
    router = model.encoder.layers[0].feed_forward.router
    router.bias.data[0] = 0.4
    batch = Batch([Span(each.tokens.tolist(), range(len(each.tokens))) for each in job.training.examples[:4]])
    optimizer, chosen, losses = torch.optim.Adam([w for w in model.parameters() if w.requires_grad], 0.02), [], []
    router.register_forward_hook(lambda _, __, routes: chosen.append((routes[:, :2] == 0).sum().item() / len(routes)))
    for _ in range(15):
        kernels = DeepSeekKernels(torch.float32, model)
        with kernels.running():
            model("tokens", batch, kernels.cache())
        losses.append(sum(kernels.index_losses).item())
        optimizer.zero_grad(set_to_none=False)
        kernels.side_loss().backward()
        optimizer.step()
    assert losses[-1] < 0.5 * losses[0]
    assert chosen[0] > 0.9 and chosen[-1] < 0.5


def test_a_quantised_checkpoint_trains_on_from_the_loss_that_it_has(small, tmp_path):
    text = "a few words to learn"
    run = fourfold.train(tmp_path, data=[{"text": text}], source=small, steps=1, validation=False, **COMMON)
    model = load(small, "cache")
    ids = [*model.checkpoint.tokenizer.encode(text), 1]
    chances = torch.from_numpy(model.logits(ids[:-1])).log_softmax(1)[range(len(ids) - 1), ids[1:]]
    assert run.losses[0] == pytest.approx(-chances.mean().item(), abs=0.02)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
    assert np.isfinite(load(tmp_path).logits(ids)).all()


def test_the_command_takes_a_config_file(tmp_path, request, capsys):
    (tmp_path / "text.txt").write_text(ROWS[0]["text"])
    config = request.config.rootpath / "examples" / "deepseek-v41-small.json"
    options = ["--objective", "next-token", "--data", tmp_path / "text.txt", "--steps", 1, "--threads", 1]
    assert main(map(str, ["train", tmp_path / "out", "--config", config, *options, "--device", "cpu"])) == 0
    assert open_checkpoint(tmp_path / "out").spec.drafter.block == 4


VAST = {"hidden_size": 2**24, "moe_intermediate_size": 2**24, "n_routed_experts": 2**16}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"config": {"model_type": "llama"}}, "deepseek_v41"),
        ({"config": CONFIG, "layers": 4}, "Leave out layers"),
        ({"config": CONFIG, "dropout": 0.1}, "no dropout"),
        ({"config": CONFIG, "objective": "mlm"}, "cannot learn mlm"),
        ({"config": CONFIG | {"text_config": CONFIG["text_config"] | {"engram_vocab_size": 2**32}}}, "needs .* [GT]iB"),
        ({"config": CONFIG | {"text_config": CONFIG["text_config"] | VAST}}, "no machine holds"),
    ],
)
def test_what_cannot_be_trained_is_refused(tmp_path, options, message):
    with pytest.raises(fourfold.Error, match=message):
        fourfold.train(tmp_path / "out", data=ROWS, steps=1, **COMMON | options)
