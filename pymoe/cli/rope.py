"""llama.cpp's flags for RoPE and YaRN. Each is short for an `--override-kv` of one key."""

import argparse
import math
from typing import Any

from pymoe.files.overrides import ARCHITECTURE

#: By flag: the key after `<architecture>.rope.`, its type, and what it is.
_FLAGS = {
    "--rope-scale": ("scaling.factor", float, "stretch the context by this factor"),
    "--rope-freq-scale": ("scaling.factor", float, "or by the inverse of this"),
    "--rope-freq-base": ("freq_base", float, "the base of the frequencies"),
    "--yarn-orig-ctx": ("scaling.original_context_length", int, "the context that the model was trained for"),
    "--yarn-beta-fast": ("scaling.yarn_beta_fast", float, "pairs that turn more often in it keep their frequency"),
    "--yarn-beta-slow": ("scaling.yarn_beta_slow", float, "pairs that turn less often are slowed in full"),
}


class _Override(argparse.Action):
    """Adds the key `const` to the overrides. As in llama.cpp, 0 and -1 leave the file's value."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        if value in (0, -1):
            return
        if not isinstance(value, str) and not 0 < value < math.inf:
            parser.error(f"{flag} is {value}; expected a number above 0")
        value = 1 / value if flag == "--rope-freq-scale" else value
        override = f"{ARCHITECTURE}.rope.{self.const}={type(value).__name__}:{value}"
        namespace.override_kv = [*(namespace.override_kv or ()), override]


def add_rope_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("longer contexts", "The defaults are the file's.")
    shared: dict[str, Any] = {"action": _Override, "dest": "override_kv"}
    kinds = "none", "linear", "yarn"
    group.add_argument("--rope-scaling", const="scaling.type", choices=kinds, help="how RoPE is stretched", **shared)
    for flag, (key, kind, what) in _FLAGS.items():
        group.add_argument(flag, const=key, type=kind, metavar="N" if kind is int else "X", help=what, **shared)
