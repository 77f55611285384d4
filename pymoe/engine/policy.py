"""A schedule as the runtime reads it."""

from collections.abc import Mapping

import numpy as np

from pymoe.engine.schedule import Schedule
from pymoe.graph.values import Mixture

# pm_policy in csrc/plan.h.
_RECORD = np.dtype(
    [("count", np.int32), ("rescale", np.int32), ("floor", np.float32), ("gain", np.float32), ("preference", np.uintp)]
)


class Policy:
    """One record for each layer. The schedule must have been checked against the same mixtures."""

    def __init__(self, schedule: Schedule, mixtures: Mapping[int, Mixture]) -> None:
        self.schedule = schedule
        self.slots = max(schedule, default=0)
        self.records = np.zeros(len(schedule), _RECORD)
        #: By layer, float32 [experts] added to the ranking. Minus infinity bans an expert.
        self.preferences: dict[int, np.ndarray] = {}
        for layer, banned in schedule.banned.items():
            self.preferences[layer] = np.zeros(mixtures[layer].experts, np.float32)
            self.preferences[layer][list(banned)] = -np.inf
        for layer in mixtures:
            preference = self.preferences[layer].ctypes.data if layer in self.preferences else 0
            floor, gain = schedule.floors.get(layer, 0), schedule.gains.get(layer, 1)
            self.records[layer] = schedule[layer], schedule.rescale, floor, gain, preference
        self.address = self.records.ctypes.data
