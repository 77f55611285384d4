"""Which format each tensor gets. A type such as Q4_K_M is a recipe: a base format, with more bits where they matter."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from pymoe.checkpoints.weight import F32, Weight
from pymoe.errors import InputError
from pymoe.files.formats import Format, format_named


@dataclass(frozen=True)
class Recipe:
    """`favoured` is for the value and down matrices of about half the layers. `finer` is for all of them and
    for attention's output. `file_type` is GGUF's label."""

    file_type: int
    base: str
    head: str
    favoured: str
    finer: str = ""


RECIPES = {
    "Q4_K_M": Recipe(15, "Q4_K", "Q6_K", "Q6_K"),
    "Q5_K_M": Recipe(17, "Q5_K", "Q6_K", "Q6_K"),
    "Q4_K_S": Recipe(14, "Q4_K", "Q6_K", "Q4_K"),
    "Q5_K_S": Recipe(16, "Q5_K", "Q6_K", "Q5_K"),
    "IQ4_XS": Recipe(30, "IQ4_XS", "Q6_K", "IQ4_XS"),
    "IQ4_NL": Recipe(25, "IQ4_NL", "Q6_K", "IQ4_NL"),
    "Q3_K_S": Recipe(11, "Q3_K", "Q6_K", "Q3_K"),
    "Q3_K_M": Recipe(12, "Q3_K", "Q6_K", "Q4_K", finer="Q4_K"),
    "Q3_K_L": Recipe(13, "Q3_K", "Q6_K", "Q5_K", finer="Q5_K"),
    "Q2_K": Recipe(10, "Q2_K", "Q6_K", "Q3_K", finer="Q3_K"),
    "Q6_K": Recipe(18, "Q6_K", "Q6_K", "Q6_K"),
    "Q8_0": Recipe(7, "Q8_0", "Q8_0", "Q8_0"),
    "Q4_0": Recipe(2, "Q4_0", "Q6_K", "Q4_0"),
    "BF16": Recipe(32, "BF16", "BF16", "BF16"),
    "F16": Recipe(1, "F16", "F16", "F16"),
    "F32": Recipe(0, "F32", "F32", "F32"),
}
MXFP4_FILE_TYPE = 38

_EXACT = re.compile(
    r"norm|ffn_gate_inp|_conv1d|hc_(attn_|ffn_)?fn|_ape|indexer\.proj|shortconv\.conv|^(token_types|position_embd|cls)"
    r"|(?<!\.weight)$"
)
_VALUES = re.compile(r"blk\.([0-9]{1,9})\.attn_(?:v|qkv|kv_b)\.weight")
_DOWN = re.compile(r"blk\.([0-9]{1,9})\.ffn_down")
_FOR_NARROW_ROWS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_FOR_NARROW_ROWS |= dict.fromkeys(("Q2_K", "Q3_K", "IQ4_XS"), "IQ4_NL")
_INTEGERS = ("I8", "I16", "I32", "I64")


def recipe_named(name: str) -> Recipe:
    if name.upper() not in RECIPES:
        raise InputError(f"cannot convert to the type {name!r}; the types are {', '.join(RECIPES)}")
    return RECIPES[name.upper()]


def choose_formats(recipe: Recipe, tensors: Mapping[str, Weight], blocks: int, experts: int) -> dict[str, Format]:
    head = "output.weight" if "output.weight" in tensors else "token_embd.weight"
    value_blocks = sorted({int(match[1]) for name in tensors if (match := _VALUES.fullmatch(name))})
    quantises = format_named(recipe.base).block > 1

    def wanted(name: str) -> str:
        if name == head:
            return recipe.head
        if name == "per_layer_model_proj.weight" and quantises:
            return "BF16"
        # Beside eight large experts, attention is so small a part of the model that its bits are nearly free.
        if experts == 8 and quantises:
            if name.endswith(".attn_k.weight") or _VALUES.fullmatch(name):
                return "Q8_0"
            if name.endswith(".attn_output.weight") and recipe.base == "Q4_K":
                return "Q5_K"
        if recipe.finer and (_VALUES.fullmatch(name) or _DOWN.match(name) or name.endswith(".attn_output.weight")):
            return recipe.finer
        if match := _VALUES.fullmatch(name):
            return recipe.favoured if _favoured(value_blocks.index(int(match[1])), len(value_blocks)) else recipe.base
        return recipe.favoured if (match := _DOWN.match(name)) and _favoured(int(match[1]), blocks) else recipe.base

    def choose(name: str, weight: Weight) -> Format:
        # MXFP4 experts were trained in that format: any other is larger, and no more exact.
        if weight.format.name in _INTEGERS or (weight.format.name == "MXFP4" and recipe.base != "F32"):
            return weight.format
        if len(weight.shape) < 2 or _EXACT.search(name):
            return F32
        return format_for_width(wanted(name), weight.width)

    return {name: choose(name, weight) for name, weight in tensors.items()}


def format_for_width(type: str, width: int) -> Format:
    """That format, or the nearest whose blocks divide a row."""
    choices = map(format_named, (type, _FOR_NARROW_ROWS.get(type, type), "F16"))
    return next(format for format in choices if width % format.block == 0)


def _favoured(index: int, count: int) -> bool:
    """The first and last eighths, and every third between."""
    return not count // 8 <= index < 7 * count // 8 or (index - count // 8) % 3 == 2
