"""Hyperparameters, and overrides of them."""

import numpy as np
import pytest
from golden_checkpoints import GOLDEN

from pymoe.errors import InputError, ModelError
from pymoe.files.config import Config
from pymoe.files.model_file import ModelFile
from pymoe.files.overrides import parse_overrides

GLM = GOLDEN / "glm4moe" / "model.gguf"


def config(**keys):
    return Config({"general.architecture": "m", "m.block_count": 3} | {f"m.{key}": keys[key] for key in keys})


def test_values_and_defaults():
    c = config(k=2, ks=np.uint64([1, 0, 3]), flags=np.array([True, False, True]), on=True, word="yarn")
    assert (c.integer("k"), c.real("k"), c.flag("on"), c.text("word")) == (2, 2.0, True, "yarn")
    assert (c.integers("k"), c.integers("ks"), c.integers("flags")) == ([2, 2, 2], [1, 0, 3], [1, 0, 1])
    assert (c.integer("no", None), c.real("no", None), c.reals("no", 0.5)) == (None, None, [0.5] * 3)
    assert "k" in c
    assert "no" not in c


def test_draft_blocks_are_not_layers():
    c = Config(ModelFile(GLM).metadata)
    assert (c.architecture, c.block_count, c.layer_count) == ("glm4moe", 5, 4)
    with pytest.raises(ModelError, match="nextn_predict_layers is 3"):
        _ = config(nextn_predict_layers=3).layer_count


@pytest.mark.parametrize(
    ("reader", "value", "mention"),
    [
        ("integer", -1, "is -1"),
        ("integer", 2**40, "from 0 to"),
        ("integer", 2.0, "is 2.0"),
        ("integer", True, "is True"),
        ("integer", np.int32([1, 2, 3]), "is an array of 3"),
        ("real", float("nan"), "is nan"),
        ("real", 1e300, "finite"),
        ("flag", "true", "true or false"),
        ("text", 1, "a string"),
        ("integers", np.int32([1, 2]), "has 2 entries; expected one per block, 3"),
        ("integers", np.int32([1, -2, 3]), "is -2 for block 1"),
        ("integers", "123", "is '123'"),
        ("reals", np.float32([1, 2, np.inf]), "is inf for block 2"),
    ],
)
def test_bad_and_missing_values_name_the_full_key(reader, value, mention):
    with pytest.raises(ModelError, match=rf"m\.key .*{mention}|m\.key {mention}"):
        getattr(config(key=value), reader)("key")
    with pytest.raises(ModelError, match=r"lacks the key m\.key"):
        getattr(config(), reader)("key")


def test_overrides_in_every_form():
    arguments = ["a=int:1, 2,3,b.c=float:0.5", '"d=str:x,y=int:1",e=bool:true', "f=str:a=b:c, d"]
    expected = {"a": [1, 2, 3], "b.c": 0.5, "d": "x,y=int:1", "e": True, "f": "a=b:c, d"}
    assert parse_overrides(arguments) == expected


@pytest.mark.parametrize("argument", ["", "a", "a=4", "a=u32:4", "a=int:abc", "a=int:1,,2", "a=float:nan", "a=bool:1"])
def test_bad_overrides(argument):
    with pytest.raises(InputError, match="override"):
        parse_overrides([argument])


def test_an_override_replaces_or_adds_a_key():
    c = Config(ModelFile(GLM, {"glm4moe.expert_used_count": [0, 1, 2, 3, 4], "glm4moe.new": np.int8(3)}).metadata)
    assert (c.integers("expert_used_count"), c.integer("new")) == ([0, 1, 2, 3, 4], 3)
    for bad in ({"a": None}, {"a": [1, "b"]}, {"a": 2**70}, {1: 1}, ["a=int:1"]):
        with pytest.raises(InputError):
            ModelFile(GLM, bad)
