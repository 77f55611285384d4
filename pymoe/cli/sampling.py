"""The flags that choose among a model's next tokens, as llama.cpp spells them."""

import argparse
import re
from typing import Any

from pymoe.errors import InputError
from pymoe.files.text import argument_text

#: By the name of the setting: its flags, its type and what it does.
_FLAGS: dict[str, tuple[tuple[str, ...], type, str]] = {
    "temperature": (("--temp", "--temperature"), float, "0 always takes the likeliest token"),
    "top_k": (("--top-k",), int, "keep this many tokens, or all with 0"),
    "top_p": (("--top-p",), float, "keep the tokens that make up this much probability"),
    "min_p": (("--min-p",), float, "drop tokens below this share of the likeliest"),
    "repeat_penalty": (("--repeat-penalty",), float, "divide the logits of recent tokens by this"),
    "repeat_last_n": (("--repeat-last-n",), int, "how many tokens count as recent, or all with -1"),
    "presence_penalty": (("--presence-penalty",), float, "lower the logits of the reply's tokens by this"),
    "frequency_penalty": (("--frequency-penalty",), float, "and by this for each time they occur"),
    "dry_multiplier": (("--dry-multiplier",), float, "DRY lowers a token that would extend a repeat by this"),
    "dry_base": (("--dry-base",), float, "times this for each further token of the repeat"),
    "dry_allowed_length": (("--dry-allowed-length",), int, "from this length on"),
    "dry_penalty_last_n": (("--dry-penalty-last-n",), int, "how many tokens DRY searches, or all with -1"),
    "seed": (("-s", "--seed"), int, "the same seed gives the same text"),
}
#: The samplers in the order that they run, under llama.cpp's names, with the settings that turn each off.
_CHAIN: dict[str, dict[str, float]] = {
    "penalties": {"repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0},
    "dry": {"dry_multiplier": 0},
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
    "temperature": {"temperature": 1},
}
#: llama.cpp's other samplers. They are off by default, and the flags that would turn them on are refused.
_ALWAYS_OFF = ("top_n_sigma", "typ_p", "xtc")


def add_sampling_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("sampling", "The defaults are the file's, or else llama.cpp's.").add_argument
    for name, (flags, kind, what) in _FLAGS.items():
        add(*flags, dest=name, type=kind, metavar="N" if kind is int else "X", help=what)
    add(
        "--dry-sequence-breaker",
        action="append",
        metavar="TEXT",
        help='a text that no repeat spans, or none; repeatable (default: \\n : " *)',
    )
    add(
        "-l",
        "--logit-bias",
        type=_bias,
        action="append",
        metavar="ID+X",
        help="raise or lower a token's logit, as in 15043+1, or ban it, as in 15043-inf; repeatable",
    )
    add("--samplers", metavar="A;B", help=f"run only these of {';'.join(_CHAIN)}")


def sampling_options(args: argparse.Namespace) -> dict[str, Any]:
    """The sampling settings for `Model.submit`, with None where the file's or the default holds."""
    options = {name: getattr(args, name) for name in _FLAGS}
    biases: dict[int, float] = {}
    for token, amount in args.logit_bias or ():
        biases[token] = biases.get(token, 0) + amount
    if args.samplers is not None:
        options |= _left_out(args.samplers, options)
    return options | {"logit_bias": biases or None, "dry_sequence_breakers": _breakers(args.dry_sequence_breaker)}


def _breakers(given: list[str] | None) -> list[str] | None:
    """As in llama.cpp, `none` drops the breakers before it, and `\\n` and `\\t` are escapes."""
    if given is None:
        return None
    breakers: list[str] = []
    for text in (argument_text(each, "the text given with --dry-sequence-breaker") for each in given):
        breakers = [] if text == "none" else [*breakers, text.replace("\\n", "\n").replace("\\t", "\t")]
    return breakers


def _bias(text: str) -> tuple[int, float]:
    if match := re.fullmatch(r"\s*([0-9]{1,9})([+-](?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?|-inf)\s*", text, re.I):
        return int(match[1]), float(match[2])
    raise argparse.ArgumentTypeError(f"found {text!r:.40}; expected a token id and an amount, as 15043+1 or 15043-inf")


def _left_out(samplers: str, options: dict[str, Any]) -> dict[str, float]:
    """The settings that turn off each sampler which `--samplers` does not name."""
    names = [name.strip().lower().replace("-", "_") for name in samplers.split(";")]
    names = [{"temp": "temperature"}.get(name, name) for name in names if name and name not in _ALWAYS_OFF]
    if names != [name for name in _CHAIN if name in names]:
        raise InputError(f"--samplers is {samplers!r:.80}; expected some of {';'.join(_CHAIN)}, in that order")
    off = {}
    for sampler in (name for name in _CHAIN if name not in names):
        for setting, neutral in _CHAIN[sampler].items():
            if options[setting] not in (None, neutral):
                raise InputError(f"{_FLAGS[setting][0][0]} needs {sampler}, which --samplers leaves out")
            off[setting] = neutral
    return off
