"""Mixture-of-Experts language models on a CPU, with control of the routing."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pymoe._version import __version__
from pymoe.errors import ContextError, InputError, ModelError, PymoeError, ScheduleError

if TYPE_CHECKING:
    from pymoe import ops
    from pymoe.engine.generation import Completion
    from pymoe.loading import load_tokenizer
    from pymoe.model import Model, load
    from pymoe.schedules.schedule import Schedule
    from pymoe.session import Session
    from pymoe.text.replies import Reply, ToolCall, parse_reply
    from pymoe.tracing.trace import Trace

__all__ = [
    "Completion",
    "ContextError",
    "InputError",
    "Model",
    "ModelError",
    "PymoeError",
    "Reply",
    "Schedule",
    "ScheduleError",
    "Session",
    "ToolCall",
    "Trace",
    "__version__",
    "load",
    "load_tokenizer",
    "ops",
    "parse_reply",
]

# Each name is imported on first use, so that `import pymoe` and `pymoe --help` need not wait for NumPy.
_HOMES = {
    "Completion": "engine.generation",
    "Model": "model",
    "Reply": "text.replies",
    "Schedule": "schedules.schedule",
    "Session": "session",
    "ToolCall": "text.replies",
    "Trace": "tracing.trace",
    "load": "model",
    "load_tokenizer": "loading",
    "offload": "offload",  # not in __all__, since it needs torch
    "ops": "ops",
    "parse_reply": "text.replies",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pymoe' has no attribute {name!r}")
    home = import_module(f"pymoe.{_HOMES[name]}")
    return home if name == _HOMES[name] else getattr(home, name)


def __dir__() -> list[str]:
    return sorted(__all__)
