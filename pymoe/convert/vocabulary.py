"""A checkpoint's tokenizer, chat template and sampling defaults, as GGUF metadata."""

import json
import logging
import re
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import TokenType
from tokenizers import Regex, Tokenizer, pre_tokenizers

from pymoe.checkpoints.settings import Settings, read_json
from pymoe.convert.checkpoint import Checkpoint
from pymoe.errors import ModelError
from pymoe.text.splitting import RULES

# Without a handler, the package's remarks on tokenizers would be printed.
logging.getLogger("gguf.vocab").addHandler(logging.NullHandler())

_ROLES = {"unk": "unknown", "pad": "padding"}
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
#: Markers that many tokenizers do not flag as special, though no user's text should produce them.
_MARKER = re.compile(r"<\|.*\|>|<｜.*｜>|<unused.*>|<pad>|<mask>")
#: Gemma 4's replies are parsed from their text, so llama.cpp needs these shown in it.
_GEMMA4_VISIBLE = re.compile(r'<\|(channel|tool_call|tool_response)>|<(channel|tool_call|tool_response)\|>|<\|"\|>')
#: Any two different splitting rules cut this differently.
_PROBE = (
    "It's CamelCase, I'LL say: 1234567 or  89!\n/path (naïve) ×+= a_b\r\n\n\t 5 end.  \n  z "
    "नमस्ते 日本語のテキスト 한국어，«x»  "
)


def vocabulary_keys(checkpoint: Checkpoint) -> dict[str, Any]:
    path = checkpoint.folder / "tokenizer.json"
    if not path.exists():
        raise ModelError(f"{checkpoint.folder} has no tokenizer.json; saving the tokenizer with transformers makes one")
    description = read_json(path)
    if not isinstance(model := description.get("model"), dict) or "merges" not in model:
        raise ModelError(f"{path} is not a BPE tokenizer, the only kind that can be converted")
    size = checkpoint.settings.count("vocab_size")
    try:
        tokenizer = Tokenizer.from_str(json.dumps(description))
        special = gguf.SpecialVocab(checkpoint.folder, load_merges=True, n_vocab=size)
    except Exception as error:  # both packages report a malformed file with whatever they run into
        raise ModelError(f"{checkpoint.folder} has a malformed tokenizer: {error}") from None

    by_characters = "gemma4" if checkpoint.family.architecture == "gemma4" else "llama"
    kind = by_characters if model.get("byte_fallback") else "gpt2"
    tokens, types = _tokens(path, tokenizer, size, kind)
    keys: dict[str, Any] = {"model": kind, "tokens": tokens, "token_type": types}
    keys["add_bos_token"] = kind == "gemma4" or special.add_special_token.get("bos", False)
    if kind == "gpt2":
        nfc = bool(tokenizer.normalizer) and tokenizer.normalizer.normalize_str("e\u0301") == "\u00e9"
        rule = _splitting_rule(path, tokenizer, bool(model.get("ignore_merges")), nfc, checkpoint.family.splitting_rule)
        keys |= {"pre": rule, "merges": special.merges} | ({"normalizer.nfc": nfc} if nfc != RULES[rule].nfc else {})
    elif kind == "gemma4":
        keys |= {"merges": special.merges, "scores": np.full(size, -1000, np.float32), "add_space_prefix": False}
    else:
        prefixed = "".join(tokenizer.encode("a", add_special_tokens=False).tokens) != "a"
        keys |= {"scores": _scores(tokens, special.merges), "add_space_prefix": prefixed}
    keys |= _special_ids(checkpoint, tokenizer, special.special_token_ids, size)
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | _templates(special.chat_template)


def sampling_keys(checkpoint: Checkpoint) -> dict[str, Any]:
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


def _generation_settings(checkpoint: Checkpoint) -> Settings:
    path = checkpoint.folder / "generation_config.json"
    return Settings(read_json(path, required=False), path)


