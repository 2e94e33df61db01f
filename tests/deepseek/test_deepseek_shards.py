"""Two processes that share out the experts and the Engram tables, against one that has them all."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from stepping import assert_close, load

import fourfold

IDS = np.random.default_rng(2).integers(5, 300, 30).tolist()

WORKER = """
import json, os, sys
from collections import defaultdict
import fourfold
from fourfold.backends import shards
from fourfold.families.packed import Packed
from fourfold.model import projection

folder, out, ids = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
read, found, decode = defaultdict(set), {}, projection.decoded

def decoded(weight, rows, device):
    name = weight.mapped.names[0] if isinstance(weight, Packed) else "a plain weight"
    read[name].update([] if isinstance(rows, slice) else rows.tolist())
    return decode(weight, rows, device)

projection.decoded = shards.decoded = decoded
try:
    plain = {"device": "cpu", "threads": 1, "precision": "float32", "kv": "float32"}
    model = fourfold.load(folder, shard=True, speculate="self", **plain)
    found = {"logits": model.logits(ids).tolist(), "tokens": model.generate(ids, max_tokens=4).token_ids}
finally:
    with open(f"{out}/{os.environ['RANK']}.json", "w") as file:
        json.dump(found | {"read": {name: sorted(rows) for name, rows in read.items()}}, file)
"""


def test_two_processes_equal_one_and_each_reads_only_its_share(small, tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    environment = os.environ | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    one = load(small)
    command = [*launcher, tmp_path / "worker.py", small, tmp_path, json.dumps(IDS)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert_close(first["logits"], one.logits(IDS))
    assert first["tokens"] == list(one.generate(IDS, max_tokens=4).token_ids)

    table, middle = "layers.1.engram.embed.weight", sum(one.checkpoint.spec.encoder.layers[1].engram.hashes.primes) // 2
    assert first["read"][table][-1] < middle <= second["read"].pop(table)[0]
    assert all(".ffn.experts." in name for name in second["read"])
    for found, share in ((first, {0, 1, 2}), (second, {3, 4, 5})):
        names = [name.split(".") for name in found["read"] if ".ffn.experts." in name]
        assert {int(parts[4]) for parts in names if parts[0] == "layers"} == share


def test_one_process_cannot_shard(small, monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(fourfold.Error, match="torchrun"):
        load(small, shard=True)
