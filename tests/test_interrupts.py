"""Ctrl-C at any instant leaves sessions, the scheduler and a memory budget usable and right."""

import random
import signal
import sys
import time

import numpy as np
import pytest
from golden_models import model_path

import pymoe

IDS = list(range(30, 50))
OPTIONS = {"max_tokens": 4, "seed": 1, "ignore_eos": True}
MODELS = {"recurrent": ("qwen35moe", None), "windowed": ("gemma4-moe", None), "budget": ("qwen3moe", "20M")}

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # in a finalizer


@pytest.fixture(params=MODELS)
def model(request):
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    case, budget = MODELS[request.param]
    yield pymoe.load(model_path(case), threads=1, memory_budget=budget)
    assert signal.signal(signal.SIGINT, usual) is signal.default_int_handler


def at_moment(moment, work):
    """Press Ctrl-C at one of the places where Python looks for signals. False if the work ended before it."""

    def watch(frame, event, argument):
        nonlocal moment
        moment -= event in ("call", "c_return")
        if moment == 0:
            moment = -1
            signal.raise_signal(signal.SIGINT)

    try:
        sys.setprofile(watch)
        work()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return moment < 0


def after(seconds, work):
    """The same, by the clock. True if the work was cut short."""
    usual = signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        try:
            signal.setitimer(signal.ITIMER_REAL, seconds)
            work()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt:
        return True
    finally:
        signal.signal(signal.SIGALRM, usual)
    return False


def test_at_every_moment_of_an_evaluation(model):
    expected, start, moment = model.logits(IDS)[-1], model.session(), 1
    start.eval(IDS[:10])
    while at_moment(moment, lambda: start.fork().eval(IDS[10:11])) and moment < 5000:
        session = start.fork()
        at_moment(moment, lambda session=session: session.eval(IDS[10:11]))
        assert np.array_equal(session.eval(IDS[len(session) :]), expected)
        moment += 1 + moment // 200
    assert moment > 50


def test_at_a_thousand_random_instants(model):
    choose, expected, logits = random.Random(0), model.generate(IDS, **OPTIONS), model.logits(IDS)[-1]
    start = time.perf_counter()
    model.generate(IDS[::-1], **OPTIONS)
    span, cut = time.perf_counter() - start, 0
    for number in range(1000):
        bystander, session = model.submit([IDS], **OPTIONS)[0], model.session()
        work = [
            lambda: model.generate(choose.sample(IDS, 20), **OPTIONS),
            lambda: list(model.stream(IDS, **OPTIONS)),
            lambda session=session: (session.eval(IDS[:9]), session.rewind(4), session.eval(IDS[4:12])),
        ][number % 3]
        cut += after(choose.uniform(1e-6, span), work)
        assert bystander.result() == expected
        assert np.array_equal(session.eval(IDS[len(session) :]), logits)
    assert cut > 100
