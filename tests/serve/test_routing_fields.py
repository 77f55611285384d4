"""A request's own routing, and the experts that it ran."""

import base64
import io

import numpy as np
import pytest
from live_server import COMPLETIONS, events, serving

IDS = list(range(30, 50))
BODY = {"prompt": IDS, "max_tokens": 4, "temperature": 0, "ignore_eos": True, "return_routed_experts": True}


@pytest.fixture(scope="module")
def server():
    with serving("deepseek3") as served:
        yield served


def experts_of(choice):
    return np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))


@pytest.mark.parametrize(
    ("fields", "rules"),
    [
        ({}, {}),
        ({"expert_layers": 1, "prompt_expert_layers": 3}, {"expert_layers": 1, "prompt_expert_layers": 3}),
        (
            {"expert_bias": {"1": {"2": 9}}, "expert_gains": {"1": {"2": 0.5}}},
            {"bias": {1: {2: 9}}, "expert_gain": {1: {2: 0.5}}},
        ),
    ],
)
def test_the_experts_that_ran_come_in_vllm_s_form(server, fields, rules):
    schedule = server.model.make_schedule(**rules)
    wanted = server.model.generate(
        IDS, 4, expert_layers=schedule, temperature=0, ignore_eos=True, return_routed_experts=True
    )
    found = experts_of(server.http.post(COMPLETIONS, json=BODY | fields).json()["choices"][0])
    assert found.shape[:2] == (len(IDS) + 3, len(schedule)) and not found[:, 0].any()
    assert found.dtype == (np.int8 if "expert_layers" in fields else np.uint8)
    for layer, experts in wanted.experts.items():
        np.testing.assert_array_equal(found[:, layer], experts[:-1])
    last = events(server.http.post(COMPLETIONS, json=BODY | fields | {"stream": True}).text)[-1]
    np.testing.assert_array_equal(experts_of(last["choices"][0]), found)


def test_a_request_cannot_name_a_file_as_its_prompt_s_schedule(server):
    refusal = server.http.post(COMPLETIONS, json=BODY | {"prompt_expert_layers": __file__})
    assert refusal.status_code == 400 and "expected a count" in refusal.text
