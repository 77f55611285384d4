"""What tests/placement/test_ranks.py runs under mpiexec. Rank 0 saves what it found, by name."""

import os
import signal
import sys
from pathlib import Path
from unittest import mock

import numpy as np
from golden_models import CASES, MOE_CASES, expected, model_path

import pymoe
from pymoe.engine.step import Piece, Taps
from pymoe.placement.mpi import shares
from pymoe.placement.mpi.follower import Follower
from pymoe.placement.mpi.sharing import Exchange

BRANCHING_CASES = ["gemma4-moe", "qwen35moe", "nemotron-puzzle"]


def golden(model, case):
    wanted = expected(case)
    ids, session = wanted["tokens"], model.session()
    found = {"logits": model.logits(ids), "pieces": [session.eval(ids[:45]), *(session.eval([id]) for id in ids[45:])]}
    return found | (
        {"schedule_logits": model.logits(ids, model.make_schedule(wanted["schedule"], rescale=False))}
        if case in MOE_CASES
        else {}
    )


def branches(model, case):
    """What a server does: forks, rewinds, steps that mix schedules, and steps that want nothing."""
    ids, runner = expected(case)["tokens"].tolist(), model._engine().runner
    trunk, other = runner.context(model.schedule), runner.context(model.make_schedule(1))
    runner.step([Piece(trunk, ids[:20], 0)])
    left, right = trunk.fork(), trunk.fork()
    logits = [
        runner.step([Piece(left, ids[20:23], 2, tentative=2), Piece(other, ids[:4], 0), Piece(right, ids[30:32])])
    ]
    logits.append(runner.step([Piece(trunk, ids[5:9]), Piece(other, ids[4:6])], Taps(routing=True)))
    left.rewind(22)
    del trunk
    logits.append(runner.step([Piece(left, ids[9:12]), Piece(right, ids[1:2])]))
    return np.concatenate(logits)


def jobs(folder):
    """Each is a name, a model, and what rank 0 does with it."""
    for case in CASES:
        yield case, model_path(case), lambda model, case=case: golden(model, case)
    for case in BRANCHING_CASES:
        yield case, model_path(case), lambda model, case=case: {"branches": branches(model, case)}
    yield "damaged", folder / "damaged.gguf", survive
    yield "interrupted", model_path("qwen35moe"), interrupt
    yield "wide", folder / "wide.gguf", lambda model: {"routed": model.tap(range(9), "blk.0.routed")["blk.0.routed"]}
    yield "quantised", model_path("gpt-oss-mxfp4"), lambda model: golden(model, "gpt-oss-mxfp4")


def survive(model):
    session = model.session()
    try:
        session.eval([1, 2, 3])
    except pymoe.ModelError as error:
        return {"error": str(error), "afterwards": model.logits([1, 2, 3], 0)}


def interrupt(model):
    """A recurrent state cannot be rewound, so all ranks must agree on whether the interrupted step took place."""
    session = model.session()
    session.eval([1, 2])
    with mock.patch.object(Exchange, "run", press_ctrl_c):
        try:
            session.eval([3, 4])
            return {}
        except KeyboardInterrupt:
            pass
    return {"afterwards": session.eval([1, 2, 3, 4, 5][len(session) :])}


def press_ctrl_c(*arguments, run=Exchange.run):
    signal.raise_signal(signal.SIGINT)
    run(*arguments)


def follow_and_forget(follower, follow=Follower.follow):
    follow(follower)
    assert not follower.runners and len(follower.contexts) <= 1, (follower.runners, follower.contexts)


def run_all(folder, block):
    """Experts of these models are one block of 32. With smaller blocks they are cut, as at full size."""
    shares.PANEL_ROWS, Follower.follow, found = block, follow_and_forget, {}
    for name, path, job in jobs(folder):
        with pymoe.load(path, threads=1, distributed=True) as model:
            found |= {f"{name}/{key}": value for key, value in job(model).items()}
    np.savez(folder / "found.npz", **found)


def lose_a_rank(how):
    Follower._pieces = lambda *_: os.kill(os.getpid(), getattr(signal, how))
    model = pymoe.load(model_path("qwen3moe"), threads=1, distributed=True)
    print("opened", flush=True)
    model.logits([1])
    print("answered", flush=True)


if __name__ == "__main__":
    if sys.argv[1].startswith("SIG"):
        lose_a_rank(sys.argv[1])
    else:
        run_all(Path(sys.argv[1]), int(sys.argv[2]))
