"""Traces as files.

JSON holds the header's fields and `layers`: by block index, the arrays and the figures that sum them up. In `.npz`
the header is JSON text under `header`, and each array is under `<name>.<block index>`.
"""

import json
import os
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from pymoe.errors import InputError
from pymoe.files.atomic import write_whole
from pymoe.files.text import read_text
from pymoe.tracing.report import report
from pymoe.tracing.trace import Trace

FORMAT, VERSION = "pymoe-trace", 1
_FIELDS = {"model_name": str, "tokens": list, "pieces": list, "prompt_length": int}
_ARRAYS = {"experts": np.int32, "weights": np.float32, "scores": np.float32, "router_logits": np.float32}


def writer_for(path: str | os.PathLike[str]) -> Callable[[Trace, BinaryIO], object]:
    writers = {".html": _write_html, ".json": _write_json, ".npz": _write_npz}
    if (suffix := Path(path).suffix.lower()) not in writers:
        raise InputError(f"cannot tell how to write a trace to {path}; expected a name ending in {', '.join(writers)}")
    return writers[suffix]


def write_trace(trace: Trace, path: str | os.PathLike[str]) -> None:
    write = writer_for(path)
    with write_whole(path) as file:
        write(trace, file)


def read_trace(path: str | os.PathLike[str]) -> Trace:
    suffix = Path(path).suffix.lower()
    if suffix not in (".json", ".npz"):
        raise InputError(f"cannot read a trace from {path}; expected a name ending in .json or .npz")
    try:
        return _from_document(json.loads(read_text(path)) if suffix == ".json" else _npz_document(path), path)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except KeyError as error:
        raise InputError(f"{path} is not a whole trace: it lacks {error}") from None
    except (ValueError, TypeError, OverflowError, RecursionError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is damaged, or is not a trace: {error}") from None


def _header(trace: Trace) -> dict[str, Any]:
    return {"format": FORMAT, "version": VERSION} | {name: getattr(trace, name) for name in _FIELDS}


def _write_html(trace: Trace, file: BinaryIO) -> None:
    file.write(report(trace).encode())


def _write_json(trace: Trace, file: BinaryIO) -> None:
    layers = {
        layer: {
            name: np.asarray(getattr(trace, name)[layer]).tolist() for name in (*_ARRAYS, "load", "entropy", "reuse")
        }
        for layer in trace.experts
    }
    file.write(json.dumps(_header(trace) | {"layers": layers}, separators=(",", ":")).encode())


def _write_npz(trace: Trace, file: BinaryIO) -> None:
    arrays = {f"{name}.{layer}": array for name in _ARRAYS for layer, array in getattr(trace, name).items()}
    np.savez_compressed(file, header=json.dumps(_header(trace)), **arrays)


def _npz_document(path: str | os.PathLike[str]) -> dict[str, Any]:
    with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as archive:
        layers: dict[str, dict[str, np.ndarray]] = {}
        for key in archive:
            name, _, layer = key.partition(".")
            if name in _ARRAYS:
                layers.setdefault(layer, {})[name] = archive[key]
        return (json.loads(str(archive["header"])) if "header" in archive else {}) | {"layers": layers}


def _from_document(document: Any, path: str | os.PathLike[str]) -> Trace:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(f"{path} is not a trace: its format is not {FORMAT!r}")
    if document["version"] != VERSION:
        raise InputError(f"{path} is a trace of version {document['version']!r:.20}; this pymoe reads {VERSION}")
    for name, kind in (_FIELDS | {"layers": dict}).items():
        if not isinstance(document[name], kind):
            raise ValueError(f"{name} is not a {kind.__name__}")
    tokens = len(document["tokens"])
    if list(map(type, document["tokens"] + document["pieces"])) != [int] * tokens + [str] * tokens:
        raise ValueError("tokens and pieces are not as many ids as strings")
    layers = {int(layer): _layer_arrays(stored, layer, tokens) for layer, stored in document["layers"].items()}
    if not layers:
        raise ValueError("it has no layers")
    arrays: dict[str, Any] = {name: {layer: layers[layer][name] for layer in sorted(layers)} for name in _ARRAYS}
    return Trace(**{name: document[name] for name in _FIELDS} | arrays)


def _layer_arrays(stored: Mapping[str, Any], layer: str, tokens: int) -> dict[str, np.ndarray]:
    arrays: dict[str, np.ndarray] = {name: np.array(stored[name], dtype) for name, dtype in _ARRAYS.items()}
    experts, weights, scores, logits = arrays.values()
    if (
        any(a.ndim != 2 or len(a) != tokens for a in arrays.values())
        or not experts.shape == weights.shape == scores.shape
    ):
        raise ValueError(f"the arrays of layer {layer} do not fit each other and {tokens} tokens")
    if np.any((experts < -1) | (experts >= logits.shape[1])):
        raise ValueError(f"layer {layer} names an expert outside its {logits.shape[1]}")
    return arrays
