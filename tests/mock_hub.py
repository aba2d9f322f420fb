"""A small stand-in for the Hugging Face hub, on loopback."""

import contextlib
import hashlib
import http.server
import json
import os
import re
import threading
from urllib.parse import parse_qs

COMMIT = "c" * 40
WEIGHTS = (".safetensors", ".gguf")


def hash_of(name, content):
    """Weights are in Git LFS, and the rest in git."""
    if name.endswith(WEIGHTS):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def tree_entry(name, content):
    entry = {"type": "file", "path": name, "size": len(content), "oid": hash_of(name, content)}
    if name.endswith(WEIGHTS):
        entry |= {"oid": "0" * 40, "lfs": {"oid": entry["oid"], "size": len(content), "pointerSize": 134}}
    return entry


class Hub(http.server.BaseHTTPRequestHandler):
    """Every repository holds the server's `folder`. It is gated, and its only branch is v2."""

    def do_GET(self):
        server, path = self.server, self.path.partition("?")[0]
        server.requests.append(path)
        if server.silent:
            server.released.wait()
            return
        folder = server.folder
        files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
        revision, name = re.search(r"(?:/(?:revision|resolve|tree|paths-info)/(\w+)/?(.*))?$", path).groups()
        if self.command == "POST":
            asked = parse_qs(self.rfile.read(int(self.headers["content-length"])).decode())["paths"]
            files = {name: files[name] for name in asked if name in files}
        if server.status:
            self.answer(server.status, b"")
        elif revision not in ("v2", COMMIT, server.commit):
            self.answer(404, b"", "RevisionNotFound")
        elif "/tree/" in path or "/paths-info/" in path:
            self.answer(200, json.dumps([tree_entry(*file) for file in files.items()]).encode())
        elif path.startswith("/api/"):
            info = {"id": "org/model", "sha": server.commit, "siblings": [{"rfilename": name} for name in files]}
            self.answer(200, json.dumps(info).encode())
        elif self.headers["authorization"] != "Bearer accepted":
            self.answer(403, b"", "GatedRepo")
        elif name in files and (span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("range", ""))):
            self.answer(206, files[name][int(span[1]) : int(span[2]) + 1])
        elif name in files:
            self.send_file(name, files[name])
        else:
            self.answer(404, b"", "EntryNotFound")

    do_HEAD = do_POST = do_GET

    def send_file(self, name, content):
        self.send_head(200, len(content), {"ETag": hash_of(name, content)})
        if self.command == "GET":
            self.server.fetched.add(name)
            self.server.downloads.append(name)
            with contextlib.suppress(ConnectionError):  # of a client that was killed
                self.wfile.write(self.server.in_transit(name, content))

    def answer(self, status, content, error=None):
        self.send_head(status, len(content), {"X-Error-Code": error} if error else {})
        self.wfile.write(b"" if self.command == "HEAD" else content)

    def send_head(self, status, length, headers):
        self.send_response(status)
        for name, value in ({"Content-Length": length, "X-Repo-Commit": self.server.commit} | headers).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving_hub(folder, home):
    """Its `environment` is a user's who has only this hub, and keeps all caches under `home`."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.commit = folder, COMMIT
        server.requests, server.downloads, server.fetched = [], [], set()
        # Its faults: it may never answer, answer all with one status, or change what it sends.
        server.silent, server.status, server.in_transit = False, 0, lambda name, content: content
        server.released = threading.Event()
        server.cache = home / "hub"
        server.environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(home),
            "HF_TOKEN": "accepted",
            "XDG_CACHE_HOME": str(home / "user"),
            "NO_PROXY": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield server
        finally:
            server.released.set()
            server.shutdown()
