"""The parsers that pymoe wrote, as functions of bytes. Each may raise only `PymoeError`.

    pip install atheris && python tests/fuzz/targets.py header -max_total_time=600

`test_targets.py` runs them on their seeds and on random changes of those.
"""

import hashlib
import json
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

TESTS = Path(__file__).parents[1]
MODEL = TESTS / "families" / "qwen3next" / "model.gguf"
PROPERTIES = {"port": {"type": "string"}, "days": {"type": "integer"}, "tags": {"type": "array"}}
TOOLS = [{"name": "tide", "parameters": {"properties": PROPERTIES}}]
SCRATCH = tempfile.TemporaryDirectory()


@cache
def model():
    import pymoe

    return pymoe.load(MODEL, threads=1)


def stored(data):
    (path := Path(SCRATCH.name, "input")).unlink(missing_ok=True)  # an earlier one may still be mapped
    path.write_bytes(data)
    return path


def header(data):
    from pymoe.files.header import parse_header

    parse_header(data + bytes(1 << 17))


def session(data):
    """With a checksum that fits, or nothing would get past it."""
    model().load_session(stored(data + hashlib.sha256(data).digest())).eval([1])


def schedule(data):
    model().logits([1, 2], str(stored(data).rename(Path(SCRATCH.name, "input.json"))))


def reply(data):
    from pymoe.chat.formats import FORMATS, parse_reply

    format, text = list(FORMATS)[sum(data[:1]) % len(FORMATS)], data[1:].decode(errors="replace")
    parser = FORMATS[format].parser(TOOLS)
    for start in range(0, len(text), 3):
        parser.push(text[start : start + 3])
    parser.finish()
    assert parser.reply == parse_reply(text, format, TOOLS)


def seeds(target):
    if target is reply:
        sys.path.insert(0, str(TESTS / "chat"))
        from reply_cases import CASES

        from pymoe.chat.formats import FORMATS

        return [bytes([list(FORMATS).index(format)]) + text.encode(errors="replace") for format, _, text, _ in CASES]
    if target is session:
        (own := model().session()).eval([1, 2, 3])
        own.save(path := stored(b""))
        return [path.read_bytes()[:-32]]
    ruled = model().make_schedule(1, rescale=True, floor=0.1, ban={0: [1]}, force={1: [2]}, gain=1.5)
    return [MODEL.read_bytes()[:12_000] if target is header else json.dumps(ruled.document()).encode()]


def attempt(target, data):
    """Whether it was accepted."""
    from pymoe.errors import PymoeError

    with suppress(PymoeError):
        target(data)
        return True
    return False


TARGETS = {target.__name__: target for target in (header, session, schedule, reply)}

if __name__ == "__main__":
    import warnings

    import atheris

    chosen, corpus = TARGETS[sys.argv[1]], tempfile.mkdtemp(dir=SCRATCH.name)
    with atheris.instrument_imports(include=["pymoe"]):
        for number, seed in enumerate(seeds(chosen)):
            Path(corpus, str(number)).write_bytes(seed)
    warnings.simplefilter("ignore")
    atheris.Setup([sys.argv[0], corpus, *sys.argv[2:]], lambda data: attempt(chosen, data))
    atheris.Fuzz()
