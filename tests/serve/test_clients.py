"""Clients are kept apart: none learns from the prefix cache what another has sent."""

import json

import pytest
from live_server import CHAT, COMPLETIONS, serving

from pymoe.serve.guards import client_salt

PATHS = [CHAT, COMPLETIONS, "/v1/responses", "/v1/messages"]


@pytest.fixture(scope="module")
def live():
    with serving(api_key=("alice", "bob")) as live:
        yield live


def reused(live, path, text, key, **fields):
    """The tokens that a request took from the cache."""
    name = {COMPLETIONS: "prompt", "/v1/responses": "input"}.get(path, "messages")
    text = f"{path} {text}"
    body = {name: [{"role": "user", "content": text}] if name == "messages" else text, "max_tokens": 1} | fields
    before = live.model.activity.cached_tokens
    assert live.http.post(path, json=body, headers={"x-api-key": key}).is_success
    return live.model.activity.cached_tokens - before


@pytest.mark.parametrize("path", PATHS)
def test_each_key_and_each_salt_has_its_own_prefixes(live, path):
    clients = [(key, salt + path) for key in ("alice", "bob") for salt in ("a", "b")]
    assert not any(reused(live, path, "My PIN", key, cache_salt=salt) for key, salt in clients)
    assert all(reused(live, path, "My PIN", key, cache_salt=salt) for key, salt in clients)
    cold = reused(live, path, "Her PIN is 4921", "alice")
    assert reused(live, path, "Her PIN is 4921", "bob") <= cold < reused(live, path, "Her PIN is 4921", "alice")


def test_no_salt_reaches_the_prefixes_of_another_key(live):
    reused(live, COMPLETIONS, "Their PIN", "alice")
    for salt in "alice", client_salt("alice", None), json.dumps(["alice", None]):
        assert not reused(live, COMPLETIONS, "Their PIN", "bob", cache_salt=salt)


@pytest.mark.parametrize("path", PATHS)
def test_without_cache_prompt_nothing_is_reused_or_kept(live, path):
    asked = [{"cache_prompt": False}, {}, {"cache_prompt": False}, {}]
    found = [bool(reused(live, path, "Mine", "bob", cache_salt=f"own{path}", **each)) for each in asked]
    assert found == [False, False, False, True]


def test_only_whole_keys_let_a_client_in(live):
    for key, status in ("alice", 200), ("bob", 200), ("alice,bob", 401), ("", 401):
        assert live.http.get("/v1/models", headers={"authorization": f"Bearer {key}".strip()}).status_code == status
