"""Small encoders as checkpoints, made from a seed, and their definition in NumPy."""

import json
import zlib

import numpy as np
from golden_checkpoints import edit_json, write_safetensors
from scipy.special import erf, expit, softmax
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

WIDTH, HEADS, INNER, EXPERTS, LENGTH = 64, 4, 96, 4, 80
_LETTERS = "abcdefghijklmnopqrstuvwxyz0123456789.,?é東"
_SIZES = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "intermediate_size": INNER, "num_hidden_layers": 2}
_SIZES |= {"vocab_size": 100, "max_position_embeddings": LENGTH, "type_vocab_size": 2, "layer_norm_eps": 1e-5}
_NOMIC = {"architectures": ["NomicBertModel"], "model_type": "nomic_bert", "n_layer": 2, "n_head": HEADS}
_NOMIC |= {"n_embd": WIDTH, "n_inner": INNER, "n_positions": LENGTH, "vocab_size": 100, "type_vocab_size": 2}
_NOMIC |= {"rotary_emb_base": 1000, "layer_norm_epsilon": 1e-5, "activation_function": "swiglu"}
_ROBERTA = _SIZES | {"model_type": "xlm-roberta", "pad_token_id": 1, "type_vocab_size": 1}
CONFIGS = {
    "bert": _SIZES | {"architectures": ["BertModel"], "model_type": "bert"},
    "bert-reranker": _SIZES
    | {"architectures": ["BertForSequenceClassification"], "model_type": "bert", "num_labels": 1},
    "roberta": _ROBERTA | {"architectures": ["XLMRobertaModel"]},
    "roberta-reranker": _ROBERTA | {"architectures": ["XLMRobertaForSequenceClassification"], "num_labels": 1},
    "nomic": _NOMIC,
    "nomic-moe": _NOMIC
    | {"activation_function": "gelu", "num_experts": EXPERTS, "moe_top_k": 2, "moe_every_n_layers": 2},
}


