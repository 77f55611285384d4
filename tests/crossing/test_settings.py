"""Every use of every model, under every setting that is meant to change only speed or memory, against the plain run.

A use joins in `uses.py`, and a setting in `SETTINGS`.
"""

import re
from collections.abc import Callable
from functools import lru_cache
from itertools import cycle
from typing import NamedTuple

import numpy as np
import pytest
from uses import USES

import pymoe
from pymoe.generation.drafts.lengths import StepCosts

#: Tiny models stay under every threshold of size. With these, they take the paths of large ones.
THRESHOLDS = {
    "pymoe.engine.head.LEAST_BYTES": 0,
    "pymoe.engine.runner.BATCH_TOKENS": 96,
    "pymoe.engine.runner.LOGIT_BYTES": 16 << 10,
}


class Setting(NamedTuple):
    #: From a subject to options of `load`.
    options: Callable
    #: From the model after use, and its subject, to whether the setting had any effect.
    took_effect: Callable
    is_quantised: bool = False


def least_budget(subject):
    with pytest.raises(pymoe.InputError, match="at least") as refusal:
        subject.load(memory_budget=1)
    return {"memory_budget": re.search(r"at least ([\d.]+ ?\w+)", str(refusal.value))[1]}


def drafting(subject):
    """A model with no head drafts for itself, so its guesses are mostly right, as a made-up head's are not."""
    return {"draft": "head", "draft_model": subject.head if subject.has_head else subject.path}


def room_for_one_prompt(subject):
    model = subject.load(**drafting(subject))
    model.generate(subject.ids[:-2], 1)
    return {"cache_ram": model.activity.cache_bytes, "parallel": 2}


def reused(model, subject):
    return model.activity.cached_tokens >= 250


def drafted(model, subject):
    return model.activity.drafted_tokens


SETTINGS = {
    "defaults": Setting(lambda subject: {"draft_model": subject.head}, reused),
    "threads": Setting(lambda subject: {"threads": 3}, lambda model, subject: model.threads == 3),
    "budget": Setting(least_budget, lambda model, subject: model.expert_reads.misses or not model.expert_limits),
    "drafts": Setting(lambda subject: drafting(subject) | room_for_one_prompt(subject), drafted),
    "packed": Setting(lambda subject: drafting(subject) | {"repack": True}, drafted, is_quantised=True),
}


def results(model, subject):
    return {f"{use.__name__}: {name}": value for use in USES for name, value in use(model, subject)}


@lru_cache(2)
def plain_results(subject):
    return results(subject.plain, subject)


def act_large(monkeypatch):
    """Lowers the thresholds, and gives drafts every length in turn, whatever steps cost on this machine."""
    for name, value in THRESHOLDS.items():
        monkeypatch.setattr(name, value)
    lengths = cycle([3, 1, 0, 16, 2])

    def best_lengths(costs, offers, room):
        return 2, [min(next(lengths), len(offer.chances), room // len(offers)) for offer in offers]

    monkeypatch.setattr(StepCosts, "best_lengths", best_lengths)


@pytest.mark.parametrize("name", SETTINGS)
def test_no_setting_changes_a_result(subject, name, monkeypatch):
    setting = SETTINGS[name]
    subject = subject.quantised if setting.is_quantised else subject
    wanted = plain_results(subject)
    act_large(monkeypatch)
    options = setting.options(subject)
    model = subject.load(**options)
    np.testing.assert_equal(results(model, subject), wanted)
    assert setting.took_effect(model, subject)
    model.generate([22, 23], 1)  # the latest conversation stays in the prefix cache, whatever its size
    assert model.activity.cache_bytes <= options.get("cache_ram", np.inf)
