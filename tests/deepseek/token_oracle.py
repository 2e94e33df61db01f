"""DeepSeek-V4.1 one token at a time, in float64 NumPy and with nothing rounded. It shares no code with fourfold."""

import json
import math
import re
import unicodedata
from collections import defaultdict
from itertools import islice

import numpy as np
import tokenizers
import torch
from random_checkpoint import primes_from
from safetensors.torch import load_file

_FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def read_weights(folder):
    stored = {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}
    weights = {}
    for name, tensor in stored.items():
        if tensor.dtype == torch.int8:
            pairs = tensor.view(torch.uint8).numpy()
            values = _FP4[np.stack([pairs & 15, pairs >> 4], axis=2).reshape(len(pairs), -1)]
        else:
            values = tensor.float().double().numpy()
        if name.endswith(".weight") and (scale := stored.get(name.removesuffix("weight") + "scale")) is not None:
            scale = (2.0 ** (scale.view(torch.uint8).numpy().astype(int) - 127)).repeat(32, axis=1)
            values = values * (scale if len(scale) == len(values) else scale.repeat(32, axis=0)[: len(values)])
        weights[name.removesuffix(".weight")] = values
    return weights


def _classes(tokenizer):
    labels = []
    for token in range(tokenizer.get_vocab_size()):
        text = tokenizer.decode([token], skip_special_tokens=False)
        plain = unicodedata.normalize("NFD", unicodedata.normalize("NFKC", text))
        plain = re.sub("[ \t\r\n]+", " ", "".join(c for c in plain if not unicodedata.combining(c)).lower())
        labels.append(
            tokenizer.id_to_token(token) if "\ufffd" in text else " " if plain == " " else plain.strip() or text
        )
    order = list(dict.fromkeys(labels))
    return [order.index(label) for label in labels]


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _softmax(x, axis):
    raised = np.exp(x - x.max(axis, keepdims=True))
    return raised / raised.sum(axis, keepdims=True)


def _top(scores, among, count):
    return sorted(sorted(among, key=lambda index: (-scores[index], index))[:count])


