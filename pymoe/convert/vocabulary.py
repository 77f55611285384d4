"""A checkpoint's tokenizer, chat template and sampling defaults, as GGUF metadata."""

import base64
import re
from typing import Any

import numpy as np
from gguf import TokenType
from tokenizers import Tokenizer

from pymoe.checkpoints.chat import stop_ids, template_keys, token_ids
from pymoe.checkpoints.settings import Settings, read_json
from pymoe.checkpoints.tokenizer import read_tokenizer, tokenizer_settings
from pymoe.convert.checkpoint import Description
from pymoe.errors import ModelError
from pymoe.text.splitting import RULES

_ROLES = {"unk": "unknown", "pad": "padding"}
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
#: Markers that many tokenizers do not flag as special, though no user's text should produce them.
_MARKER = re.compile(r"<\|.*\|>|<｜.*｜>|<unused.*>|<pad>|<mask>")
#: Any two different splitting rules cut this differently.
_PROBE = (
    "It's CamelCase, I'LL say: 1234567 or  89!\n/path (naïve) ×+= a_b\r\n\n\t 5 end.  \n  z "
    "नमस्ते 日本語のテキスト 한국어，«x»  "
)


def vocabulary_keys(checkpoint: Description) -> dict[str, Any]:
    folder, family = checkpoint.folder, checkpoint.family
    tokenizer, merges = read_tokenizer(folder, family.splitting_rule, family.is_encoder)
    if family.is_encoder:
        return {f"tokenizer.ggml.{key}": value for key, value in _encoders_keys(checkpoint, tokenizer).items()}
    # GGUF has two kinds of vocabulary over characters: SentencePiece's, which merges by scores, and Gemma 4's.
    by_characters = "gemma4" if family.splitting_rule == "gemma4" else "llama"
    kind = by_characters if tokenizer.model.byte_fallback else "gpt2"
    tokens, types = _tokens(checkpoint, tokenizer, kind)
    keys: dict[str, Any] = {"model": kind, "tokens": tokens, "token_type": types}
    special, sample = _special_ids(checkpoint, tokenizer), tokenizer.encode("a")
    adds_bos = sample.special_tokens_mask[:1] == [1] and sample.ids[0] == special.get("bos_token_id")
    keys["add_bos_token"] = kind == "gemma4" or tokenizer_settings(folder).flag("add_bos_token", adds_bos)
    if len(sample.ids) > 1 and sample.special_tokens_mask[-1]:  # an embedding model reads its answer there
        keys["add_eos_token"], special["eos_token_id"] = True, sample.ids[-1]
    if kind == "gpt2":
        nfc = bool(tokenizer.normalizer) and tokenizer.normalizer.normalize_str("e\u0301") == "\u00e9"
        rule = _splitting_rule(checkpoint, tokenizer, nfc)
        keys |= {"pre": rule, "merges": merges} | ({"normalizer.nfc": nfc} if nfc != RULES[rule].nfc else {})
    elif kind == "gemma4":
        keys |= {"merges": merges, "scores": np.full(len(tokens), -1000, np.float32), "add_space_prefix": False}
    else:
        prefixed = "".join(tokenizer.encode("a", add_special_tokens=False).tokens) != "a"
        keys |= {"scores": _scores(tokens, merges), "add_space_prefix": prefixed}
    return {f"tokenizer.ggml.{key}": value for key, value in (keys | special).items()} | template_keys(folder)


def sampling_keys(checkpoint: Description) -> dict[str, Any]:
    """The publisher's recommended settings."""
    settings = _generation_settings(checkpoint)
    top_k = settings.count("top_k", default=None, least=-1)
    keys = {
        "temp": settings.real("temperature", default=None),
        "top_k": None if top_k is None else np.int32(top_k),
        "top_p": settings.real("top_p", default=None),
        "min_p": settings.real("min_p", default=None),
        "penalty_repeat": settings.real("repetition_penalty", default=None),
    }
    return {f"general.sampling.{key}": value for key, value in keys.items() if value is not None}


def _encoders_keys(checkpoint: Description, tokenizer: Tokenizer) -> dict[str, Any]:
    """WordPiece, which GGUF calls "bert", or SentencePiece's Unigram, which it calls "t5"."""
    path = checkpoint.folder / "tokenizer.json"
    described = Settings(read_json(path), path)
    model, normalizer = described.section("model"), described.section("normalizer")
    (tokens, types), frame = _tokens(checkpoint, tokenizer, "gpt2"), tokenizer.encode("").ids
    if len(frame) != 2 or (kind := type(tokenizer.model).__name__) not in ("WordPiece", "Unigram"):
        raise ModelError(f"{path} is not a WordPiece or Unigram tokenizer with a token before and after each text")
    keys = {
        "pre": "default",
        "token_type": types,
        "token_type_count": checkpoint.settings.count("type_vocab_size", default=1),
    }
    keys |= {"bos_token_id": frame[0], "eos_token_id": frame[1], "seperator_token_id": frame[1]}
    keys |= {"add_bos_token": True, "add_eos_token": True}
    if kind == "WordPiece":
        normalizer.expect(type="BertNormalizer", clean_text=True, handle_chinese_chars=True)
        lowercase, plain = normalizer.flag("lowercase", True), (types == TokenType.NORMAL).tolist()
        pieces = [
            t if not is_plain else t[2:] if t.startswith("##") else f"▁{t}"
            for t, is_plain in zip(tokens, plain, strict=True)
        ]
        keys |= {
            "normalizer.lowercase": lowercase,
            "normalizer.strip_accents": normalizer.flag("strip_accents", lowercase),
        }
        return keys | {
            "model": "bert",
            "tokens": pieces,
            "unknown_token_id": tokenizer.token_to_id(model.text("unk_token")) or 0,
        }
    scores = np.full(len(tokens), -10000, np.float32)
    scores[: len(model.entries("vocab"))] = [score for _, score in model.entries("vocab")][: len(tokens)]
    for step in normalizer.entries("normalizers", [normalizer.values]):
        if step.get("type") == "Precompiled":
            keys["precompiled_charsmap"] = np.frombuffer(base64.b64decode(step["precompiled_charsmap"]), np.uint8)
        elif step.get("type") not in (None, "Strip", "Replace"):  # those two only tidy spaces
            raise ModelError(f"{path} normalises text by {step['type']}, which a GGUF file cannot express")
    keys |= {"unknown_token_id": model.count("unk_id"), "add_space_prefix": True, "remove_extra_whitespaces": True}
    return keys | {"model": "t5", "tokens": tokens, "scores": scores}


