"""Every use of every model, under every setting that is meant to change only speed or memory, against the plain run.

A use joins in `uses.py`, and a setting by a function here. It yields a model, and then checks that it took effect.
"""

import pickle
import re
from contextlib import contextmanager
from functools import lru_cache
from itertools import cycle

import numpy as np
import pytest
from uses import GREEDY, USES, facts

import pymoe.ops
from pymoe.generation.drafts.lengths import StepCosts

#: Tiny models stay under every threshold of size. With these, they take the paths of large ones.
THRESHOLDS = {
    "pymoe.engine.head.LEAST_BYTES": 0,
    "pymoe.engine.runner.BATCH_TOKENS": 96,
    "pymoe.engine.runner.LOGIT_BYTES": 16 << 10,
    "pymoe.engine.runner.STAGE_WORK": 3e6,
    "pymoe.generation.drafts.networks._MOST_BACKLOG": 40,
    "pymoe.generation.reuse.LEAST_GAP": 48,
    "pymoe.generation.steps.SHARED_STEP_TOKENS": 24,
    "pymoe.placement.choice.LEAST_PACKED_BYTES": 0,
    "pymoe.placement.copies._TASK_BYTES": 4 << 10,
    "pymoe.placement.disk.tables._TABLE_BYTES": 128 << 10,
}
SETTINGS = {}


def setting(function):
    SETTINGS[function.__name__] = contextmanager(function)
    return function


def drafting(subject):
    """A model with no head drafts for itself, so its guesses are mostly right, as a made-up head's are not."""
    return {"draft": "head", "draft_model": subject.head if subject.has_head else subject.path}


@setting
def quantised_defaults(subject):
    """Weights are packed in the background, whenever that may be."""
    yield (model := subject.load(draft_model=subject.head))
    assert model.activity.cached_tokens >= 250
    model.engine.store.wait_until_loaded()
    assert model.engine.store.is_packed == subject.load(repack=True).engine.store.is_packed


@setting
def quantised_packed_drafts(subject):
    model = subject.load(repack=True, **drafting(subject))
    model.engine.store.wait_until_loaded()
    yield model
    assert model.activity.drafted_tokens and (model.engine.store.is_packed or pymoe.ops.isa() == "scalar")


@setting
def threads_after_pickling(subject):
    yield (model := pickle.loads(pickle.dumps(subject.load(threads=3, draft_model=subject.head))))
    assert model.threads == 3


@setting
def the_least_budget(subject):
    options = drafting(subject) if subject.head else {}
    with pytest.raises(pymoe.InputError, match="at least") as refusal:
        subject.load(memory_budget=1, **options)
    least = re.search(r"at least ([\d.]+ ?\w+)", str(refusal.value))[1]
    yield (model := subject.load(memory_budget=least, **options))
    assert model.expert_reads.misses or not model.expert_limits


@setting
def drafts_with_room_for_one_prompt(subject):
    (probe := subject.load(**drafting(subject))).generate(subject.ids[:-2], 1)
    model = subject.load(cache_ram=(room := probe.activity.cache_bytes), parallel=2, **drafting(subject))
    model.engine.store.wait_until_loaded()  # for the rough copy of the output matrix
    yield model
    model.generate([22, 23], 1)  # the latest conversation stays in the prefix cache, whatever its size
    assert model.activity.drafted_tokens and model.activity.cache_bytes <= room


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
    subject = subject.quantised if name.startswith("quantised") else subject
    wanted = plain_results(subject)
    act_large(monkeypatch)
    with SETTINGS[name](subject) as model:
        np.testing.assert_equal(results(model, subject), wanted)


def test_a_prefix_from_the_disk_gives_the_same_reply(subject, tmp_path, monkeypatch):
    """Apart from the settings, since it takes two models in turn."""
    first = subject.plain.generate(subject.ids[:270], 3, **GREEDY)
    history = [*first.prompt_tokens, *first.tokens, 21]
    wanted = facts(subject.plain.generate(history, 6, logprobs=1, **GREEDY))
    act_large(monkeypatch)
    with subject.load(cache_dir=tmp_path, **drafting(subject)) as earlier:
        earlier.generate(subject.ids[:270], 3, **GREEDY)
    with subject.load(cache_dir=tmp_path, **drafting(subject)) as later:
        (stream,) = later.submit([history], max_tokens=6, logprobs=1, **GREEDY)
        assert facts(stream.result()) == wanted and stream.reuse.restored >= 270