class Oracle:
    """Holds one sequence."""

    def __init__(self, folder):
        self.c = type("Config", (), json.loads((folder / "config.json").read_text())["text_config"])
        self.w = read_weights(folder)
        self.w.setdefault("head", self.w["embed"])
        self.classes = _classes(tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")))
        self.tokens, self.windows, self.inputs = [], defaultdict(dict), defaultdict(list)
        self.entries, self.keys = defaultdict(list), defaultdict(list)

    def logits(self, tokens):
        return np.stack([self.feed(token) for token in tokens])

    def prefill_by_one_window(self, tokens):
        """The last token's logits, when the decoder's windows begin one window before the end."""
        first = max(0, len(tokens) - self.c.sliding_window)
        for position, token in enumerate(tokens):
            logits = self.feed(token)
            for layer in range(max(self.c.kv_source_layer_ids), self.c.num_hidden_layers) if position < first else ():
                del self.windows[f"layers.{layer}"][position]
        return logits

    def feed(self, token):
        c, t, taps = self.c, len(self.tokens), {}
        self.tokens.append(token)
        streams, read = self._start(token)
        self.source = self.selected = self.pool = None
        for layer in range(c.num_hidden_layers):
            name = f"layers.{layer}"
            if layer in c.engram_layer_ids:
                streams = self._engram(streams, layer, t)
            taps[layer] = streams.mean(0)
            x = self._norm(f"{name}.attn_norm", read @ streams)
            streams, read = self._write(f"{name}.hc_attn", streams, self._attention(x, layer, t))
            streams, read = self._experts(name, streams, read, c.num_experts_per_tok)
        if c.num_nextn_predict_layers:
            joined = np.concatenate([taps[layer] for layer in c.dspark_target_layer_ids])
            state = self._norm("mtp.0.main_norm", self.w["mtp.0.main_proj"] @ joined)
            for layer in range(c.num_nextn_predict_layers):
                self.windows[f"mtp.{layer}"][t] = self._row(f"mtp.{layer}", state, t, 0)
        return self.w["head"] @ self._norm("norm", read @ streams)

    def draft(self, token):
        """The proposals after `token`, which follows what was fed; their logits; and their confidences."""
        c, w, t = self.c, self.w, len(self.tokens) - 1
        states = [self._start(each) for each in [token] + [c.dspark_noise_token_id] * (c.dspark_block_size - 1)]
        for layer in range(c.num_nextn_predict_layers):
            name = f"mtp.{layer}"
            inputs = [self._norm(f"{name}.attn_norm", read @ streams) for streams, read in states]
            rows = self._window(name, t) + [self._row(name, x, t + 1 + i, 0) for i, x in enumerate(inputs)]
            for i, x in enumerate(inputs):
                written = self._write(f"{name}.hc_attn", states[i][0], self._read(name, x, rows, t + 1 + i, 0))
                states[i] = self._experts(name, *written, c.dspark_num_experts_per_tok)
        found = []
        for streams, read in states:
            hidden, previous = read @ streams, w[f"{name}.markov_head.embed"][token]
            logits = w["head"] @ self._norm(f"{name}.norm", hidden) + w[f"{name}.markov_head.head"] @ previous
            token = int(logits.argmax())
            found.append((token, logits, w[f"{name}.confidence_head.proj"][0] @ np.concatenate([hidden, previous])))
        return tuple(np.array(each) for each in zip(*found, strict=True))

    def _start(self, token):
        return np.tile(self.w["embed"][token], (self.c.hc_mult, 1)), np.eye(self.c.hc_mult)[0]

    def _rms(self, x):
        return np.sqrt((x * x).mean(-1, keepdims=True) + self.c.rms_norm_eps)

    def _norm(self, name, x):
        return self.w[name] * x / self._rms(x)

    def _write(self, name, streams, update):
        n, guard, flat = self.c.hc_mult, self.c.hc_eps, streams.ravel()
        m = (self.w[f"{name}_fn"] @ flat / self._rms(flat)) * self.w[f"{name}_scale"].repeat([n, n, n * n])
        m = m + self.w[f"{name}_base"]
        mixing = _softmax(m[2 * n :].reshape(n, n), 1) + guard
        mixing /= mixing.sum(0) + guard
        for _ in range(self.c.hc_sinkhorn_iters - 1):
            mixing /= mixing.sum(1, keepdims=True) + guard
            mixing /= mixing.sum(0) + guard
        return np.outer(2 * _sigmoid(m[n : 2 * n]), update) + mixing.T @ streams, _sigmoid(m[:n]) + guard

    def _turn(self, x, position, ratio):
        c, turned = self.c, self.c.qk_rope_head_dim
        pairs = np.arange(turned // 2)
        rates = float(c.compress_rope_theta if ratio else c.rope_theta) ** (-2 * pairs / turned)
        if ratio and (yarn := c.rope_scaling):
            trained, base = yarn["original_max_position_embeddings"], c.compress_rope_theta
            low, high = (
                turned * math.log(trained / 2 / math.pi / yarn[b], base) / 2 for b in ("beta_fast", "beta_slow")
            )
            low, high = max(math.floor(low), 0), min(math.ceil(high), turned - 1)
            ramp = np.clip((pairs - low) / max(high - low, 0.001), 0, 1)
            rates = rates * (1 - ramp + ramp / yarn["factor"])
        ends = x[..., -turned:].copy().view(complex) * np.exp(1j * position * rates)
        return np.concatenate([x[..., :-turned], ends.view(float)], axis=-1)

    def _row(self, name, x, t, ratio):
        return self._turn(self._norm(f"{name}.attn.kv_norm", self.w[f"{name}.attn.wkv"] @ x), t, ratio)

    def _window(self, name, t):
        return [self.windows[name][p] for p in range(t - self.c.sliding_window + 1, t + 1) if p in self.windows[name]]

    def _latent(self, name, x):
        return self._norm(f"{name}.attn.q_norm", self.w[f"{name}.attn.wq_a"] @ x)

    def _attention(self, x, layer, t):
        c, name, ratio = self.c, f"layers.{layer}", self.c.compress_ratios[layer]
        self.windows[name][t] = self._row(name, x, t, ratio)
        if layer in c.kv_source_layer_ids:
            self.source = name
            self.inputs[name].append(x)
            if (t + 1) % ratio == 0:
                self._compress(name, np.array(self.inputs[name][-ratio:]), t + 1 - ratio, ratio)
        if layer in c.index_source_layer_ids:
            self._select(x, layer, t, ratio)
        entries = [self.entries[self.source][number] for number in self.selected] if ratio else []
        return self._read(name, x, self._window(name, t) + entries, t, ratio)

    def _compress(self, name, group, first, ratio):
        values = group @ self.w[f"{name}.attn.compressor.wkv"].T
        shares = _softmax(group @ self.w[f"{name}.attn.compressor.wgate"].T, 0) if ratio > 1 else 1
        latent = self._norm(f"{name}.attn.compressor.norm", (shares * values).sum(0))
        key = self._norm(f"{name}.attn.indexer.k_norm", self.w[f"{name}.attn.indexer.wk"] @ latent)
        self.entries[name].append(self._turn(latent, first, ratio))
        self.keys[name].append(self._turn(key, first, ratio))

    def _select(self, x, layer, t, ratio):
        c, name = self.c, f"layers.{layer}"
        q = (self.w[f"{name}.attn.indexer.wq_b"] @ self._latent(name, x)).reshape(c.index_n_heads, -1)
        q, weights = self._turn(q, t, ratio), self.w[f"{name}.attn.indexer.weights_proj"] @ x / math.sqrt(q.size)
        scores = [weights @ np.maximum(0, q @ key) for key in self.keys[self.source]]
        eligible, size = range(len(scores)), c.candidate_block_size
        if layer == c.candidate_source_layer_id:
            ratings = [max(scores[first : first + size]) for first in eligible[::size]]
            self.pool = [*_top(ratings, range(len(ratings) - 1), c.candidate_topk_blocks - 1), len(ratings) - 1]
        elif self.pool is not None:
            eligible = [number for number in eligible if number // size in self.pool]
        self.selected = _top(scores, eligible, c.index_topk)

    def _read(self, name, x, rows, t, ratio):
        c, w, rows = self.c, self.w, np.array(rows)
        q = self._turn((w[f"{name}.attn.wq_b"] @ self._latent(name, x)).reshape(-1, c.head_dim), t, ratio)
        raised = np.exp(q @ rows.T / math.sqrt(c.head_dim))
        heads = self._turn(raised @ rows / (raised.sum(1) + np.exp(w[f"{name}.attn.attn_sink"]))[:, None], -t, ratio)
        groups = zip(np.split(w[f"{name}.attn.wo_a"], c.o_groups), heads.reshape(c.o_groups, -1), strict=True)
        return w[f"{name}.attn.wo_b"] @ np.concatenate([matrix @ group for matrix, group in groups])

    def _experts(self, name, streams, read, active):
        c, w, x = self.c, self.w, self._norm(f"{name}.ffn_norm", read @ streams)
        logits, limit = w[f"{name}.ffn.gate"] @ x, c.swiglu_limit or math.inf
        kinds = {
            "sqrtsoftplus": np.logaddexp(0, logits) ** 0.5,
            "softmax": _softmax(logits, 0),
            "sigmoid": _sigmoid(logits),
        }
        scores = kinds[c.scoring_func]
        chosen = _top(scores + w[f"{name}.ffn.gate.bias"], range(len(scores)), active)
        total = scores[chosen].sum() + 1e-20 if c.norm_topk_prob and active > 1 else 1
        shares = {f"experts.{e}": c.routed_scaling_factor * scores[e] / total for e in chosen} | {"shared_experts": 1}
        update = 0
        for expert, share in shares.items():
            gate, down, up = (w[f"{name}.ffn.{expert}.w{index}"] for index in (1, 2, 3))
            gate = np.minimum(gate @ x, limit)
            update = update + down @ (share * gate * _sigmoid(gate) * np.clip(up @ x, -limit, limit))
        return self._write(f"{name}.hc_ffn", streams, update)

    def _engram(self, streams, layer, t):
        c, name, longest = self.c, f"layers.{layer}.engram", self.c.engram_max_ngram_size
        columns, place = (longest - 1) * c.engram_n_heads, c.engram_layer_ids.index(layer)
        primes = list(islice(primes_from(c.engram_vocab_size), place * columns, (place + 1) * columns))
        bound = (2**63 - 1) // c.engram_compressed_vocab_size // 2
        drawn = np.random.default_rng(10007 * layer).integers(0, bound, longest, dtype=np.int64).tolist()
        rows, hashed = [], 0
        for back in range(longest):
            hashed ^= self.classes[self.tokens[t - back] if back <= t else c.engram_pad_token_id] * (
                2 * drawn[back] + 1
            )
            for _ in range(c.engram_n_heads if back else 0):
                rows.append(sum(primes[: len(rows)]) + hashed % primes[len(rows)])
        *keys, value = (self.w[f"{name}.wkv"] @ self.w[f"{name}.embed"][rows].ravel()).reshape(c.hc_mult + 1, -1)
        keys = np.array(keys)
        product = (streams * self.w[f"{name}.q_weight"] * self.w[f"{name}.k_weight"] * keys).sum(1, keepdims=True)
        product /= self._rms(streams) * self._rms(keys) * math.sqrt(c.hidden_size)
        return streams + _sigmoid(np.copysign(np.sqrt(np.maximum(abs(product), 1e-6)), product)) * value
