import json
import re
import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote
from zlib import crc32

import pytest
from huggingface_hub import constants, hf_api

COMMIT = "a" * 40


class Hub(ThreadingHTTPServer):
    """A Hub on loopback, on which every repository has `files`. Those in `broken` fail, and with "*" all do."""

    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.about, self.broken, self.ranges, self.sent, self.cache = {}, {}, (), True, Counter(), cache

    def publish(self, folder):
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}

    def held(self):
        """The contents of the files in the client's cache."""
        return [path.read_bytes() for path in self.cache.glob("*/blobs/*")]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, name, status = self.server, unquote(self.path.partition("/resolve/")[2].partition("/")[2]), 200
        listing = {"id": "owner/repo", "sha": COMMIT, "siblings": [{"rfilename": name} for name in hub.files]}
        if "*" in hub.broken or name in hub.broken or (name and name not in hub.files):
            return self.send_error(403)
        tree = [{"type": "file", "path": path, "size": len(data), "oid": "0"} for path, data in hub.files.items()]
        body = hub.files[name] if name else json.dumps(tree if "/tree/" in self.path else listing | hub.about).encode()
        headers = {"ETag": f'"{crc32(body)}"', "X-Repo-Commit": COMMIT}
        if hub.ranges and (part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            headers["Content-Range"] = f"bytes {part[1]}-{part[2]}/{len(body)}"
            status, body = 206, body[int(part[1]) : int(part[2]) + 1]
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            hub.sent.update({name: len(body)} if name else {})
            with suppress(ConnectionError):  # the client may want only the start
                self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PYMOE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The real client, pointed at a `Hub`. It reads its variables as it is imported, so its constants are set."""
    with Hub(tmp_path / "hub") as server:
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url),
            "HF_HUB_CACHE": str(server.cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setenv("no_proxy", "*")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
