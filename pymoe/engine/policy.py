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
        self.max_k = max([*schedule, *trained], default=0)
        self.records = np.zeros(len(schedule), _RECORD)
        bans = {layer: dict.fromkeys(banned, -np.inf) for layer, banned in schedule.banned.items()}
        #: By layer, float32 [experts] added to the ranking. Minus infinity bans an expert.
        self.preferences = _rows(bans, mixtures, 0)
        sized = {
            layer: np.array(rows, np.float32) for layer, rows in schedule.sizes.items() if layer not in schedule.forced
        }
        #: The records point into these.
        self._arrays = (
            self.preferences,
            sized,
            _rows(schedule.biases, mixtures, 0),
            _rows(schedule.expert_gains, mixtures, 1),
        )
        for layer, mixture in mixtures.items():
            preference, sizes, bias, gains = (each[layer].ctypes.data if layer in each else 0 for each in self._arrays)
            floor, gain = schedule.floors.get(layer, 0), schedule.gains.get(layer, 1)
            spared = schedule.spared if mixture.count else 0
            rescale = schedule.rescale and mixture.fixed is None  # a table's picks are not the router's best
            self.records[layer] = schedule[layer], rescale, floor, gain, preference, sizes, spared, bias, gains
        self.address = self.records.ctypes.data


def _rows(
    values: Mapping[int, Mapping[int, float]], mixtures: Mapping[int, Mixture], neutral: float
) -> dict[int, np.ndarray]:
    """By layer, float32 [experts], with `neutral` for the experts that are not named."""
    return {
        layer: np.array([named.get(expert, neutral) for expert in range(mixtures[layer].experts)], np.float32)
        for layer, named in values.items()
    }
