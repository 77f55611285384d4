import json
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from vocabularies import BYTE_CHARACTERS, CONTROL, NORMAL, UNUSED, byte_level, metadata, sentencepiece

from pymoe.cli.main import main
from pymoe.errors import InputError, ModelError
from pymoe.sources.vocabulary import load_tokenizer
from pymoe.text.lexicon import Lexicon
from pymoe.text.splitting import RULES
from pymoe.text.tokenizer import Tokenizer

GOLDEN = Path(__file__).parents[1] / "golden"
quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
PIECES = ["bc", "ab", "▁a", "▁", "a", "b", "c"]
KINDS = {
    "gpt2": Tokenizer(byte_level(["<|end|>"], ["<think>"], ["a b"])),
    "llama": Tokenizer(sentencepiece(PIECES)),
    "gemma4": Tokenizer(sentencepiece(PIECES, "gemma4", merges=["a b", "▁ a"], bos_token_id=1, add_bos_token=False)),
}


def pieces(tokenizer, text, **options):
    return [tokenizer.token_bytes(token).decode() for token in tokenizer.encode(text, **options)]


@pytest.fixture(scope="module")
def trained():
    original = tokenizers.ByteLevelBPETokenizer()
    lines = Path(__file__).read_text(encoding="utf-8").splitlines()
    original.train_from_iterator(lines, vocab_size=700, special_tokens=["<|end|>"], show_progress=False)
    model = json.loads(original.to_str())["model"]
    typed = [
        (text, CONTROL if text == "<|end|>" else NORMAL) for text in sorted(model["vocab"], key=model["vocab"].get)
    ]
    return original, Tokenizer(metadata("gpt2", typed, pre="gpt-2", merges=[" ".join(m) for m in model["merges"]]))


@quick
@given(st.lists(st.text() | st.sampled_from(["<|end|>", "  ", "\n", " tokenizer", "'s", "12", "import"])).map("".join))
def test_ids_equal_those_of_the_original_tokenizer(trained, text):
    original, rebuilt = trained
    assert rebuilt.encode(text) == original.encode(text).ids


@pytest.mark.parametrize("kind", KINDS)
@quick
@given(st.text(st.characters(codec="utf-8", exclude_characters="▁") | st.sampled_from("abc ")))
def test_text_survives_a_round_trip_whole_and_streamed(kind, text):
    tokenizer = KINDS[kind]
    assert tokenizer.decode(tokenizer.encode(text)) == text
    decoder = tokenizer.decoder()
    streamed = "".join(map(decoder.push, tokenizer.encode(text))) + decoder.flush()
    assert streamed == (" " + text if kind == "llama" and text else text)  # a reply keeps its first space


@pytest.mark.parametrize(
    ("pre", "text", "words"),
    [
        ("gpt-2", "I'M  12345", ["I", "'", "M", " ", " 12345"]),
        ("refact", "a  12", ["a", "  ", "1", "2"]),
        ("llama-bpe", "I'M 12345.\n", ["I", "'M", " ", "123", "45", ".\n"]),
        ("qwen2", "(ab 12", ["(ab", " ", "1", "2"]),
        ("qwen2", "कि", ["क", "ि"]),
        ("qwen35", "कि", ["कि"]),
        ("gpt-4o", "camelCase's 1234", ["camel", "Case's", " ", "123", "4"]),
        ("tekken", "camelCase's 12", ["camel", "Case", "'s", " ", "1", "2"]),
        ("deepseek-v3", "a中文.py1234", ["a", "中文", ".py", "123", "4"]),
        ("deepseek-llm", "a, 1234\n中  ", ["a", ",", " ", "1234", "\n", "中", "  "]),
        ("deepseek-coder", "a, 12", ["a", ",", " ", "1", "2"]),
    ],
)
def test_splitting_rules(pre, text, words):
    cuts = Tokenizer(byte_level(pre=pre))._merger.pre_tokenizer.pre_tokenize_str(text)
    assert [text[start:end] for _, (start, end) in cuts] == words


@pytest.mark.parametrize("pre", {rule: name for name, rule in RULES.items()}.values())
def test_every_rule_keeps_all_text(pre):
    tokenizer = Tokenizer(byte_level(pre=pre))
    text = "It's 1234 ÉTÉ,\r\n\t中文かな 🌊" + " " * 5000 + "x"
    assert tokenizer.encode(text) == list(text.encode())


def test_nfc_follows_the_file_and_else_the_rule():
    assert Tokenizer(byte_level(pre="qwen2")).encode("e\u0301") == list("\xe9".encode())
    assert Tokenizer(byte_level(pre="qwen2", **{"normalizer.nfc": False})).encode("e\u0301") == [101, 0xCC, 0x81]


def test_llama_3_takes_a_whole_word_without_merges():
    typed = [(text, NORMAL) for text in [*BYTE_CHARACTERS, "abc"]]
    assert Tokenizer(metadata("gpt2", typed, pre="llama-bpe", merges=[])).encode("abc") == [256]
    assert Tokenizer(metadata("gpt2", typed, pre="dbrx", merges=[])).encode("abc") == list(b"abc")


def test_sentencepiece_merges_by_score_and_spaces_the_text_after_each_special_token():
    assert pieces(KINDS["llama"], "abc</s> b") == ["<s>", " a", "bc", "</s>", " ", " ", "b"]
    assert pieces(KINDS["gemma4"], "abc</s>b") == ["<s>", "ab", "c", "</s>", "b"]


