"""Small seeded random checkpoints of every family, saved by transformers, with small real tokenizers.

No size is a multiple of 64, windows are shorter than a sentence, and norms and biases are far from their initial
values, so that a mistake in any of them shows. Heads: "tokens", "classes", "tags", "spans", or None for the base model.
"""

import functools
import io
import json
import string

import sentencepiece
import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from fourfold import spec
from fourfold.families.own import config_for
from fourfold.model import Transformer

VOCABULARY = 331
CONTEXT = 150
WINDOW = 8

TEXT = [
    "The ferry leaves the island at noon, and the train reaches Lisbon in the evening.",
    "A cat sleeps on the warm wall while the weather is mild. Tea is ready!",
    "The capital of France is Paris. How long do bees live? A worker bee lives about six weeks in summer.",
    "This movie was not bad at all. Le chat dort. Die Katze schläft. Translate to German: summarize this.",
]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)

_COMMON = {"hidden_size": 48, "num_attention_heads": 4, "num_hidden_layers": 2, "max_position_embeddings": CONTEXT}
_BERT = _COMMON | {"intermediate_size": 76}
_BYTE_IDS = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
_ROBERTA = _BERT | _BYTE_IDS | {"max_position_embeddings": CONTEXT + 2}
_LLAMA = _BERT | _BYTE_IDS | {"num_key_value_heads": 2}
_QWEN = _LLAMA | {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
_GEMMA = _LLAMA | {
    "head_dim": 20,
    "query_pre_attn_scalar": 17,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"],
}
_T5 = {"d_model": 48, "d_kv": 10, "d_ff": 76, "num_layers": 2, "num_heads": 3, "decoder_start_token_id": 0}
_T5 |= {"relative_attention_num_buckets": 12, "relative_attention_max_distance": 20}
_BART = {"d_model": 48, "max_position_embeddings": CONTEXT, "encoder_layers": 2, "decoder_layers": 2}
_BART |= {"encoder_attention_heads": 4, "decoder_attention_heads": 3, "encoder_ffn_dim": 76, "decoder_ffn_dim": 68}
_DEBERTA = _BERT | {
    "relative_attention": True,
    "position_biased_input": False,
    "pos_att_type": ["p2c", "c2p"],
    "position_buckets": 12,
    "max_relative_positions": 30,
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_VISION |= {"image_size": 8, "patch_size": 4}

# By model type: the config, and the kind of tokenizer.
FAMILIES = {
    "bert": (_BERT, "wordpiece"),
    "roberta": (_ROBERTA | {"type_vocab_size": 1}, "roberta"),
    "xlm-roberta": (_ROBERTA | {"type_vocab_size": 1}, "roberta"),
    "distilbert": (
        {"dim": 48, "n_heads": 4, "n_layers": 2, "hidden_dim": 76, "max_position_embeddings": CONTEXT},
        "wordpiece",
    ),
    "mpnet": (_ROBERTA, "roberta"),
    "modernbert": (
        _BERT | _BYTE_IDS | {"cls_token_id": 0, "sep_token_id": 2, "local_attention": WINDOW, "num_hidden_layers": 4},
        "roberta",
    ),
    "deberta-v2": (_DEBERTA, "wordpiece"),
    "gpt2": (_COMMON | _BYTE_IDS, "bytes"),
    "llama": (_LLAMA, "chat"),
    "mistral": (_LLAMA | {"sliding_window": WINDOW}, "chat"),
    "qwen2": (_QWEN, "chat"),
    "qwen3": (_QWEN | {"head_dim": 20}, "chat"),
    "gemma3_text": (_GEMMA, "chat"),
    "gemma3": (
        {"text_config": _GEMMA | {"vocab_size": VOCABULARY}, "vision_config": _VISION, "mm_tokens_per_image": 4},
        "chat",
    ),
    "t5": (_T5, "t5"),
    "mt5": (_T5, "t5"),
    "bart": (_BART, "roberta"),
    "marian": (
        _BART
        | {"pad_token_id": 2, "decoder_start_token_id": 2, "scale_embedding": True, "activation_function": "swish"},
        "marian",
    ),
}
ENCODERS = ("bert", "roberta", "xlm-roberta", "distilbert", "mpnet", "modernbert", "deberta-v2")
ENCODER_DECODERS = ("t5", "mt5", "bart", "marian")
_LABELS = {"classes": ["negative", "neutral", "positive"], "tags": ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]}


def auto_class(family, head="tokens"):
    """The transformers class that loads such a checkpoint."""
    tokens = "MaskedLM" if family in ENCODERS else "Seq2SeqLM" if family in ENCODER_DECODERS else "CausalLM"
    tasks = {"tokens": tokens, "classes": "SequenceClassification", "tags": "TokenClassification"}
    tasks |= {"spans": "QuestionAnswering", "encoder": "TextEncoding"}
    return getattr(transformers, f"AutoModelFor{tasks[head]}" if head else "AutoModel")


def save(folder, family, head="tokens", **overrides):
    if family == "ced":
        return _save_ced(folder, **overrides)
    settings, tokenizer = FAMILIES[family]
    settings = json.loads(json.dumps({"vocab_size": VOCABULARY} | settings)) | overrides
    if head in _LABELS and not {"num_labels", "id2label"} & set(settings):
        settings["id2label"] = dict(enumerate(_LABELS[head]))
    if "id2label" in settings:
        settings.setdefault("label2id", {label: int(index) for index, label in settings["id2label"].items()})
    model = auto_class(family, head).from_config(transformers.AutoConfig.for_model(family, **settings))
    randomise(model, transposed=family == "gpt2", unit_norms="gemma" not in family)
    model.save_pretrained(folder)
    _save_tokenizer(folder, tokenizer)
    return folder


@torch.no_grad()
def randomise(model, transposed=False, unit_norms=True, seed=0):
    """Keep every layer's output near unit scale, so that no path through the model is drowned by another."""
    generator = torch.Generator().manual_seed(seed)
    biases = [(name, buffer) for name, buffer in model.named_buffers() if name == "final_logits_bias"]
    for name, tensor in [*model.named_parameters(), *biases]:
        noise = torch.randn(tensor.shape, generator=generator)
        if "embed_positions" in name and not tensor.requires_grad:  # sinusoids, which are not saved
            continue
        if name.endswith("bias"):
            tensor.copy_(0.1 * noise)
        elif tensor.ndim == 1:
            tensor.copy_(unit_norms + 0.2 * noise)
        elif "relative_attention_bias" in name:
            tensor.copy_(noise)
        else:
            inputs = len(tensor) if transposed and ".c_" in name else tensor[0].numel()
            tensor.copy_(noise * inputs**-0.5 * (0.4 if name.endswith("Attention.q.weight") else 1))


def ced_spec(window=WINDOW, encoder_layers=2, decoder_layers=2, context=CONTEXT):
    """A causal encoder, then decoder layers that each read a short window of their own and one shared memory."""
    norm = spec.Norm("rms", 1e-6)
    norms = spec.Norms(input=norm)
    keys = spec.Keys(2, 12, 12, spec.Rotary(tuple(10000 ** (-pair / 6) for pair in range(6))))
    shared = spec.Keys(1, 20, 14, spec.Rotary((1.0, 0.1, 0.01)))

    def layer(*sources):
        return spec.Layer(spec.Attention(4, sources, 12**-0.5, norms), spec.FeedForward(76, "silu", norms, gated=True))

    upper = layer(spec.Source(keys, spec.Visibility(window - 1, 0)), spec.Source(shared, spec.CAUSAL, "memories.0"))
    return spec.ModelSpec(
        VOCABULARY,
        48,
        context,
        encoder=spec.Stack(spec.Embedding(), (layer(spec.Source(keys, spec.CAUSAL)),) * encoder_layers, norm),
        decoder=spec.Stack(None, (upper,) * decoder_layers, norm),
        memories=(spec.Memory(shared),),
        heads={"tokens": spec.Head("decoder", (spec.Dense(VOCABULARY),))},
    )


def _save_ced(folder, **sizes):
    model = Transformer(ced_spec(**sizes))
    randomise(model)
    save_file(model.state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config_for(model.spec)))
    (folder / "generation_config.json").write_text(json.dumps(_BYTE_IDS))
    _save_tokenizer(folder, "chat")
    return folder


