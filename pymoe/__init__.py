"""Mixture-of-Experts language models on a CPU, with control of the routing."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pymoe._version import __version__
from pymoe.errors import ContextError, InputError, ModelError, PymoeError, ScheduleError

if TYPE_CHECKING:
    from pymoe import ops
    from pymoe.chat.formats import parse_reply
    from pymoe.files.control_vector import read_control_vector
    from pymoe.generation.stream import Stream
    from pymoe.loading import load
    from pymoe.model import Model
    from pymoe.results import Completion, Event, Reply, ToolCall
    from pymoe.schedules.schedule import Schedule
    from pymoe.session import Session
    from pymoe.sources.vocabulary import load_tokenizer
    from pymoe.tracing.trace import Trace, Traces

__all__ = [
    "Completion",
    "ContextError",
    "Event",
    "InputError",
    "Model",
    "ModelError",
    "PymoeError",
    "Reply",
    "Schedule",
    "ScheduleError",
    "Session",
    "Stream",
    "ToolCall",
    "Trace",
    "Traces",
    "__version__",
    "load",
    "load_tokenizer",
    "ops",
    "parse_reply",
    "read_control_vector",
]

# Each name is imported on first use, so that `import pymoe` and `pymoe --help` need not wait for NumPy.
_HOMES = {
    "Completion": "results",
    "Event": "results",
    "Model": "model",
    "Reply": "results",
    "Schedule": "schedules.schedule",
    "Session": "session",
    "Stream": "generation.stream",
    "ToolCall": "results",
    "Trace": "tracing.trace",
    "Traces": "tracing.trace",
    "load": "loading",
    "load_tokenizer": "sources.vocabulary",
    "parse_reply": "chat.formats",
    "read_control_vector": "files.control_vector",
    "offload": "offload",  # not in __all__, since it needs torch
    "ops": "ops",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pymoe' has no attribute {name!r}")
    home = import_module(f"pymoe.{_HOMES[name]}")
    return home if name == _HOMES[name] else getattr(home, name)


def __dir__() -> list[str]:
    return sorted(__all__)
