"""A trace as one HTML page that needs no network."""

import base64
import hashlib
import json
from importlib.resources import files
from string import Template
from typing import Any

import numpy as np


def report(trace: Any) -> str:
    """Of a `Trace`."""
    layers = [
        {
            "index": layer,
            "k": picks.shape[1],
            "load": trace.load[layer].tolist(),
            "entropy": trace.entropy[layer],
            "reuse": trace.reuse[layer],
            "experts": _base64(np.ascontiguousarray(picks, "<i4").tobytes()),
            "weights": _base64(np.ascontiguousarray(trace.weights[layer], "<f4").tobytes()),
        }
        for layer, picks in trace.experts.items()
    ]
    data = {
        "model": trace.model_name,
        "tokens": trace.tokens,
        "pieces": ["▦" if is_image else piece for piece, is_image in zip(trace.pieces, trace.is_image, strict=True)],
        "promptLength": trace.prompt_length,
        "layers": layers,
    }
    page, style, script = ((files(__package__) / f"report.{kind}").read_text("utf-8") for kind in ("html", "css", "js"))
    return Template(page).substitute(
        style=style,
        script=script,
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
        # With no "<" left, no text can end the element or open a comment. The script shows text only as text.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