class Encoder:
    """Its tensors come into being as the definition asks for them."""

    def __init__(self, case):
        self.case, self.config, self.tensors = case, CONFIGS[case], {}
        self.tokenizer = _unigram() if "roberta" in case else _word_pieces()
        self.prefix = f"{case.partition('-')[0]}." * ("reranker" in case)

    def write(self, folder, pooling="mean_tokens"):
        self.score("a", "b") if self.prefix else self.states("a")
        (folder / "1_Pooling").mkdir(parents=True)
        stored = {name: ("F32", each.shape, each.astype("<f4").tobytes()) for name, each in self.tensors.items()}
        write_safetensors(folder / "model.safetensors", stored)
        edit_json(folder / "config.json", **self.config)
        self.tokenizer.save(str(folder / "tokenizer.json"))
        edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
        if not self.prefix:
            write_pooling(folder, pooling)
        return folder

    def states(self, *texts, experts=2):
        """[tokens, width] for a text or a pair."""
        encoded, is_nomic = self.tokenizer.encode(*texts), "nomic" in self.case
        h = self._tensor("embeddings.word_embeddings.weight", 100, WIDTH)[encoded.ids]
        h = (
            h
            + self._tensor("embeddings.token_type_embeddings.weight", self.config["type_vocab_size"], WIDTH)[
                encoded.type_ids
            ]
        )
        if not is_nomic:
            h = (
                h
                + self._tensor("embeddings.position_embeddings.weight", LENGTH, WIDTH)[2 * ("roberta" in self.case) :][
                    : len(h)
                ]
            )
        h = self._norm("emb_ln" if is_nomic else "embeddings.LayerNorm", h)
        for layer in range(2):
            h = (
                self._nomic(f"encoder.layers.{layer}.", h, experts)
                if is_nomic
                else self._bert(f"encoder.layer.{layer}.", h)
            )
        return h

    def score(self, query, document):
        names = (
            ("classifier.dense", "classifier.out_proj") if "roberta" in self.case else ("pooler.dense", "classifier")
        )
        return self._linear(names[1], np.tanh(self._linear(names[0], self.states(query, document)[0], WIDTH)), 1)[0]

    def _bert(self, at, h):
        mixed = _attention(
            *(self._linear(f"{at}attention.self.{part}", h, WIDTH) for part in ("query", "key", "value"))
        )
        h = self._norm(f"{at}attention.output.LayerNorm", h + self._linear(f"{at}attention.output.dense", mixed, WIDTH))
        inner = _gelu(self._linear(f"{at}intermediate.dense", h, INNER))
        return self._norm(f"{at}output.LayerNorm", h + self._linear(f"{at}output.dense", inner, WIDTH))

    def _nomic(self, at, h, count):
        is_moe = "moe" in self.case
        q, k, v = np.split(self._linear(f"{at}attn.Wqkv", h, 3 * WIDTH, is_moe), 3, axis=1)
        mixed = self._linear(f"{at}attn.out_proj", _attention(_turned(q), _turned(k), v), WIDTH, is_moe)
        h = self._norm(f"{at}norm1", h + mixed)
        if not is_moe:
            up, gate = (self._linear(f"{at}mlp.{name}", h, INNER, False) for name in ("fc11", "fc12"))
            y = self._linear(f"{at}mlp.fc2", up * gate * expit(gate), WIDTH, False)
        elif at.endswith("0."):
            y = self._linear(f"{at}mlp.fc2", _gelu(self._linear(f"{at}mlp.fc1", h, INNER)), WIDTH)
        else:
            scores = softmax(self._linear(f"{at}mlp.router.layer", h, EXPERTS, False), axis=1)
            scores *= scores >= np.sort(scores)[:, -count, None]
            ups, downs = (self._tensor(f"{at}mlp.experts.mlp.w{n}", EXPERTS * INNER, WIDTH) for n in (1, 2))
            y = (_gelu(h @ ups.T) * scores.repeat(INNER, axis=1)) @ downs + self._tensor(f"{at}mlp.experts.bias", WIDTH)
        return self._norm(f"{at}norm2", h + y)

    def _linear(self, name, x, rows, has_bias=True):
        return x @ self._tensor(f"{name}.weight", rows, x.shape[-1]).T + (
            self._tensor(f"{name}.bias", rows) if has_bias else 0
        )

    def _norm(self, name, x):
        standard = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return standard * self._tensor(f"{name}.weight", WIDTH) + self._tensor(f"{name}.bias", WIDTH)

    def _tensor(self, name, *shape):
        if (name := name if "classifier" in name else self.prefix + name) not in self.tensors:
            normal = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
            self.tensors[name] = normal / shape[1] ** 0.5 if len(shape) > 1 else normal / 4 + name.endswith("weight")
        return self.tensors[name]


def write_pooling(folder, pooling):
    modules = {"Transformer": "", "Pooling": "1_Pooling"}
    listed = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in modules.items()]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    edit_json(folder / "1_Pooling" / "config.json", **{f"pooling_mode_{pooling}": True})


def _gelu(x):
    return x * (1 + erf(x / 2**0.5)) / 2


def _turned(x):
    first, second = np.split(x.reshape(len(x), HEADS, -1), 2, axis=2)
    angles = np.arange(len(x))[:, None, None] * 1000.0 ** -np.linspace(0, 1, first.shape[2], False)
    turned = (first + 1j * second) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], axis=2)


def _attention(q, k, v):
    q, k, v = (each.reshape(len(each), HEADS, -1).swapaxes(0, 1) for each in (q, k, v))
    return (softmax(q @ k.swapaxes(1, 2) / q.shape[2] ** 0.5, axis=2) @ v).swapaxes(0, 1).reshape(-1, WIDTH)


def _word_pieces():
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
    pieces = [*specials, "the", "tide", "##ing", *_LETTERS, *(f"##{letter}" for letter in _LETTERS)]
    tokenizer = Tokenizer(models.WordPiece({piece: id for id, piece in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(specials)
    return tokenizer


def _unigram():
    specials = ["<s>", "<pad>", "</s>", "<unk>"]
    pieces = [*specials, "▁the", "▁tide", "ing", "▁", *_LETTERS]
    tokenizer = Tokenizer(models.Unigram([(piece, -1 - id / 8) for id, piece in enumerate(pieces)], unk_id=3))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    frame = [("<s>", 0), ("</s>", 2)]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", "<s> $A </s> </s> $B </s>", frame)
    tokenizer.add_special_tokens(specials)
    return tokenizer
