import json

import pytest

pytest.importorskip("ray")

from fourfold.cluster.affinity import Affinity, prefix_names


def names(text, key=b"", **body):
    return prefix_names(key, json.dumps({"messages": [{"role": "user", "content": text}]} | body).encode())


def send(affinity, prompt, replicas="abc", finish=True):
    best = affinity.rank(replicas, prompt)[0]
    affinity.started(best, prompt)
    if finish:
        affinity.ended(best)
    return best


def test_a_prompt_goes_where_the_most_of_it_has_been():
    affinity = Affinity()
    homes = [send(affinity, names(letter * 300)) for letter in "xyz"]
    assert sorted(homes) == list("abc")
    assert [send(affinity, names(letter * 300 + "more" * 99)) for letter in "zyx"] == homes[::-1]
    assert send(affinity, names("x" * 300), set("abc") - {homes[0]}) != homes[0]


def test_one_popular_prefix_still_fills_every_replica():
    affinity = Affinity()
    chosen = [send(affinity, names("system" * 99 + f"{n}" * 300), finish=False) for n in range(60)]
    assert chosen[:3] == ["a"] * 3 and min(map(chosen.count, "abc")) >= 14
    assert [send(affinity, names("system" * 99 + f"{n}" * 300)) for n in (0, 59)] == [chosen[0], chosen[59]]


def test_keys_salts_and_models_share_no_name():
    kinds = [names("x" * 300, **other) for other in ({}, {"key": b"k"}, {"cache_salt": "s"}, {"model": "m"})]
    assert len({name for kind in kinds for name in kind}) == 8


@pytest.mark.parametrize("body", [b"", b"[1]", b"\xff", b"[" * 10**5, b'{"input": "x"}', b'{"prompt": "\\ud800"}'])
def test_a_body_with_no_prompt_has_no_names(body):
    assert prefix_names(b"", body) == []
