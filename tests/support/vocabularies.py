"""Small vocabularies, as GGUF metadata."""

import numpy as np
from gguf.vocab import bytes_to_unicode

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
BYTE_CHARACTERS = [bytes_to_unicode()[byte] for byte in range(256)]


def metadata(model, typed_tokens, **keys):
    tokens, types = zip(*typed_tokens, strict=True)
    keys = {"model": model, "tokens": list(tokens), "token_type": np.array(types, np.int32), **keys}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def byte_level(controls=(), user_defined=(), merges=(), **keys):
    """Byte n has id n. Then come the results of the merges, the control tokens and the user-defined ones."""
    normal = [*BYTE_CHARACTERS, *(merge.replace(" ", "") for merge in merges)]
    groups = [(normal, NORMAL), (controls, CONTROL), (user_defined, USER_DEFINED)]
    typed = [(text, kind) for texts, kind in groups for text in texts]
    return metadata("gpt2", typed, **{"pre": "gpt-2", "merges": list(merges), **keys})


def sentencepiece(pieces, model="llama", **keys):
    """`pieces` are best first."""
    typed = [("<unk>", UNKNOWN), ("<s>", CONTROL), ("</s>", CONTROL), *((f"<0x{b:02X}>", BYTE) for b in range(256))]
    typed += [(piece, NORMAL) for piece in pieces]
    return metadata(model, typed, scores=-np.arange(len(typed), dtype=np.float32), **keys)