def _tokens(path: Path, tokenizer: Tokenizer, size: int, kind: str) -> tuple[list[str], np.ndarray]:
    """A token and its type for each row of the embedding, which may have more rows than the tokenizer needs."""
    tokens, types = [f"[PAD{index}]" for index in range(size)], np.full(size, TokenType.UNUSED, np.int32)
    added = tokenizer.get_added_tokens_decoder()
    for token, index in tokenizer.get_vocab().items():
        if index >= size:
            if index in added:  # a placeholder for images and the like, which the language model never sees
                continue
            raise ModelError(f"{path} has a token with the id {index}, but the model has only {size} tokens")
        tokens[index] = token
        if kind != "gpt2" and _BYTE.fullmatch(token):
            types[index] = TokenType.BYTE
        elif kind == "gemma4" and _GEMMA4_VISIBLE.fullmatch(token):
            types[index] = TokenType.USER_DEFINED
        elif index in added:
            is_control = added[index].special or _MARKER.fullmatch(token)
            types[index] = TokenType.CONTROL if is_control else TokenType.USER_DEFINED
        else:
            types[index] = TokenType.NORMAL
    return tokens, types


def _splitting_rule(path: Path, tokenizer: Tokenizer, whole_words: bool, nfc: bool, preferred: str) -> str:
    """GGUF stores only a rule's name, so find the known rule that cuts text as this tokenizer does."""

    def cuts(pre_tokenizer: Any) -> list[str]:
        return [piece for piece, _ in pre_tokenizer.pre_tokenize_str(_PROBE)]

    def rebuilt(patterns: tuple[str, ...]) -> Any:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
        return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])

    original = cuts(tokenizer.pre_tokenizer) if tokenizer.pre_tokenizer else None
    names = [name for name, rule in RULES.items() if cuts(rebuilt(rule.patterns)) == original]
    if not names:
        raise ModelError(f"{path} splits text by an unknown rule; the known ones are {', '.join(RULES)}")
    return max(
        names, key=lambda name: (RULES[name].whole_words == whole_words, name == preferred, RULES[name].nfc == nfc)
    )


def _scores(tokens: list[str], merges: list[str]) -> np.ndarray:
    """SentencePiece merges the pair whose result scores highest, so the order of the merges gives the scores."""
    ranks: dict[str, int] = {}
    for merge in merges:
        ranks.setdefault(merge.replace(" ", ""), len(ranks))
    return -np.array([ranks.get(token, len(ranks)) for token in tokens], np.float32)


def _special_ids(checkpoint: Checkpoint, tokenizer: Tokenizer, named: dict[str, int], size: int) -> dict[str, Any]:
    def valid(ids: Any) -> list[int]:
        return [each for each in (ids if isinstance(ids, list) else [ids]) if type(each) is int and 0 <= each < size]

    ids = {role: index for role, index in named.items() if role in ("bos", "eos", "eot", "eom", "unk", "pad")}
    for role, token in checkpoint.family.special_tokens.items():
        for index in valid(tokenizer.token_to_id(token)):
            ids.setdefault(role, index)
    # A checkpoint may list any number of tokens that end a reply. GGUF has room for three.
    generation = _generation_settings(checkpoint).values
    for stop in valid(generation.get("eos_token_id")) + valid(checkpoint.settings.values.get("eos_token_id")):
        for role in ("eos", "eot", "eom"):
            if ids.setdefault(role, stop) == stop:
                break
    keys: dict[str, Any] = {f"{_ROLES.get(role, role)}_token_id": index for role, index in ids.items()}
    return keys | ({"suppress_tokens": never} if (never := valid(generation.get("suppress_tokens"))) else {})


def _templates(template: Any) -> dict[str, Any]:
    """One template, or a list of named ones."""
    entries = template if isinstance(template, list) else [{"name": "default", "template": template}]
    named = {
        re.sub(r"\W", "_", str(entry.get("name")), flags=re.ASCII): entry["template"]
        for entry in entries
        if isinstance(entry, dict) and isinstance(entry.get("template"), str)
    }
    keys: dict[str, Any] = {"tokenizer.chat_template": named.pop("default")} if "default" in named else {}
    keys |= {f"tokenizer.chat_template.{name}": text for name, text in named.items()}
    return keys | ({"tokenizer.chat_templates": list(named)} if named else {})
