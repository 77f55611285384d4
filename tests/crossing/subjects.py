"""A test model, with the tokens and schedules that the tables run on it."""

from functools import cached_property

import numpy as np
from command_line import output

import pymoe

#: One thread, one reply at a time, mapped weights, no prefix cache, no drafts and the whole output matrix.
PLAIN = {"memory_budget": "off", "repack": False, "parallel": 1, "cache_ram": 0, "draft": "off", "exact_head": True}
#: A little more than one page of the KV cache.
CONTEXT = 300
TEXT = "Tides rise twice a day, 50 minutes later each time. for x in range(9): print(x * x)\nWho keeps the light? " * 12


class Subject:
    """`numerics` are the options of `load` that may change results, and so hold for the plain run too."""

    def __init__(self, path, head, has_head, folder, **numerics):
        self.path, self.head, self.has_head, self.folder, self.numerics = path, head, has_head, folder, numerics
        self.plain = self.load(**PLAIN)

    def load(self, path=None, **options):
        return pymoe.load(path or self.path, **{"threads": 1, "ctx_size": CONTEXT} | self.numerics | options)

    def converted(self, type, *flags):
        if not (path := self.folder / f"{type}-{len(flags)}.gguf").exists():
            output("convert", self.path, "-o", path, "--type", type, "-t", 1, *flags)
        return path

    @cached_property
    def quantised(self):
        """The same model with weights that can be packed, and a quantised KV cache."""
        caches = {"cache_type_k": "q8_0", "cache_type_v": "q8_0"}
        return Subject(self.converted("Q8_0"), self.head, self.has_head, self.folder, **caches)

    @cached_property
    def ids(self):
        """A full context of a few phrases in random order, so that drafts from the context have something to find."""
        random = np.random.default_rng(0)
        phrases = random.integers(20, min(self.plain.vocab_size, 300), (24, 5))
        return random.choice(phrases, CONTEXT // 5).ravel().tolist()

    @cached_property
    def logits(self):
        logits = self.plain.logits(self.ids)
        assert np.isfinite(logits).all()
        return logits

    @cached_property
    def routed_layers(self):
        """Those whose routing a schedule can change."""

        def can_change(layer):
            try:
                return bool(self.plain.make_schedule(f"{layer}:0"))
            except pymoe.ScheduleError:
                return False

        return [layer for layer in self.plain.expert_limits if can_change(layer)]

    @cached_property
    def schedules(self):
        """The file's, and then one for each kind of rule. A dense model has its own in every place."""
        model, layers = self.plain, self.routed_layers
        if not layers:
            return [model.schedule] * 5

        def everywhere(count):
            return ",".join(f"{layer}:{min(count, model.expert_limits[layer])}" for layer in layers)

        return [
            model.schedule,
            model.make_schedule(everywhere(1), rescale=True),
            model.make_schedule(everywhere(99), rescale=False, floor=dict.fromkeys(layers, 0.1)),
            model.make_schedule(f"{layers[-1]}:0", gain={layers[0]: 0.7}, bias={layers[0]: {1: 2.0}}),
            model.make_schedule(ban={layers[0]: [1]}, force={layers[-1]: [3, 0]}, expert_gain={layers[-1]: {3: 0.5}}),
        ]
