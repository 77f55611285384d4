"""The Hugging Face checkpoints from which the reference models were converted.

A checkpoint shares most of its bytes with the GGUF file beside it. So `checkpoint.npz` holds the JSON files, the bytes
that are not shared (`extra`), the `runs` of both that make up model.safetensors, and that file's `sha256`.
"""

import hashlib
import json
from pathlib import Path

import numpy as np
from golden_models import model_path

GOLDEN = Path(__file__).parents[1] / "golden"
CASES = sorted(path.parent.name for path in GOLDEN.glob("*/checkpoint.npz"))


def unpack_checkpoint(case, folder):
    """Write a case's checkpoint into `folder`, and return that."""
    folder.mkdir(parents=True, exist_ok=True)
    with np.load(model_path(case).with_name("checkpoint.npz")) as packed:
        pool = model_path(case).read_bytes() + packed["extra"].tobytes()
        weights = b"".join(pool[start:end] for start, end in packed["runs"].tolist())
        assert hashlib.sha256(weights).digest() == packed["sha256"].tobytes()
        (folder / "model.safetensors").write_bytes(weights)
        for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
            (folder / name).write_bytes(packed[name].tobytes())
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text("utf-8")) if path.exists() else {}) | changes))


def read_safetensors(path):
    """Name to (dtype, shape, bytes)."""
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    entries = {name: entry for name, entry in json.loads(content[8:start]).items() if name != "__metadata__"}
    data = content[start:]
    return {name: (e["dtype"], e["shape"], data[slice(*e["data_offsets"])]) for name, e in entries.items()}


def write_safetensors(path, tensors):
    header, offset = {}, 0
    for name, (dtype, shape, data) in tensors.items():
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [offset, offset + len(data)]}
        offset += len(data)
    encoded = json.dumps(header).encode()
    path.write_bytes(len(encoded).to_bytes(8, "little") + encoded + b"".join(data for *_, data in tensors.values()))
