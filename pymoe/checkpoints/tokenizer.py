"""A checkpoint's tokenizer, from tokenizer.json or from the bare vocabulary that some publishers ship in its place."""

import base64
import json
from pathlib import Path
from typing import Any

from gguf.vocab import bytes_to_unicode
from tokenizers import Tokenizer

from pymoe.checkpoints.settings import Settings, read_json, read_text
from pymoe.errors import ModelError
from pymoe.text.splitting import RULES

#: A bare vocabulary's splitting rule is in the code of its tokenizer's class, which is never run.
_RULE_OF_CLASS = {"TikTokenTokenizer": "kimi-k2", "Qwen2Tokenizer": "qwen2", "Qwen3_5Tokenizer": "qwen35"}


def tokenizer_settings(folder: Path) -> Settings:
    path = folder / "tokenizer_config.json"
    return Settings(read_json(path, required=False), path)


def read_tokenizer(folder: Path, rule: str, is_encoders: bool = False) -> tuple[Tokenizer, list[str]]:
    """The tokenizer, and its merges as GGUF spells them. `rule` is the family's splitting rule, if it has one."""
    path = folder / "tokenizer.json"
    rule = rule or _RULE_OF_CLASS.get(tokenizer_settings(folder).text("tokenizer_class", default=""), "")
    description = read_json(path) if path.exists() else _bare_description(folder, rule)
    if not isinstance(model := description.get("model"), dict) or not ("merges" in model or is_encoders):
        raise ModelError(f"{path} is not a BPE tokenizer, the only kind that a language model's can be")
    try:
        tokenizer = Tokenizer.from_str(json.dumps(description))
    except Exception as error:  # the package raises nothing narrower
        raise ModelError(f"{folder} has a malformed tokenizer: {error}") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if not path.exists():
        tokenizer.pre_tokenizer = RULES[rule].pre_tokenizer()
    # A space parts the halves of a merge, so one inside a half is written as byte-level vocabularies write it.
    halves = (merge.split(" ") if isinstance(merge, str) else merge for merge in model.get("merges", ()))
    return tokenizer, [" ".join(half.replace(" ", "Ġ") for half in pair) for pair in halves]


def _bare_description(folder: Path, rule: str) -> dict[str, Any]:
    """What tokenizer.json would hold, made from vocab.json and merges.txt, or from tiktoken's ranks."""
    ranks = next((path for pattern in ("tiktoken.model", "*.tiktoken") for path in sorted(folder.glob(pattern))), None)
    if rule not in RULES or not (ranks or (folder / "merges.txt").exists()):
        raise ModelError(f"{folder} has no tokenizer.json; saving the tokenizer with transformers makes one")
    if ranks:
        vocabulary, merges = _from_ranks(ranks)
    else:
        vocabulary, lines = read_json(folder / "vocab.json"), read_text(folder / "merges.txt").split("\n")
        merges = [line for line in lines if line and not line.startswith("#version")]
    settings = tokenizer_settings(folder)
    listed, added = settings.section("added_tokens_decoder"), []
    for index in listed.values:
        token = listed.section(index)
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        entry = {"id": int(index) if index.isdecimal() else index, "content": token.text("content")}
        added.append(flags | entry | {"special": token.flag("special", False)})
    if not added:
        raise ModelError(f"{folder} has no tokenizer.json, and {settings.path.name} lists no special tokens")
    # Unless the vocabulary has them too, added tokens are numbered anew, without the gaps between them.
    vocabulary |= {str(token["content"]): token["id"] for token in added}
    return {
        "added_tokens": added,
        "normalizer": {"type": "NFC"} if RULES[rule].nfc else None,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "ignore_merges": RULES[rule].whole_words},
    }


def _from_ranks(path: Path) -> tuple[dict[str, Any], list[str]]:
    """Each line has a token in base64 and its rank. tiktoken joins whichever neighbours make the lowest rank."""
    spelling = bytes_to_unicode()
    try:
        lines = (line.split() for line in read_text(path).split("\n") if line.strip())
        ranks = {"".join(spelling[byte] for byte in base64.b64decode(token)): int(rank) for token, rank in lines}
    except ValueError:
        raise ModelError(f"{path} is malformed; expected a token in base64 and its rank in each line") from None
    halves = ((token[:cut], token[cut:]) for token in sorted(ranks, key=ranks.__getitem__) for cut in range(len(token)))
    return ranks, [f"{left} {right}" for left, right in halves if left in ranks and right in ranks]
