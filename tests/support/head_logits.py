"""What a model's draft heads predict at every position of a prompt."""

import numpy as np

import pymoe
from pymoe.engine.step import Piece


def head_logits(path, ids, draft_model=None):
    """[tokens, vocabulary] for each head. A token meets the model's state at the one before, and the first zeros."""
    model = pymoe.load(path, threads=1, draft="head", draft_model=draft_model)
    runner, (drafter,) = model._engine().runner, model._generator().drafts.drafters("head")
    states = runner.states([Piece(runner.context(model.schedule), ids, len(ids))]).drafting
    fed = np.concatenate([np.zeros_like(states[:1]), states[:-1]])
    return [
        head(own.states([Piece(own.context(schedule), ids, len(ids))], feed=fed).final).copy()
        for own, schedule, head in drafter._networks
    ]
