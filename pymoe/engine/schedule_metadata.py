"""The metadata that stores a schedule in a GGUF file. `Engine` reads it back."""

import json
from typing import Any

import numpy as np

from pymoe.engine.engine import Engine
from pymoe.errors import ScheduleError
from pymoe.schedules.file import COUNTS_KEY, SCHEDULE_KEY, TRAINED_KEY
from pymoe.schedules.schedule import Schedule


def schedule_metadata(engine: Engine, schedule: Schedule, is_private: bool = False) -> dict[str, Any]:
    """Keys to replace, with None for those to remove. Other engines see no sign of a private schedule."""
    mixtures, stored = engine.graph.mixtures, engine.file.metadata.typed
    if not mixtures:
        raise ScheduleError("the model has no experts to schedule")
    count_key = engine.config.full_key("expert_used_count")
    trained = stored.get(TRAINED_KEY, stored[count_key])
    # Blocks that are dense or never run keep their entry: llama.cpp mostly takes block 0's for all, and 0 would not do.
    counts = np.broadcast_to(trained, engine.config.block_count).astype(np.int32)
    counts[list(mixtures)] = [schedule[layer] for layer in mixtures]
    document = json.dumps(schedule.document()) if schedule.options else None
    return {
        count_key: trained if is_private else counts,
        COUNTS_KEY: counts if is_private else None,
        TRAINED_KEY: trained,
        SCHEDULE_KEY: document,
    }
