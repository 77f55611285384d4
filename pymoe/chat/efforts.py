"""The switches for reasoning, as each template wants them."""

from collections.abc import Callable, Mapping
from typing import Any

#: The efforts of OpenAI's and Anthropic's protocols, from least to most.
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_NO_EFFORT = "no_think"  # Hunyuan's word for "none"


def reasoning_switches(given: Mapping[str, Any], template: str, takes: Callable[[str], bool]) -> dict[str, Any]:
    """`given`, with the switch for reasoning under the template's name for it, and an effort that it `takes`."""
    variables = dict(given)
    if (thinks := given.get("enable_thinking", given.get("thinking"))) is not None:
        variables = {"enable_thinking": thinks, "thinking": thinks} | variables
        if "enable_thinking" not in template and "'disabled'" in template.replace('"', "'"):
            variables.setdefault("thinking_mode", "enabled" if thinks else "disabled")
        if _NO_EFFORT in template and "enable_thinking" not in template:  # the effort is its only switch
            variables["reasoning_effort"] = given.get("reasoning_effort", "high") if thinks else "none"
    if (effort := variables.get("reasoning_effort")) in EFFORTS:
        wanted = EFFORTS.index(effort) + 0.1  # of two that are as near, the greater
        nearest = sorted(EFFORTS, key=lambda other: abs(EFFORTS.index(other) - wanted))
        nearest = [_NO_EFFORT] * (effort == "none" and _NO_EFFORT in template) + nearest
        variables["reasoning_effort"] = next(filter(takes, nearest), effort)
    return variables
