"""What a checkpoint says of its tokens, its chat template and its sampling reaches the file."""

import base64
import json

import pytest
from golden_checkpoints import edit_json, unpack_checkpoint
from tokenizers import Tokenizer
from vocabularies import BYTE_CHARACTERS

from pymoe.checkpoints.chat import template_keys
from pymoe.convert.checkpoint import Checkpoint
from pymoe.convert.conversion import convert
from pymoe.convert.vocabulary import sampling_keys, vocabulary_keys
from pymoe.errors import ModelError
from pymoe.files.model_file import ModelFile
from pymoe.text.splitting import RULES
from pymoe.text.tokenizer import Tokenizer as OurTokenizer


def splitting_by(*patterns):
    splits = [{"type": "Split", "pattern": {"Regex": p}, "behavior": "Isolated", "invert": False} for p in patterns]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {"type": "Sequence", "pretokenizers": [*splits, byte_level]}


@pytest.mark.parametrize("rule", list(dict.fromkeys(RULES.values())))
def test_each_splitting_rule_is_recognised(rule, tmp_path):
    path = unpack_checkpoint("llama", tmp_path) / "tokenizer.json"
    model = json.loads(path.read_text("utf-8"))["model"] | {"ignore_merges": rule.whole_words}
    normalizer = {"type": "NFC"} if rule.nfc else None
    edit_json(path, pre_tokenizer=splitting_by(*rule.patterns), model=model, normalizer=normalizer)
    found = RULES[vocabulary_keys(Checkpoint(tmp_path))["tokenizer.ggml.pre"]]
    assert (found.patterns, found.whole_words, found.nfc) == (rule.patterns, rule.whole_words, rule.nfc)


def test_an_unknown_rule_is_not_guessed(tmp_path):
    edit_json(unpack_checkpoint("llama", tmp_path) / "tokenizer.json", pre_tokenizer=splitting_by(r"\w+"))
    with pytest.raises(ModelError, match="unknown rule"):
        vocabulary_keys(Checkpoint(tmp_path))


def test_a_sentencepiece_vocabulary_gives_the_original_ids(tmp_path):
    path = unpack_checkpoint("mixtral", tmp_path / "mixtral") / "tokenizer.json"
    path.write_bytes((unpack_checkpoint("gemma4-moe", tmp_path / "gemma") / "tokenizer.json").read_bytes())
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    edit_json(path, normalizer={"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, spaces]})
    convert(path.parent, tmp_path / "out.gguf", "BF16")
    metadata = ModelFile(tmp_path / "out.gguf").metadata
    assert metadata["tokenizer.ggml.model"] == "llama"
    text = "the other thing is that there are naïve ones in the end\n"
    assert OurTokenizer(metadata).encode(text) == Tokenizer.from_file(str(path)).encode(text).ids


def test_stops_and_sampling(tmp_path):
    edit_json(unpack_checkpoint("llama", tmp_path) / "config.json", eos_token_id=41, text_config={"eos_token_id": 42})
    edit_json(tmp_path / "generation_config.json", eos_token_id=[4, 0, 999, 5, 40], temperature=0.6, top_k=20)
    checkpoint = Checkpoint(tmp_path)
    keys = vocabulary_keys(checkpoint)
    assert [keys[f"tokenizer.ggml.{role}_token_id"] for role in ("eos", "eot", "eom")] == [0, 4, 5]
    assert OurTokenizer(keys).stop_ids >= {0, 4, 5, 40, 41, 42}
    assert sampling_keys(checkpoint) == {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}


NAMED = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]


@pytest.mark.parametrize(
    ("entry", "files", "wanted"),
    [
        (NAMED, {}, ("a", "b")),
        (NAMED, {"chat_template.jinja": "c", "additional_chat_templates/tool_use.jinja": "d"}, ("c", "d")),
        ("a", {"chat_template.jinja": "\n"}, ("a", None)),
        (None, {"chat_template.json": '{"chat_template": "c"}'}, ("c", None)),
        ("{% include 'chat_template.jinja' %}", {"chat_template.jinja": "c"}, ("c", None)),
        ('{%- include "other.jinja" -%}\n', {"other.jinja": "c"}, ("c", None)),
        ("{% include 'absent.jinja' %}", {}, (None, None)),
    ],
)
def test_templates_come_from_wherever_publishers_put_them(entry, files, wanted, tmp_path):
    edit_json(tmp_path / "tokenizer_config.json", chat_template=entry)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    keys = template_keys(tmp_path)
    assert (keys.get("tokenizer.chat_template"), keys.get("tokenizer.chat_template.tool_use")) == wanted


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_files_as_editors_save_them_give_the_same_file(encoding, tmp_path):
    folder = unpack_checkpoint("granitemoe", tmp_path / "hf")
    (folder / "chat_template.jinja").write_text("é\n{{ messages }}", "utf-8")
    edit_json(folder / "generation_config.json", eos_token_id=[40], top_k=3)
    convert(folder, tmp_path / "plain.gguf", "BF16", threads=1)
    for path in (*folder.glob("*.json"), folder / "chat_template.jinja"):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    convert(folder, tmp_path / "marked.gguf", "BF16", threads=1)
    assert (tmp_path / "plain.gguf").read_bytes() == (tmp_path / "marked.gguf").read_bytes()


@pytest.mark.parametrize("name", ["tokenizer_config.json", "generation_config.json", "chat_template.jinja"])
def test_a_file_that_cannot_be_read_is_named(name, tmp_path):
    (unpack_checkpoint("llama", tmp_path) / name).write_bytes(b'{"caf\xe9"')
    with pytest.raises(ModelError, match=f"{name} is not valid UTF-8"):
        vocabulary_keys(Checkpoint(tmp_path))


@pytest.mark.parametrize("form", ["merges.txt", "tiktoken.model", "qwen.tiktoken"])
def test_a_bare_vocabulary_gives_the_ids_of_tokenizer_json(form, tmp_path):
    path = unpack_checkpoint("llama", tmp_path) / "tokenizer.json"
    edit_json(path, pre_tokenizer=splitting_by(*RULES["qwen35"].patterns), normalizer={"type": "NFC"})
    description, original = json.loads(path.read_text("utf-8")), Tokenizer.from_file(str(path))
    added = {token["id"]: token for token in description["added_tokens"]}
    vocabulary = {token: index for token, index in description["model"]["vocab"].items() if index not in added}
    if form == "merges.txt":
        edit_json(tmp_path / "vocab.json", **vocabulary)
        lines = ["#version: 0.2", *map(" ".join, description["model"]["merges"])]
    else:
        spelled = {token: bytes(map(BYTE_CHARACTERS.index, token)) for token in vocabulary}
        lines = [f"{base64.b64encode(spelled[token]).decode()} {index}" for token, index in vocabulary.items()]
    (tmp_path / form).write_text("\n".join(lines) + "\n", "utf-8")
    path.unlink()
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=added, tokenizer_class="Unknown")
    with pytest.raises(ModelError, match=r"no tokenizer\.json"):
        vocabulary_keys(Checkpoint(tmp_path))
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="Qwen3_5Tokenizer")
    text = f"the other thing is that there are 123 nai\u0308ve ones{added[0]['content']} in the end\n"
    ids = OurTokenizer(vocabulary_keys(Checkpoint(tmp_path))).encode(text, add_special=False)
    assert ids == original.encode(text, add_special_tokens=False).ids and len(ids) < len(text) - 20