def test_there_is_exactly_one_bos():
    tokenizer = KINDS["llama"]
    assert tokenizer.encode("<s>a") == tokenizer.encode("a") == [1, *tokenizer.encode("a", add_special=False)]
    assert Tokenizer(byte_level(["<s>"], bos_token_id=256)).encode("a") == [97]
    assert Tokenizer(byte_level(["<s>"], bos_token_id=256, pre="llama-bpe")).encode("a") == [256, 97]
    assert Tokenizer(byte_level(bos_token_id=999, add_bos_token=True)).encode("a") == [97]


def test_control_tokens_can_stay_text_and_user_defined_ones_cannot():
    assert pieces(KINDS["gpt2"], "<|end|><think>") == ["<|end|>", "<think>"]
    assert pieces(KINDS["gpt2"], "<|end|><think>", parse_special=False) == [*"<|end|>", "<think>"]


def test_no_merge_makes_a_control_token():
    vocabulary = byte_level(["ab"]) | {"tokenizer.ggml.merges": ["a b", "nonsense", "no token"]}
    assert Tokenizer(vocabulary).encode("ab", parse_special=False) == [97, 98]


def test_decoding_by_token_type():
    tokenizer = Tokenizer(metadata("gpt2", [("Ġa", 1), ("<c>", 3), ("Ġu", 4), ("[PAD]", UNUSED)], pre="gpt-2"))
    assert tokenizer.decode(range(4)) == " aĠu"
    assert tokenizer.decode(range(4), special=True) == " a<c>Ġu"


def test_a_split_character_streams_whole():
    decoder = KINDS["gpt2"].decoder()
    assert [decoder.push(byte) for byte in "🌊".encode() + b"\xc3"] == ["", "", "", "🌊", ""]
    assert decoder.flush() == "\ufffd"


def test_a_lone_surrogate_becomes_a_replacement_character():
    assert KINDS["gpt2"].encode("\ud800") == list("\ufffd".encode())


def test_stop_ids():
    assert Tokenizer(byte_level(["<|im_end|>", "<|end|>", "<|user|>", "<x>"], eot_token_id=258)).stop_ids == {
        256,
        257,
        258,
    }
    assert Tokenizer(byte_level(["<|end|>", "<|return|>", "<|call|>"])).stop_ids == {257, 258}
    assert Tokenizer(metadata("gpt2", [("</s>", NORMAL)], pre="gpt-2")).stop_ids == set()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("pre", "novel"),
        ("model", "rwkv"),
        ("tokens", 3),
        ("token_type", [1]),
        ("merges", None),
        ("add_bos_token", "no"),
    ],
)
def test_bad_metadata_is_named(key, value):
    with pytest.raises(ModelError, match=f"tokenizer.ggml.{key}"):
        Tokenizer(byte_level() | {f"tokenizer.ggml.{key}": value}).encode("a")


def test_a_missing_rule_is_not_guessed_in_silence():
    with pytest.warns(UserWarning, match="GPT-2"):
        Tokenizer(byte_level(pre="default"))


@pytest.mark.parametrize("token", [-1, 10**6, 1.0, "1"])
def test_a_bad_id_is_refused(token):
    with pytest.raises(InputError, match="token id"):
        KINDS["gpt2"].decode([token])


@quick
@given(st.lists(st.text("ab<", min_size=1, max_size=4), unique=True), st.text("ab<c"))
def test_the_lexicon_finds_the_leftmost_longest(words, text):
    ids = {word: index for index, word in enumerate(words)}
    found = [(text.find(word), -len(word), ids[word]) for word in words if word in text]
    start, length, token = min(found, default=(None, None, None))
    assert Lexicon(ids).find(text) == ((start, start - length, token) if found else None)


@pytest.mark.parametrize("case", ["granitemoe", "gemma4-moe"])
def test_the_command_prints_the_ids(case, capsys):
    path = GOLDEN / case / "model.gguf"
    tokenizer = load_tokenizer(path)
    assert main(["tokenize", str(path), "-p", "Hi, été"]) == 0
    ids = json.loads(capsys.readouterr().out)
    assert tokenizer.decode(ids) == "Hi, été"
    assert (ids[0] == tokenizer.bos_id) == (case == "gemma4-moe")


@pytest.mark.parametrize("kind", KINDS)
@quick
@given(st.text(st.sampled_from("abc  \n'1.中。é"), min_size=20, max_size=200))
def test_a_text_gives_the_same_ids_in_parts_and_stops_when_there_are_enough(kind, text):
    whole = KINDS[kind].encode(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pymoe.text.tokenizer._PART", 3)
        assert KINDS[kind].encode(text) == whole
        some = KINDS[kind].encode(text + " a b" * 50, enough=5)
        assert 5 <= len(some) < len(whole) + 20 and some[:5] == whole[:5]


def test_stops_and_gemma_4_as_published_files_have_them():
    typed = [("<pad>", 3), ("<eos>", NORMAL), ("<bos>", 3), ("<unk>", 3), ("</s>", NORMAL), ("[EOT]", 3)]
    typed += [(text, NORMAL) for text in ("H", "i", "▁", "Hi", "▁Hi")]
    keys = {"merges": ["H i", "▁ Hi"], "bos_token_id": 2, "eos_token_id": 3}
    unsloth = Tokenizer(metadata("gemma4", typed, **keys))
    ollama = Tokenizer(metadata("llama", typed, pre="gemma4", add_bos_token=False, eos_token_ids=[0], **keys))
    assert unsloth.stop_ids == {1, 3, 5} == ollama.stop_ids - {0} and 0 in ollama.stop_ids
    assert unsloth.encode("Hi") == ollama.encode("Hi") == [2, 9]
