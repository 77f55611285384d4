"""A model's tokenizer, rebuilt from its GGUF metadata."""

from __future__ import annotations

import codecs
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from pymoe.errors import ContextError, InputError, ModelError
from pymoe.text.lexicon import Lexicon
from pymoe.text.splitting import RULES, Rule

if TYPE_CHECKING:
    import tokenizers

_KEY = "tokenizer.ggml."
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
#: Byte pairs over bytes, by scores and over characters; and the encoders' WordPiece and Unigram.
_KINDS = ("gpt2", "llama", "gemma4", "bert", "t5")

# A file keeps one end-of-sequence id where the model had a list, so the others are known by their text.
STOP_TEXTS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|eom|>"),
    *("<|return|>", "<|call|>", "<|end|>", "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "</s>"),
    *("<｜end▁of▁sentence｜>", "<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>"),
    *("[EOT]", "[EOS]", "<|role_end|>", "[e~[", "<|flush|>", "<|calls|>"),
)
#: Rules that mean Gemma 4's kind of vocabulary, merges over characters, whatever kind the file names.
_GEMMA4_KIND = ("gemma4", "sarvam-moe")
#: Where a vocabulary has either pair, as Harmony's does, `<|end|>` closes a message and not the reply.
_HARMONY_ENDS = ({"<|return|>", "<|call|>"}, {"<|flush|>", "<|calls|>"})
_STOP_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}