def _save_tokenizer(folder, kind):
    if kind == "marian":
        return _save_marian_tokenizer(folder)
    _tokenizer(kind).save_pretrained(folder)


@functools.cache
def _tokenizer(kind):
    if kind == "wordpiece":
        letters = string.ascii_lowercase + string.digits
        words = sorted(set(" ".join(TEXT).lower().translate(str.maketrans("", "", string.punctuation)).split()))
        pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.punctuation, *letters, *words]
        pieces = dict.fromkeys(pieces + [f"##{ending}" for ending in (*letters, "ing", "ed", "er")])
        pieces = [*pieces, *(f"word{index}" for index in range(VOCABULARY - len(pieces)))]
        return transformers.BertTokenizer({piece: index for index, piece in enumerate(pieces)})
    if kind == "t5":
        model = sentencepiece.SentencePieceProcessor(model_proto=spm_model())
        pieces = [(model.id_to_piece(index), model.get_score(index)) for index in range(len(model))]
        pieces += [(f"▁word{index}", -20.0) for index in range(VOCABULARY - len(pieces))]
        return transformers.T5Tokenizer(pieces, extra_ids=0, model_max_length=CONTEXT)
    backend = tokenizers.ByteLevelBPETokenizer()
    specials = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    backend.train_from_iterator(TEXT, VOCABULARY, min_frequency=1, special_tokens=specials, show_progress=False)
    model = json.loads(backend.to_str())["model"]
    vocabulary, merges = model["vocab"], [tuple(pair) for pair in model["merges"]]
    if kind == "roberta":
        return transformers.RobertaTokenizer(vocabulary, merges)
    names = dict(zip(("bos_token", "pad_token", "eos_token", "unk_token"), specials, strict=False))
    backend = tokenizers.Tokenizer.from_str(backend.to_str())
    if kind == "chat":
        backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", "<s> $A $B", [("<s>", 0)])
        names["chat_template"] = CHAT_TEMPLATE
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **names)


