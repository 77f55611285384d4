"""What a checkpoint says of its tokens, its chat template and its sampling reaches the file."""

import json

import pytest
from golden_checkpoints import edit_json, unpack_checkpoint
from tokenizers import Tokenizer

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


def test_templates_stops_and_sampling(tmp_path):
    unpack_checkpoint("llama", tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    edit_json(tmp_path / "generation_config.json", eos_token_id=[4, 0, 999, 5], temperature=0.6, top_k=20)
    checkpoint = Checkpoint(tmp_path)
    keys = vocabulary_keys(checkpoint)
    assert keys["tokenizer.chat_template"] == "{{ messages }}"
    assert [keys[f"tokenizer.ggml.{role}_token_id"] for role in ("eos", "eot", "eom")] == [0, 4, 5]
    assert sampling_keys(checkpoint) == {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}

    named = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]
    edit_json(tmp_path / "tokenizer_config.json", chat_template=named, add_bos_token=True)
    keys = vocabulary_keys(checkpoint)
    assert (keys["tokenizer.chat_template"], keys["tokenizer.chat_template.tool_use"]) == ("a", "b")
    assert keys["tokenizer.ggml.add_bos_token"] is True