# Byte-level vocabularies write the 68 unprintable bytes as the characters from U+0100 on.
_UNPRINTABLE = (*range(33), *range(127, 161), 173)
_BYTE_OF_CHARACTER = {0x100 + index: byte for index, byte in enumerate(_UNPRINTABLE)}
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
_LONG_TEXT = 1000  # characters: about a millisecond of encoding
# Texts are counted in parts of this many characters. A cut adds a few tokens, and never nearly as many as the slack.
_PART, _PART_SLACK = 1 << 16, 256
_WORD_END = re.compile(r"(?<=[^\W_])[ \n\u3002\uff0c]")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Tokenizer:
    """Turns text into token ids and back. Threads may share one."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        self._kind = metadata.get(_KEY + "model")
        if not isinstance(self._kind, str) or self._kind not in _KINDS:
            raise ModelError(f"{_KEY}model is {self._kind!r}; expected one of {', '.join(_KINDS)}")
        pre, is_encoders = metadata.get(_KEY + "pre"), self._kind in ("bert", "t5")
        is_gemma = "gemma4" in (self._kind, str(pre))
        if str(pre) in _GEMMA4_KIND:
            self._kind = "gemma4"
        self._tokens = self._strings("tokens")
        self._types = self._numbers("token_type", _NORMAL)
        self._rule = _splitting_rule(pre) if self._kind == "gpt2" else Rule((), adds_bos=self._kind == "llama")
        self._adds_space = self._kind in ("llama", "bert", "t5") and self._flag("add_space_prefix", True)
        self._controls = self._tokens_of_type(_UNKNOWN, _CONTROL)
        self._user_defined = self._tokens_of_type(_USER_DEFINED)
        self.bos_id, self.eos_id = self._role_id("bos"), self._role_id("eos")
        if self._kind == "bert":
            self.bos_id = self._controls.get("[CLS]", self.bos_id)
            self.eos_id = self._controls.get("[SEP]", self.eos_id)
        #: What ends a text that is to be embedded, and what stands between the two texts of a pair.
        self.closing = [self.eos_id] if self.eos_id is not None and self._flag("add_eos_token", is_encoders) else []
        self.between = self.closing * (1 if self._kind == "bert" else 2)
        # Early Gemma-4 files say false, yet the model fails without its BOS.
        wants_bos = is_gemma or self._flag("add_bos_token", self._rule.adds_bos or is_encoders)
        self.adds_bos = wants_bos and self.bos_id is not None
        self.stop_ids = self._find_stop_ids()
        #: Let other threads run while a text is encoded. Off by default: `tokenizers` then warns at the next fork.
        self.releases_gil = False

    def __len__(self) -> int:
        return len(self._tokens)

    def encode(
        self,
        text: str,
        add_special: bool = True,
        parse_special: bool = True,
        *,
        continues: bool = False,
        enough: int = sys.maxsize,
    ) -> list[int]:
        """The ids of `text`.

        With `add_special`, they start with one BOS if the model wants it, and an encoder's end with its EOS. Without
        `parse_special`, the text of a control token is ordinary text. Text that `continues` other text gets no space
        put in front. Soon after there are `enough` ids, the rest of the text is left out.
        """
        if not isinstance(text, str):
            raise InputError(f"the text to tokenize is of type {type(text).__name__}; expected a string")
        specials = self.specials if parse_special else self._always_special
        ids: list[int] = []
        for piece in specials.split(_SURROGATE.sub("\ufffd", text)):
            if len(ids) >= enough:
                break
            if isinstance(piece, int):
                ids.append(piece)
                continue
            if self._kind in ("llama", "gemma4"):
                piece = (" " + piece if self._adds_space and (ids or not continues) else piece).replace(" ", "▁")
            for part in self._parts(piece):
                if len(ids) >= enough:
                    break
                if self.releases_gil and len(part) > _LONG_TEXT:
                    ids += self._merger.encode_batch_fast([part], add_special_tokens=False)[0].ids
                else:
                    ids += self._merger.encode(part, add_special_tokens=False).ids
        return self.with_bos(ids) + self.closing * (self._kind in ("bert", "t5")) if add_special else ids

    def refuse_overlong(self, text: str, ctx_size: int) -> None:
        """Raises for a text that is far beyond the context, without the time and memory of encoding all of it."""
        least = 0
        for start in range(0, len(text) - _PART, _PART) if len(text) > ctx_size else ():
            least += len(self.encode(text[start : start + _PART], add_special=False)) - _PART_SLACK
            if least > ctx_size:
                raise ContextError(f"the prompt has over {least} tokens, but the context holds {ctx_size}")

    def with_bos(self, ids: list[int]) -> list[int]:
        """`ids`, behind a BOS if the model wants one and they lack it."""
        if self.adds_bos and self.bos_id is not None and ids[:1] != [self.bos_id]:
            return [self.bos_id, *ids]
        return ids

    def decode(self, ids: Iterable[int], special: bool = False) -> str:
        """The whole text that `ids` stand for. Control tokens show only with `special`."""
        text = b"".join(self.token_bytes(token, special) for token in ids).decode(errors="replace")
        return text.removeprefix(" ") if self._adds_space else text

    def decoder(self, special: bool = False) -> Decoder:
        """A decoder for tokens that come one by one and continue a text."""
        return Decoder(self, special)

    def token_bytes(self, token: int, special: bool = True) -> bytes:
        """The bytes of one token, which may be part of a character. Without `special`, a control token has none."""
        if not isinstance(token, (int, Integral)) or not 0 <= token < len(self._tokens):
            raise InputError(f"token id is {token!r}; expected an integer from 0 to {len(self) - 1}")
        text, kind = self._tokens[token], self._types[token]
        if kind == _UNUSED or (kind in (_UNKNOWN, _CONTROL) and not special):
            return b""
        if kind == _BYTE and (byte := _BYTE_TOKEN.fullmatch(text)):
            return bytes.fromhex(byte[1])
        if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED):
            return text.encode(errors="replace")
        if self._kind != "gpt2":
            return text.replace("▁", " ").encode(errors="replace")
        try:
            return text.translate(_BYTE_OF_CHARACTER).encode("latin-1")
        except UnicodeEncodeError:  # an added token that the file calls normal
            return text.encode(errors="replace")

    @cached_property
    def controls(self) -> Lexicon:
        """The control tokens, which only a template may write."""
        return Lexicon(self._controls)

    @cached_property
    def specials(self) -> Lexicon:
        """The control tokens and the user-defined ones."""
        return Lexicon(self._controls | self._user_defined)

    def _parts(self, text: str) -> Iterator[str]:
        """Encoding takes 200 times a text's size, so long ones are cut where no token and no word can reach across."""
        start = 0
        while len(text) - start > _PART:
            if self._kind not in ("llama", "gemma4"):
                cuts = (found.start() for found in _WORD_END.finditer(text, start + _PART))
            else:
                cuts = (at for at in range(start + _PART, len(text)) if text[at - 1 : at + 1] not in self._neighbours)
            yield text[start : (start := next(cuts, len(text)))]
        yield text[start:]

    @cached_property
    def _neighbours(self) -> set[str]:
        return {token[at : at + 2] for token in self._tokens for at in range(len(token) - 1)}

    @cached_property
    def _always_special(self) -> Lexicon:
        return Lexicon(self._user_defined)

    @cached_property
    def _merger(self) -> tokenizers.Tokenizer:
        """The library's encoder. It knows no control token, so no text can merge into one."""
        from tokenizers import Tokenizer, models, normalizers

        if self._kind in ("bert", "t5"):
            return self._word_pieces() if self._kind == "bert" else self._unigrams()
        vocabulary = dict(zip(self._tokens, range(len(self)), strict=True))
        for text, token in self._controls.items():
            if vocabulary[text] == token:
                del vocabulary[text]
        merges = self._merges_from_scores(vocabulary) if self._kind == "llama" else self._stored_merges(vocabulary)
        if self._kind == "gpt2":
            merger = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=self._rule.whole_words))
            merger.pre_tokenizer = self._rule.pre_tokenizer()
        else:
            unknown, options = self._role_id("unknown"), {}
            if unknown is not None:
                vocabulary[self._tokens[unknown]] = unknown
                options["unk_token"] = self._tokens[unknown]
            merger = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True, **options))
        if self._flag("normalizer.nfc", self._rule.nfc):
            merger.normalizer = normalizers.NFC()
        return merger

    def _word_pieces(self) -> tokenizers.Tokenizer:
        """GGUF marks the pieces that begin a word, and the library those that do not."""
        from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

        unknown = self._controls.get("[UNK]", self._role_id("unknown") or 0)
        pieces = (text[1:] if text.startswith("▁") else f"##{text}" for text in self._tokens)
        vocabulary = {text: token for token, text in enumerate(pieces) if self._types[token] == _NORMAL}
        encoder = Tokenizer(models.WordPiece(vocabulary | {"[UNK]": unknown}, unk_token="[UNK]"))
        lowercase = self._flag("normalizer.lowercase", True)
        accents = self._flag("normalizer.strip_accents", lowercase)
        encoder.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=accents)
        encoder.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        return encoder

    def _unigrams(self) -> tokenizers.Tokenizer:
        from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

        # A space never reaches the model, so one in front hides a piece.
        pieces = [text if kind == _NORMAL else f" {text}" for text, kind in zip(self._tokens, self._types, strict=True)]
        table = np.asarray(self._metadata.get(_KEY + "precompiled_charsmap", ()))
        try:
            scored = list(zip(pieces, map(float, self._numbers("scores", 0)), strict=True))
            encoder = Tokenizer(models.Unigram(scored, self._role_id("unknown") or 0))
            encoder.normalizer = normalizers.Precompiled(table.astype(np.uint8).tobytes()) if table.size else None
        except Exception as error:  # the package raises nothing narrower
            raise ModelError(f"the file's Unigram vocabulary is malformed: {error}") from None
        spaces = pre_tokenizers.Metaspace(prepend_scheme="always" if self._adds_space else "never")
        encoder.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), spaces])
        return encoder

    def _stored_merges(self, vocabulary: Mapping[str, int]) -> list[tuple[str, str]]:
        merges = []
        for merge in self._strings("merges"):
            cut = merge.find(" ", 1)
            left, right = merge[:cut], merge[cut + 1 :]
            if left + right in vocabulary and left in vocabulary and right in vocabulary:
                merges.append((left, right))
        return merges

    def _merges_from_scores(self, vocabulary: Mapping[str, int]) -> list[tuple[str, str]]:
        """SentencePiece joins whichever neighbours make the token with the highest score."""
        ranked = [
            (-score, vocabulary[text[:cut]], vocabulary[text[cut:]])
            for text, kind, score in zip(self._tokens, self._types, self._numbers("scores", 0), strict=True)
            if kind == _NORMAL and text in vocabulary
            for cut in range(1, len(text))
            if text[:cut] in vocabulary and text[cut:] in vocabulary
        ]
        return [(self._tokens[left], self._tokens[right]) for _, left, right in sorted(ranked)]

    def _find_stop_ids(self) -> frozenset[int]:
        special = self._controls | self._user_defined
        ids = {self._role_id(role) for role in _STOP_ROLES}
        ids |= {special.get(text) for text in (*STOP_TEXTS, *self._rule.stops)}
        if self._kind == "gemma4":  # some files call it a normal token; `</s>` really is one
            ids |= {token for token, text in enumerate(self._tokens[:8]) if text == "<eos>"}
        if any(ends <= special.keys() for ends in _HARMONY_ENDS):
            ids.discard(special.get("<|end|>"))
        listed = np.ravel(self._metadata.get(_KEY + "eos_token_ids", ())).tolist()
        ids |= {token for token in listed if isinstance(token, int) and 0 <= token < len(self)}
        return frozenset(token for token in ids if token is not None)

    def _tokens_of_type(self, *types: int) -> dict[str, int]:
        return {self._tokens[token]: token for token, kind in enumerate(self._types) if kind in types}

    def _role_id(self, role: str) -> int | None:
        default = _SENTENCEPIECE_IDS.get(role) if self._kind == "llama" else None
        token = self._metadata.get(f"{_KEY}{role}_token_id", default)
        return int(token) if isinstance(token, Integral) and 0 <= int(token) < len(self) else None

    def _flag(self, name: str, default: bool) -> bool:
        value = self._metadata.get(_KEY + name, default)
        if not isinstance(value, (Integral, np.bool_)):
            raise ModelError(f"{_KEY}{name} is of type {type(value).__name__}; expected true or false")
        return bool(value)

    def _strings(self, name: str) -> list[str]:
        value = self._metadata.get(_KEY + name)
        if isinstance(value, (Sequence, np.ndarray)) and not isinstance(value, str):
            strings = list(value)
            if set(map(type, strings)) <= {str}:
                return strings
        raise ModelError(f"{_KEY}{name} is {'missing' if value is None else 'of another type'}; expected strings")

    def _numbers(self, name: str, default: int) -> list[Any]:
        if _KEY + name not in self._metadata:
            return [default] * len(self)
        values = np.asarray(self._metadata[_KEY + name])
        if values.shape != (len(self),) or values.dtype.kind not in "iuf":
            raise ModelError(
                f"{_KEY}{name} has {values.size} values of type {values.dtype}; expected {len(self)} numbers"
            )
        return values.tolist()


class Decoder:
    """Decodes a stream of tokens. A character that spans several comes out whole, with the last of them."""

    def __init__(self, tokenizer: Tokenizer, special: bool) -> None:
        self._tokenizer = tokenizer
        self._special = special
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token: int) -> str:
        """The text that `token` completes."""
        return self._utf8.decode(self._tokenizer.token_bytes(token, self._special))

    def flush(self) -> str:
        """A replacement character if the stream ended inside a character."""
        return self._utf8.decode(b"", final=True)


def _splitting_rule(name: object) -> Rule:
    if name is None or (isinstance(name, str) and name == "default"):
        warnings.warn(
            f"the file does not say how to split text ({_KEY}pre); using GPT-2's rule, which may lower quality",
            stacklevel=3,
        )
        return RULES["gpt-2"]
    if not isinstance(name, str) or name not in RULES:
        raise ModelError(f"{_KEY}pre is {name!r:.60}, which is not among the {len(RULES)} rules that pymoe knows")
    return RULES[name]