def _generation_settings(checkpoint: Description) -> Settings:
    path = checkpoint.folder / "generation_config.json"
    return Settings(read_json(path, required=False), path)


def _tokens(checkpoint: Description, tokenizer: Tokenizer, kind: str) -> tuple[list[str], np.ndarray]:
    """A token and its type for each row of the embedding, which may have more rows than the tokenizer needs."""
    size = checkpoint.settings.count("vocab_size")
    tokens, types = [f"[PAD{index}]" for index in range(size)], np.full(size, TokenType.UNUSED, np.int32)
    added = tokenizer.get_added_tokens_decoder()
    for token, index in tokenizer.get_vocab().items():
        if index >= size:
            if index in added:  # a placeholder for images and the like, which the language model never sees
                continue
            raise ModelError(f"{checkpoint.folder} has a token with the id {index}, but vocab_size is {size}")
        tokens[index] = token
        if kind != "gpt2" and _BYTE.fullmatch(token):
            types[index] = TokenType.BYTE
        elif token in checkpoint.family.visible_tokens:
            types[index] = TokenType.USER_DEFINED
        elif index in added:
            is_control = added[index].special or _MARKER.fullmatch(token)
            types[index] = TokenType.CONTROL if is_control else TokenType.USER_DEFINED
        else:
            types[index] = TokenType.NORMAL
    return tokens, types


def _splitting_rule(checkpoint: Description, tokenizer: Tokenizer, nfc: bool) -> str:
    """GGUF stores only a rule's name, so find the known rule that cuts text as this tokenizer does."""

    def cuts(pre_tokenizer: Any) -> list[str]:
        return [piece for piece, _ in pre_tokenizer.pre_tokenize_str(_PROBE)]

    original = cuts(tokenizer.pre_tokenizer) if tokenizer.pre_tokenizer else None
    names = [name for name, rule in RULES.items() if cuts(rule.pre_tokenizer()) == original]
    if not names:
        raise ModelError(f"{checkpoint.folder} splits text by an unknown rule; the known ones are {', '.join(RULES)}")
    whole_words, preferred = tokenizer.model.ignore_merges, checkpoint.family.splitting_rule
    return max(
        names, key=lambda name: (RULES[name].whole_words == whole_words, name == preferred, RULES[name].nfc == nfc)
    )


def _scores(tokens: list[str], merges: list[str]) -> np.ndarray:
    """SentencePiece merges the pair whose result scores highest, so the order of the merges gives the scores."""
    ranks: dict[str, int] = {}
    for merge in merges:
        ranks.setdefault(merge.replace(" ", ""), len(ranks))
    return -np.array([ranks.get(token, len(ranks)) for token in tokens], np.float32)


def _special_ids(checkpoint: Description, tokenizer: Tokenizer) -> dict[str, Any]:
    """The tokens that have a role. The tokenizer's settings name them, or else config.json or the family does."""
    size, named = checkpoint.settings.count("vocab_size"), tokenizer_settings(checkpoint.folder).values

    def id_of(token: Any) -> int | None:
        text = token.get("content") if isinstance(token, dict) else token
        return tokenizer.token_to_id(text) if isinstance(text, str) else None

    ids = {}
    for role in ("bos", "eos", "eot", "eom", "unk", "pad"):
        in_config = checkpoint.settings.values.get(f"{role}_token_id")
        candidates = [id_of(named.get(f"{role}_token")), in_config, id_of(checkpoint.family.special_tokens.get(role))]
        if found := token_ids(candidates, size):
            ids[role] = found[0]
    # llama.cpp knows the tokens that end a reply only by these three roles. pymoe reads the whole list.
    for stop in (stops := stop_ids(checkpoint.folder, size)):
        for role in ("eos", "eot", "eom"):
            if ids.setdefault(role, stop) == stop:
                break
    never = token_ids(_generation_settings(checkpoint).values.get("suppress_tokens"), size)
    lists = {key: value for key, value in {"eos_token_ids": stops, "suppress_tokens": never}.items() if value}
    return {f"{_ROLES.get(role, role)}_token_id": index for role, index in ids.items()} | lists
