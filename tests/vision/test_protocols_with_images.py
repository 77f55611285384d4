"""Images through the three protocols, in questions and in tools' results."""

import pytest
from live_server import CHAT, serving
from seeing_models import asking, data_url, picture

import pymoe

URL, BAD = data_url(picture(40, 30)), "data:image/png;base64,AAAA"


def chat(url, in_result):
    content = [{"type": "image_url", "image_url": {"url": url}}]
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "look", "arguments": "{}"}}]}
    result = [{"role": "user", "content": "Look"}, call, {"role": "tool", "tool_call_id": "1", "content": content}]
    return CHAT, {"messages": result if in_result else [{"role": "user", "content": content}]}


def responses(url, in_result):
    content = [{"type": "input_image", "image_url": url}]
    call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
    result = [
        {"role": "user", "content": "Look"},
        call,
        {"type": "function_call_output", "call_id": "1", "output": content},
    ]
    return "/v1/responses", {"input": result if in_result else [{"role": "user", "content": content}]}


def messages(url, in_result):
    inline = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    content = [{"type": "image", "source": inline if url.startswith("data:") else {"type": "url", "url": url}}]
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}
    answer = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": content}]}
    turns = [{"role": "user", "content": "Look"}, call, answer] if in_result else [{"role": "user", "content": content}]
    return "/v1/messages", {"messages": turns}


@pytest.fixture(scope="module")
def server(gemma):
    with serving(model=pymoe.load(gemma, threads=1)) as served:
        yield served


@pytest.fixture
def pictures(monkeypatch):
    """The pictures of each prompt that is submitted."""
    seen, usual = [], pymoe.generation.generator.Generator.render
    monkeypatch.setattr(
        "pymoe.generation.generator.Generator.render", lambda *given: seen.append(usual(*given)) or seen[-1]
    )
    return lambda: [picture.key for _, picture in seen[-1].pictures]


@pytest.mark.parametrize("protocol", [chat, responses, messages])
@pytest.mark.parametrize("in_result", [False, True])
def test_an_image_reaches_the_model(server, pictures, protocol, in_result):
    server.model.apply_template(asking(URL))
    wanted, (path, body) = pictures(), protocol(URL, in_result)
    assert server.http.post(path, json=body | {"max_tokens": 1}).status_code == 200
    assert pictures() == wanted and len(wanted) == 1


@pytest.mark.parametrize("protocol", [chat, responses, messages])
@pytest.mark.parametrize("url", [BAD, "http://localhost:9/i.png", __file__])
def test_a_bad_image_is_refused_in_a_question_and_noted_in_a_result(server, pictures, protocol, url):
    path, body = protocol(url, in_result=False)
    refusal = server.http.post(path, json=body | {"max_tokens": 1})
    assert refusal.status_code == 400 and "Could not process image" in refusal.text
    path, body = protocol(url, in_result=True)
    assert server.http.post(path, json=body | {"max_tokens": 1}).status_code == 200 and not pictures()


def test_the_server_says_that_it_sees(server):
    assert server.http.get("/props").json()["modalities"]["vision"]
