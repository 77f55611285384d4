"""Stand-ins for published files: the real header, and then a hole where the weights would be."""

import mmap
from http import HTTPStatus
from pathlib import Path
from typing import BinaryIO

import huggingface_hub
from huggingface_hub.utils import build_hf_headers, get_session

from pymoe.errors import ModelError
from pymoe.files.header import MAGIC, MAX_HEADER_BYTES, parse_header
from pymoe.system import extend_sparsely

_FIRST_BYTES = 1 << 18


def fetch_header(repository: str, name: str, path: Path) -> Path:
    """Write the stand-in of a GGUF or safetensors file. Ever more is fetched, until the weights start inside it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    url, have, size = huggingface_hub.hf_hub_url(repository, name), 0, 1
    with path.open("w+b") as file:
        while have < min(size, MAX_HEADER_BYTES):
            have, size = _fetch_range(url, file, have, max(2 * have, _FIRST_BYTES))
            extend_sparsely(file, size)
            with mmap.mmap(file.fileno(), 0) as content:
                if (_ends_gguf_header if name.endswith(".gguf") else _ends_safetensors_header)(content, have):
                    break
    return path


def _fetch_range(url: str, file: BinaryIO, start: int, end: int) -> tuple[int, int]:
    """Copy those bytes to their place in `file`. Returns where they end, and the whole file's size."""
    headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
    with get_session().stream("GET", url, headers=headers, timeout=60) as response:
        response.raise_for_status()
        is_range = response.status_code == HTTPStatus.PARTIAL_CONTENT  # a mirror may start to send the whole file
        file.seek(start if is_range else 0)
        for chunk in response.iter_bytes():
            file.write(chunk)
            if file.tell() >= end:
                break
        size = response.headers["Content-Range" if is_range else "Content-Length"].rpartition("/")[2]
    if file.tell() <= start:
        raise ConnectionError(f"the server sent nothing of {url}")
    return file.tell(), int(size)


def _ends_safetensors_header(content: mmap.mmap, have: int) -> bool:
    """Whether the first `have` bytes hold the header, or show that there is none."""
    length = 8 + int.from_bytes(content[:8], "little")
    return length <= have or length > len(content)


def _ends_gguf_header(content: mmap.mmap, have: int) -> bool:
    """As for safetensors, but a GGUF header does not state its length."""
    try:
        entries = parse_header(content)[1]
    except ModelError:
        return content[: len(MAGIC)] != MAGIC
    if min((entry.offset for entry in entries), default=len(content)) > have:
        return False
    # These are the only weights that are checked as a model is opened.
    for entry in (entry for entry in entries if entry.name == "rope_freqs.weight"):
        content[entry.offset : entry.offset + entry.nbytes] = b"\x3f" * entry.nbytes
    return True
