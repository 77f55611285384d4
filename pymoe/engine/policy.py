"""A schedule as the runtime reads it."""

from collections.abc import Mapping

import numpy as np

from pymoe.graph.values import Mixture
from pymoe.schedules.schedule import Schedule

# pm_policy in csrc/plan.h.
_RECORD = np.dtype(
    [
        ("count", np.int32),
        ("rescale", np.int32),
        ("floor", np.float32),
        ("gain", np.float32),
        ("preference", np.uintp),
        ("sizes", np.uintp),
        ("spared", np.int64),
        ("bias", np.uintp),
        ("expert_gains", np.uintp),
    ]
)


class Policy:
    """One record for each layer. The schedule must have been checked against the same mixtures."""

    def __init__(self, schedule: Schedule, mixtures: Mapping[int, Mixture]) -> None:
        self.schedule = schedule
        trained = [mixture.count for mixture in mixtures.values()] if schedule.spared else []
        self.slots = max([*schedule, *trained], default=0)
        self.records = np.zeros(len(schedule), _RECORD)
        #: By layer, float32 [experts] added to the ranking. Minus infinity bans an expert.
        self.preferences: dict[int, np.ndarray] = {}
        for layer, banned in schedule.banned.items():
            self.preferences[layer] = np.zeros(mixtures[layer].experts, np.float32)
            self.preferences[layer][list(banned)] = -np.inf
        self._sizes = {layer: np.array(rows, np.float32) for layer, rows in schedule.sizes.items()}
        for layer, mixture in mixtures.items():
            preference = self.preferences[layer].ctypes.data if layer in self.preferences else 0
            floor, gain = schedule.floors.get(layer, 0), schedule.gains.get(layer, 1)
            sizes = self._sizes[layer].ctypes.data if layer in self._sizes and layer not in schedule.forced else 0
            spared = schedule.spared if mixture.count else 0
            rescale = schedule.rescale and mixture.fixed is None  # a table's picks are not the router's best
            self.records[layer] = schedule[layer], rescale, floor, gain, preference, sizes, spared, 0, 0
        self.address = self.records.ctypes.data
