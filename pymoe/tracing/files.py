"""Traces as files.

JSON holds the header's fields and `layers`: by block index, the arrays and the figures that sum them up. In `.npz`
the header is JSON text under `header`, and each array is under `<name>.<block index>`.
"""

import codecs
import csv
import json
import os
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from pymoe.errors import InputError
from pymoe.files.text import as_cell, read_text
from pymoe.tracing.report import report

FORMAT, VERSION = "pymoe-trace", 3
_FIELDS = {"model_name": str, "tokens": list, "pieces": list, "prompt_length": int}
_ARRAYS: dict[str, Any] = {
    "experts": np.int32,
    "weights": np.float32,
    "scores": np.float32,
    "router_logits": np.float32,
}
_SINCE_2: dict[str, Any] = {"all_scores": np.float32, "selection_bias": np.float32}


def writer_for(path: str | os.PathLike[str]) -> Callable[[Any, BinaryIO], object]:
    writers = {".html": _write_html, ".json": _write_json, ".npz": _write_npz, ".csv": _write_csv}
    if (suffix := Path(path).suffix.lower()) not in writers:
        raise InputError(f"cannot tell how to write a trace to {path}; expected a name ending in {', '.join(writers)}")
    return writers[suffix]


def write_csv(tables: Iterable[Mapping[str, np.ndarray]], file: BinaryIO) -> None:
    """Tables with the same columns, as one."""
    writer = csv.writer(codecs.getwriter("utf-8")(file, "replace"))
    for index, table in enumerate(tables):
        writer.writerows([] if index else [list(table)])
        columns = (map(as_cell, column) if column.dtype == object else column for column in table.values())
        writer.writerows(zip(*columns, strict=True))


def read_fields(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Those of a `Trace`."""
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


def _header(trace: Any) -> dict[str, Any]:
    """It states the earliest version that holds the whole trace: 2 added all scores, and 3 images."""
    version = 3 if trace.images else 2 if trace.all_scores else 1
    names = [*_FIELDS, "images"] if trace.images else _FIELDS
    return {"format": FORMAT, "version": version} | {name: getattr(trace, name) for name in names}


def _arrays(version: int) -> dict[str, type]:
    return _ARRAYS | (_SINCE_2 if version > 1 else {})


def _write_csv(trace: Any, file: BinaryIO) -> None:
    write_csv([trace.table()], file)


def _write_html(trace: Any, file: BinaryIO) -> None:
    file.write(report(trace).encode())


def _write_json(trace: Any, file: BinaryIO) -> None:
    names = (*_arrays(_header(trace)["version"]), "load", "entropy", "reuse")
    layers = {
        layer: {name: np.asarray(getattr(trace, name)[layer]).tolist() for name in names} for layer in trace.experts
    }
    file.write(json.dumps(_header(trace) | {"layers": layers}, separators=(",", ":")).encode())


def _write_npz(trace: Any, file: BinaryIO) -> None:
    arrays = {f"{name}.{layer}": array for name in _arrays(VERSION) for layer, array in getattr(trace, name).items()}
    np.savez_compressed(file, header=json.dumps(_header(trace)), **arrays)


def _npz_document(path: str | os.PathLike[str]) -> dict[str, Any]:
    with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as archive:
        layers: dict[str, dict[str, np.ndarray]] = {}
        for key in archive:
            name, _, layer = key.partition(".")
            if name in _arrays(VERSION):
                layers.setdefault(layer, {})[name] = archive[key]
        return (json.loads(str(archive["header"])) if "header" in archive else {}) | {"layers": layers}


def _from_document(document: Any, path: str | os.PathLike[str]) -> dict[str, Any]:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(f"{path} is not a trace: its format is not {FORMAT!r}")
    if document["version"] not in range(1, VERSION + 1):
        raise InputError(f"{path} is a trace of version {document['version']!r:.20}; this pymoe reads up to {VERSION}")
    for name, kind in (_FIELDS | {"layers": dict}).items():
        if not isinstance(document[name], kind):
            raise ValueError(f"{name} is not a {kind.__name__}")
    tokens = len(document["tokens"])
    if list(map(type, document["tokens"] + document["pieces"])) != [int] * tokens + [str] * tokens:
        raise ValueError("tokens and pieces are not as many ids as strings")
    names = _arrays(document["version"])
    layers = {int(layer): _layer_arrays(stored, names, layer, tokens) for layer, stored in document["layers"].items()}
    if not layers:
        raise ValueError("it has no layers")
    arrays: dict[str, Any] = {name: {layer: layers[layer][name] for layer in sorted(layers)} for name in names}
    images = [(int(start), int(stop)) for start, stop in document.get("images", ())]
    if not all(0 <= start < stop <= tokens for start, stop in images):
        raise ValueError("an image lies outside the tokens")
    return {name: document[name] for name in _FIELDS} | arrays | {"images": images}


def _layer_arrays(
    stored: Mapping[str, Any], names: Mapping[str, type], layer: str, tokens: int
) -> dict[str, np.ndarray]:
    arrays: dict[str, np.ndarray] = {name: np.array(stored[name], dtype) for name, dtype in names.items()}
    experts, weights, scores, logits, *newer = arrays.values()
    if (
        any(a.ndim != 2 or len(a) != tokens for a in (experts, weights, scores, logits))
        or [a.shape for a in newer] not in ([], [logits.shape, logits.shape[1:]])
        or not experts.shape == weights.shape == scores.shape
    ):
        raise ValueError(f"the arrays of layer {layer} do not fit each other and {tokens} tokens")
    if np.any((experts < -1) | (experts >= logits.shape[1])):
        raise ValueError(f"layer {layer} names an expert outside its {logits.shape[1]}")
    return arrays
