"""The switches for reasoning, as each template wants them."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from pymoe.errors import InputError

#: The efforts of OpenAI's and Anthropic's protocols, from least to most.
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_NO_EFFORT = "no_think"  # Hunyuan's word for "none"
_LEVELS = {_NO_EFFORT: 0} | {effort: level for level, effort in enumerate(EFFORTS)}
_NAMES = ("reasoning_effort", "thinking_effort")  # the second is Kimi's


def taken_efforts(template: str, render: Callable[[dict[str, Any]], str]) -> list[str]:
    """The efforts that a template knows. Some refuse any other word, and some take it for their default."""

    def text(effort: str) -> str | None:
        try:
            return render(dict.fromkeys(_NAMES, effort) | {"enable_thinking": True, "thinking": True})
        except InputError:
            return None

    texts = {effort: text(effort) for effort in _LEVELS if effort in EFFORTS or effort in template}
    default = text("unheard-of")
    known = [effort for effort in texts if texts[effort] not in (None, default)]
    if default is None:
        return known
    others = [effort for effort in texts if texts[effort] == default]
    named = [effort for effort in others if re.search(rf"\b{effort}\b", default, re.I) and effort in template]
    # A default that the prompt does not name is the least: such templates only add a sentence that asks for more.
    return known + (named if known and named else [e for e in others if all(_LEVELS[e] < _LEVELS[k] for k in known)])


def reasoning_switches(given: Mapping[str, Any], template: str, taken: Callable[[], Collection[str]]) -> dict[str, Any]:
    """`given`, with the switch for reasoning under the template's name for it, and the nearest effort `taken`."""
    variables = dict(given)
    if (thinks := given.get("enable_thinking", given.get("thinking"))) is not None:
        variables = {"enable_thinking": thinks, "thinking": thinks} | variables
        if "enable_thinking" not in template and "'disabled'" in template.replace('"', "'"):
            variables.setdefault("thinking_mode", "enabled" if thinks else "disabled")
        if _NO_EFFORT in template and "enable_thinking" not in template:  # the effort is its only switch
            variables["reasoning_effort"] = given.get("reasoning_effort", "high") if thinks else "none"
    if (effort := variables.get("reasoning_effort")) in EFFORTS:
        wanted = _LEVELS[effort] + 0.1  # of two that are as near, the greater
        nearest = min(taken(), key=lambda other: abs(_LEVELS[other] - wanted), default=effort)
        variables = dict.fromkeys(_NAMES, nearest) | variables | {"reasoning_effort": nearest}
    return variables