@functools.cache
def spm_model(lines=tuple(TEXT), alphabet=string.ascii_letters + string.digits + string.punctuation):
    """A SentencePiece model with T5's special ids."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*lines * 3, " ".join(alphabet)]),
        model_writer=model,
        vocab_size=150,
        hard_vocab_limit=False,
        character_coverage=1.0,
        num_threads=1,
        minloglevel=2,
        **{"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1},
    )
    return model.getvalue()


def _save_marian_tokenizer(folder):
    """Two SentencePiece models under one vocabulary, whose ids are neither's."""
    pieces = set()
    for name, model in (("source", spm_model(tuple(TEXT[:3]))), ("target", spm_model(tuple(TEXT[2:])))):
        (folder / f"{name}.spm").write_bytes(model)
        processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        pieces |= {processor.id_to_piece(index) for index in range(3, len(processor))}
    pieces = ["</s>", "<unk>", "<pad>", ">>fra<<", *sorted(pieces - {"Z"})]
    pieces += [f"▁word{index}" for index in range(VOCABULARY - len(pieces))]
    (folder / "vocab.json").write_text(json.dumps({piece: index for index, piece in enumerate(pieces)}))
    settings = {"tokenizer_class": "MarianTokenizer", "source_lang": "en", "target_lang": "fr"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
