"""Models, prompts and replies for the tests of batching and of the prefix cache."""

import numpy as np
from golden_models import model_path

import pymoe

GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 2}


def load(case="qwen3moe", **options):
    return pymoe.load(model_path(case), threads=1, **{"draft": "off"} | options)  # many of the tests count steps


def ids(count, seed=0):
    return np.random.default_rng(seed).integers(10, 300, count).tolist()


def begin(model, prompt, count=4, experts=None, **options):
    return model.submit([prompt], max_tokens=count, expert_layers=experts, **GREEDY | options)[0]


def alone(case, *order):
    return begin(load(case, cache_ram=0), *order).result().logprobs


def say(role, content, **rest):
    return {"role": role, "content": content, **rest}
