"""The rules by which byte-level vocabularies cut text into words. A GGUF file stores only a rule's name."""

import re
from typing import Any, NamedTuple


class Rule(NamedTuple):
    """Each pattern cuts the pieces that the one before it left."""

    patterns: tuple[str, ...]
    whole_words: bool = False  # a word that is a token is taken without merging
    nfc: bool = False
    adds_bos: bool = False  # where the file does not say
    stops: tuple[str, ...] = ()  # tokens that end a reply in this vocabulary, and not in others that have them

    def pre_tokenizer(self) -> Any:
        """The rule as a pre-tokenizer of the `tokenizers` package."""
        from tokenizers import Regex, pre_tokenizers

        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CAMEL_CASE = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")


def _either(*patterns: str) -> str:
    return "|".join(patterns)


def _code_points(ranges: str) -> str:
    """The character class of hexadecimal code points and ranges, such as `41-5A B5`."""
    return "[" + "".join("-".join(rf"\x{{{end}}}" for end in item.split("-")) for item in ranges.split()) + "]"


_GPT2 = _either("'s|'t|'re|'ve|'m|'ll|'d", r" ?\p{L}+", r" ?\p{N}+", _SYMBOLS, r"\s+(?!\S)", r"\s+")
_LLAMA3 = _either(_SUFFIX, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _SYMBOLS + r"[\r\n]*", _SPACE)
_QWEN2 = _either(_SUFFIX, _LEAD + r"\p{L}+", r"\p{N}", _SYMBOLS + r"[\r\n]*", _SPACE)
_QWEN35 = _either(_SUFFIX, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACE)
_O200K = _either(*(f"{word}{_SUFFIX}?" for word in _CAMEL_CASE), r"\p{N}{1,3}", _SYMBOLS + r"[\r\n/]*", _SPACE)
_TEKKEN = _either(*_CAMEL_CASE, r"\p{N}", _SYMBOLS + r"[\r\n/]*", _SPACE)
# Digits go in threes from the right.
_TEKKEN_NUM3 = _either(
    *_CAMEL_CASE, r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))", r"\p{N}{1,2}", _SYMBOLS + r"[\r\n/]*", _SPACE
)
_YOUTU = _either(*(f"{word}{_SUFFIX}?" for word in _CAMEL_CASE), r"\p{N}", _SYMBOLS + r"[\r\n/]*", _SPACE)
_DEEPSEEK3 = _either(
    r"[!-/:-@\[-`{-~][A-Za-z]+", r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+", r" ?[\p{P}\p{S}]+[\r\n]*", _SPACE
)
_FLINT = _either(*(f"{word}{_SUFFIX}?" for word in _CAMEL_CASE), r" ?[\p{P}\p{S}]+[\r\n]*", _SPACE)
_KIMI = _either(
    r"\p{Han}+",
    *(re.sub(r"\[(\\p\{L[ul]\}.*?)\]", r"[\1&&[^\\p{Han}]]", word) + f"{_SUFFIX}?" for word in _CAMEL_CASE),
    r"\p{N}{1,3}",
    _SYMBOLS + r"[\r\n]*",
    _SPACE,
)
_KANA = _code_points("4E00-9FA5 3040-30FF") + "+"
_EAST_ASIAN = _either(
    _code_points("AC00-D7A3 3131-318E") + "+",
    _code_points("FF01 2026 201C 201D 2018 2019 2014 FF1A FF1B FF0C 3001-303F FE30-FE4F") + "+",
    _code_points("3105-312F") + "+",
    _KANA,
)
_CJK = _code_points("800-9FA5 AC00-D7FF") + "+"
_PUNCTUATION = _code_points("21-2F 3A-7E FF01-FF0F FF1A-FF5E 2018-201F 3000-3002")
_CASED = _code_points("""
    41-5A 61-7A B5 C0-D6 D8-F6 F8-1BA 1BC-1BF 1C4-293 295-2AF 370-373 376-377 37B-37D 37F 386 388-38A 38C 38E-3A1
    3A3-3F5 3F7-481 48A-52F 531-556 10A0-10C5 13A0-13F5 13F8-13FD 1C90-1CBA 1CBD-1CBF 1D00-1D2B 1D6B-1D77 1D79-1D9A
    1E00-1F15 1F18-1F1D 1F20-1F45 1F48-1F4D 1F50-1F57 1F59 1F5B 1F5D 1F5F-1F7D 1F80-1FB4 1FB6-1FBC 1FBE 1FC2-1FC4
    1FC6-1FCC 1FD0-1FD3 1FD6-1FDB 1FE0-1FEC 1FF2-1FF4 1FF6-1FFC 2102 2107 210A-2113 2115 2119-211D 2124 2126 2128
    212A-212D 212F-2134 2139 213C-213F 2145-2149 214E 2183-2184 2C00-2C7B 2C7E-2CE4 2CEB-2CEE 2CF2-2CF3 A640-A66D
    A680-A69B A722-A76F A771-A787 A78B-A78E AB70-ABBF FB00-FB06 FB13-FB17 FF21-FF3A FF41-FF5A 10400-1044F 104B0-104D3
    104D8-104FB 10C80-10CB2 10CC0-10CF2 118A0-118DF 1E900-1E943
""")
# Without the look-behind, a long run of spaces would be scanned again from each of them.
_TRAILING_SPACE = r"(?<!\s)\s+$"

RULES: dict[str, Rule] = {
    name: rule
    for names, rule in {
        "gpt-2 gigachat mellum phi-2 a.x-4.0": Rule((_GPT2,)),
        "olmo mpt": Rule((_GPT2,), nfc=True),
        "refact starcoder smollm mellum2 codeshell exaone minerva-7b": Rule((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3 lfm2 falcon3 midm-2.0": Rule((_LLAMA3,), whole_words=True, adds_bos=True),
        "dbrx smaug-bpe chatglm-bpe": Rule((_LLAMA3,)),
        "glm4 glm5": Rule((_LLAMA3,), whole_words=True),
        "qwen2 deepseek-r1-qwen bailingmoe bailingmoe2 kormo megrez": Rule((_QWEN2,), nfc=True),
        "hunyuan solar-open": Rule((_QWEN2,)),
        "laguna": Rule((r"[^\n]+|\n+", _QWEN2)),
        "qwen35": Rule((_QWEN35,), nfc=True),
        "kimi-k2": Rule((_KIMI,), whole_words=True),
        "gpt-4o llama4 kanana2": Rule((_O200K,), whole_words=True),
        "tekken pixtral": Rule((_TEKKEN,), whole_words=True, adds_bos=True),
        "tekken-num3": Rule((_TEKKEN_NUM3,), whole_words=True, adds_bos=True),
        "youtu": Rule((_EAST_ASIAN, _YOUTU), whole_words=True),
        "minimax-m2": Rule((_O200K,), nfc=True),
        "deepseek-v3 joyai-llm hunyuan-dense hy_v4": Rule((r"\p{N}{1,3}", _KANA, _DEEPSEEK3)),
        "flint": Rule((r"\p{N}{1,3}", _KANA, _FLINT), stops=("<|user|>", "<|observation|>")),
        "deepseek-llm": Rule((r"[\r\n]", rf"\s?{_CASED}+", rf"\s?{_PUNCTUATION}+", _TRAILING_SPACE, _CJK, r"\p{N}+")),
        "deepseek-coder": Rule((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
    }.items()
    for name in names.split()
}
