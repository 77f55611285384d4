"""What rank 0 tells the other ranks, and what they tell it."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pymoe._version import __version__
from pymoe.adapters.choice import AdapterPaths
from pymoe.engine.engine import Engine
from pymoe.engine.step import Taps
from pymoe.engine.stretches import Patch
from pymoe.placement.choice import Placement
from pymoe.schedules.schedule import Schedule


class Open(NamedTuple):
    """Open a model. The answer is `Opened`, or the text of an error."""

    model: int
    source: str
    threads: int | None
    override_kv: Mapping[str, Any] | None
    cache_types: tuple[str, str]
    placement: Placement
    adapters: AdapterPaths


class Opened(NamedTuple):
    traits: dict[str, str]
    #: The longest step that the rank has room for.
    batch_tokens: int


class Append(NamedTuple):
    """One piece of a step. A context gets a new number in every step, so a number stands for a fixed content."""

    #: The context that this one was forked from or goes on from, if any.
    origin: int | None
    #: Its schedule, unless that is the origin's.
    schedule: Schedule | None
    #: How many of the origin's tokens it keeps.
    length: int
    number: int
    ids: Sequence[int]
    wanted: int
    forced: Mapping[int, np.ndarray] | None
    tentative: int
    patches: Sequence[Patch]
    records: bool
    adapter: int | None
    together: bool
    grids: np.ndarray | None


class Step(NamedTuple):
    model: int
    pieces: list[Append]
    #: They decide for which tokens the last layer runs, and how often.
    taps: Taps | None


class Multiply(NamedTuple):
    """Hand in the logits of these final states, for the rank's rows of the output matrix."""

    model: int
    states: np.ndarray


Task: TypeAlias = Open | Step | Multiply | None


class Order(NamedTuple):
    """With no task, the job is over. `dropped` numbers the models and contexts that no later order will name."""

    task: Task
    dropped: set[int]


def traits(engine: Engine) -> dict[str, str]:
    """Ranks route alike only if they agree in all of these, since each works out the routing for itself."""
    prefix = f"{engine.config.architecture}."
    keys = [(key, np.asarray(value).tolist()) for key, value in engine.metadata.items() if key.startswith(prefix)]
    return {
        "version of pymoe": __version__,
        "weights": engine.file.fingerprint[:12],
        "metadata": hashlib.sha256(repr(sorted(keys)).encode()).hexdigest()[:12],
        "adapters": " ".join(key[:12] for key in engine.adapters.numbers),
        "instruction set (PYMOE_ISA chooses it)": engine.store.kernels.name,
    }
