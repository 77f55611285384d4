"""The real server on a small model, in a thread, and a way to put words in the model's mouth."""

import json
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
from golden_models import model_path

import pymoe
from pymoe.generation.sampler import Sampler
from pymoe.serve.search import Search
from pymoe.serve.server import Server, listen
from pymoe.serve.service import Service

TEMPLATE = (
    "{% if tools %}{{ tools | map(attribute='function.name') | join(' ') }}{% endif %}"
    "{% for m in messages %}<|user|>{{ m.role }}:"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|endoftext|>{% endfor %}<|user|>assistant:{{ suffix }}"
)
HELLO = [{"role": "user", "content": "Hello"}]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
#: A request that outlasts any test, given a context that is large enough.
ENDLESS = {"prompt": "a", "ignore_eos": True}


@contextmanager
def serving(
    case="qwen3moe",
    api_key=None,
    slots=4,
    queue_length=256,
    ctx_size=600,
    origins=(),
    defaults=None,
    template=TEMPLATE,
    model=None,
    embedder=None,
    reranker=None,
):
    model = model or pymoe.load(model_path(case), threads=1, ctx_size=ctx_size, parallel=slots, chat_template=template)
    with listen("127.0.0.1", 0) as listener:
        keys = (api_key,) if isinstance(api_key, str) else api_key or ()
        service = Service(model, "small", queue_length, defaults)
        server = Server(listener, service, keys, origins, search=Search(service, embedder, reranker))
        thread = threading.Thread(target=server.run_until_stopped)
        thread.start()
        try:
            with httpx.Client(base_url=server.url, timeout=60, trust_env=False) as http:
                yield SimpleNamespace(url=server.url, http=http, model=model, server=server)
        finally:
            server.should_exit = True
            thread.join()


def dictate(monkeypatch, model, text):
    """Every reply becomes `text`."""
    ids = model.tokenize(text + "<|endoftext|>", add_special=False)
    monkeypatch.setattr(Sampler, "sample", lambda self, *_: next(vars(self).setdefault("script", iter(ids))))


def events(text):
    *chunks, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(chunk.removeprefix("data: ")) for chunk in chunks]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
