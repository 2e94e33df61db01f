import numpy as np
import pytest
from toy import generate, toy_engine

from fourfold.engine import reductions
from fourfold.engine.options import Options
from fourfold.engine.sampling import sample, uniforms


@pytest.mark.parametrize("seed", range(30))
def test_top_and_log_sum_exp_equal_the_slow_way(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 6), rng.choice([5, 64, 331, 4099, 50257])
    rows = rng.normal(0, 5, shape).astype(np.float32)
    rows = rows.round() if seed % 3 == 0 else rows  # ties
    assert np.allclose(reductions.log_sum_exp(rows), np.logaddexp.reduce(rows.astype(float), 1), atol=1e-5)
    rows[rng.random(shape) < rng.choice([0, 0.5, 0.999])] = -np.inf
    offsets, count = rng.normal(0, 2, len(rows)) if seed % 2 else None, int(rng.choice([1, 8, 100]))
    values = (rows if offsets is None else rows + offsets[:, None]).ravel()
    best = [place for place in np.argsort(-values, kind="stable")[:count] if np.isfinite(values[place])]
    assert reductions.top(rows, count, offsets) == (values[best].tolist(), best)


def test_a_draw_never_lands_on_a_token_with_no_weight():
    weights = np.zeros(1000, np.float32)
    weights[[300, 700]] = 0.1, 0.3
    assert [reductions.draw(weights, uniform) for uniform in (0, 0.24, 0.26, 1)] == [300, 300, 700, 700]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 0.6, "top_k": 7},
        {"temperature": 1.3, "top_p": 0.6},
        {"temperature": 1.0, "min_p": 0.1},
        {"temperature": 1.5, "top_k": 40, "top_p": 0.8, "min_p": 0.2},
    ],
    ids=str,
)
def test_samples_follow_the_distribution_that_transformers_defines(settings):
    import torch
    from transformers.generation import logits_process as warpers

    row = np.random.default_rng(1).normal(0, 2.5, 600).astype(np.float32)
    scores = torch.tensor(row)[None]
    for name, warper in (("temperature", "Temperature"), ("top_k", "TopK"), ("top_p", "TopP"), ("min_p", "MinP")):
        if name in settings:
            scores = getattr(warpers, f"{warper}LogitsWarper")(settings[name])(None, scores)
    draws, options = 4000, Options(**settings)
    expected = scores[0].softmax(0).numpy() * draws
    drawn = [sample(row.copy(), options, uniforms(0, 0, index), reductions) for index in range(draws)]
    counts = np.bincount(drawn, minlength=len(row))
    assert not counts[expected == 0].any()
    common = expected >= 10
    observed, wanted = (np.append(each[common], each[~common].sum() + 1e-9) for each in (counts, expected))
    chi_square, freedom = ((observed - wanted) ** 2 / wanted).sum(), common.sum()
    assert chi_square < freedom + 4 * np.sqrt(2 * freedom)


def test_a_seed_fixes_the_samples_and_no_seed_does_not():
    def samples(**options):
        results = generate(toy_engine(), [[2], [2]], temperature=2, min_tokens=20, max_tokens=20, **options)
        return [result.token_ids for (result,) in results]

    first, second = samples(seed=0)
    assert first == second == samples(seed=0)[0]
    assert first != samples(seed=1)[0] != samples(seed=-1)[0]
    first, second = samples()
    assert first != second
