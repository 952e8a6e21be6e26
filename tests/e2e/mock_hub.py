"""A stand-in for the hub on the loopback interface, and a client that knows no other."""

import hashlib
import json
import os
import socket
import subprocess
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from harness import BIN, MODEL

PROGRAM = BIN / "preftune"
NAME = "owner/tiny"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SMALL = {"config.json": b"{}", "tokenizer.json": b"[1]", "tokenizer_config.json": b"[2]", "merges.txt": b""}
ADAPTER = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"2"}
VALUES = hashlib.shake_128(b"weights").digest(300_000)
UNUSED = {"README.md": b"a", "pytorch_model.bin": b"b", "consolidated.safetensors": b"c", f"onnx/{WEIGHTS}": b"d"}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, headers=None, body=b"", send=None):
        """Announces `body`, and sends only its first `send` bytes."""
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:send])

    def do_GET(self):
        self.server.hub.answer(self)

    do_HEAD = do_GET


class Hub:
    """Like the real one, it redirects to itself for small files, and to another origin for large ones."""

    def __init__(self):
        self.commit = "1" * 40
        self.revision = "main"
        self.api, self.prefix = "/api/models", ""
        self.files = {**SMALL, **UNUSED, WEIGHTS: VALUES}
        self.etags = {}
        self.sizes = {}  # In place of the true ones.
        self.page_size = 3  # Of the tree. None: there is no such endpoint.
        self.most_siblings = None
        self.faults = defaultdict(list)  # By "listing" or a file's name: what to do in place of the next replies.
        self.downloads = []  # (name, first byte)
        self.tokens = defaultdict(set)  # By port.
        self.site, self.store = self.serve(), self.serve()

    def serve(self, tls=None):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.hub = self
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server

    def close(self):
        for server in (self.site, self.store):
            server.shutdown()
            server.server_close()

    def etag(self, name):
        data = self.files[name]
        large = name.endswith(".safetensors")
        digest = hashlib.sha256(data) if large else hashlib.sha1(b"blob %d\0" % len(data) + data)
        return self.etags.get(name, digest.hexdigest())

    def size(self, name):
        return self.sizes.get(name, len(self.files[name]))

    def starts(self, name):
        return [start for downloaded, start in self.downloads if downloaded == name]

    def answer(self, request):
        self.tokens[request.server.server_port].add(request.headers["Authorization"])
        path = urlsplit(request.path).path
        if path.startswith("/data/"):
            self.send_file(request, unquote(path.removeprefix("/data/")))
        elif path.startswith(f"{self.api}/{NAME}/revision/"):
            self.send_listing(request, unquote(path.rsplit("/", 1)[1]))
        elif path == f"{self.api}/{NAME}/tree/{self.commit}" and self.page_size:
            self.send_tree(request)
        elif path.startswith(tuple(f"{self.prefix}/{NAME}/resolve/{at}/" for at in (self.commit, self.revision))):
            name = unquote(path.removeprefix(self.prefix).split("/", 5)[5])
            headers = {"X-Repo-Commit": self.commit, "X-Linked-Etag": f'"{self.etag(name)}"'}
            if name.endswith(".safetensors"):
                headers |= {"X-Linked-Size": self.size(name), "Location": f"{self.store.url}/data/{name}"}
            request.reply(307, {"Location": f"/data/{name}", **headers}, b"Redirecting")
        else:
            request.reply(401, {"X-Error-Code": "RepoNotFound"})

    def send_listing(self, request, revision):
        if self.faults["listing"]:
            self.faults["listing"].pop(0)(request)
        elif revision in (self.revision, self.commit):
            siblings = [{"rfilename": name} for name in self.files][: self.most_siblings]
            listing = {"id": NAME, "sha": self.commit, "siblings": siblings}
            request.reply(200, body=json.dumps(listing).encode())
        else:
            request.reply(404, {"X-Error-Code": "RevisionNotFound"})

    def send_tree(self, request):
        _, _, path, query, _ = urlsplit(request.path)
        query = parse_qs(query)
        assert query["recursive"][0].lower() == "true"
        entries = [{"type": "directory", "path": "data", "size": 0, "oid": "0" * 40}]
        entries += [
            {"type": "file", "path": name, "size": self.size(name), "oid": self.etag(name)} for name in self.files
        ]
        start = int(query.get("cursor", [0])[0])
        end = start + self.page_size
        link = (
            {"Link": f'<{self.site.url}{path}?recursive=true&cursor={end}>; rel="next"'} if end < len(entries) else {}
        )
        request.reply(200, link, json.dumps(entries[start:end]).encode())

    def send_file(self, request, name):
        request.start = int(request.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
        if request.command == "GET":
            self.downloads.append((name, request.start))
            if self.faults[name]:
                return self.faults[name].pop(0)(request)
        send_range(request, self.files[name], {"ETag": f'W/"{self.etag(name)}"', "X-Repo-Commit": self.commit})


def send_range(request, data, headers=None, send=None):
    extent = {"Content-Range": f"bytes {request.start}-{len(data) - 1}/{len(data)}"} if request.start else {}
    request.reply(206 if request.start else 200, extent | (headers or {}), data[request.start :], send)


def cut_after(count):
    return lambda request: send_range(request, VALUES, send=count)


def status(code, headers=None):
    return lambda request: request.reply(code, {"Retry-After": 0, **(headers or {})}, b"an error page")


class Client:
    def __init__(self, hub, home):
        self.home = home
        self.cache = home / ".cache/huggingface/hub"
        self.repository = self.cache / "models--owner--tiny"
        # The caller's tokens, proxies and caches must not reach the program.
        kept = ("PATH", "LD_LIBRARY_PATH", "ASAN_OPTIONS", "UBSAN_OPTIONS", "OMPI_MCA_memory")
        self.environment = {name: os.environ[name] for name in kept if name in os.environ}
        self.environment |= {"HOME": str(home), "HF_ENDPOINT": hub.site.url}

    def start(self, *arguments, **variables):
        return subprocess.Popen(
            [PROGRAM, "fetch", *(arguments or [NAME])],
            env=self.environment | {name: str(value) for name, value in variables.items()},
            cwd=self.home,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def fetch(self, *arguments, **variables):
        output, _ = finish(self.start(*arguments, **variables), 0)
        return Path(output.rstrip("\n"))

    def fail(self, expected_status, *arguments, **variables):
        output, errors = finish(self.start(*arguments, **variables), expected_status)
        assert output == ""
        return errors

    def run(self, command, status=0, variables=None, **options):
        words = [PROGRAM, command, *(word for key, value in options.items() for word in (f"--{key}", str(value)))]
        environment = self.environment | {"OMP_NUM_THREADS": "1"} | (variables or {})
        done = subprocess.run(words, env=environment, cwd=self.home, capture_output=True, text=True, timeout=120)
        assert done.returncode == status, done.stderr
        return done

    def data(self, status, name=NAME, *arguments, **variables):
        """The number of rows that `preftune data` reads, or else its complaint."""
        done = subprocess.run(
            [PROGRAM, "data", "--model_name_or_path", MODEL, "--dataset_name", name, "--dump", *arguments],
            env=self.environment | variables,
            cwd=self.home,
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert done.returncode == status, done.stderr
        return len(done.stdout.splitlines()) if status == 0 else done.stderr


def finish(process, expected_status):
    try:
        output, errors = process.communicate(timeout=60)
    finally:
        process.kill()
    assert process.returncode == expected_status, errors
    return output, errors


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def hub():
    hub = Hub()
    yield hub
    hub.close()


@pytest.fixture
def client(hub, tmp_path):
    return Client(hub, tmp_path)


@pytest.fixture
def dead_end():
    """A port of our own on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"
