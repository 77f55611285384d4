import random

import pytest
from targets import TARGETS, attempt, seeds


@pytest.mark.filterwarnings("ignore:.*has no effect")
@pytest.mark.parametrize("target", TARGETS.values())
def test_seeds_are_accepted_and_their_mutants_raise_only_our_errors(target):
    choose, examples = random.Random(0), seeds(target)
    assert all(attempt(target, seed) for seed in examples)
    for _ in range(300):
        data = bytearray(choose.choice(examples))
        start = choose.randrange(min(len(data), 1500))
        data[start : start + choose.randrange(3)] = choose.choices(data + b"\xff-9", k=choose.randrange(3))
        attempt(target, bytes(data))
