"""A fake Hugging Face Hub on loopback, and a user whose home is a scratch folder."""

import contextlib
import hashlib
import http.server
import json
import re
import subprocess
import threading
from urllib.parse import parse_qs, unquote, urlencode, urlsplit

import pexpect

from tests.support.server import COMMAND, environment, mlxserve

_HEADER = json.dumps({"w": {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]}}).encode()
WEIGHTS = len(_HEADER).to_bytes(8, "little") + _HEADER + b"1234"
# The files of a checkpoint that passes inspection, though no library could load it.
MODEL = {
    "config.json": b'{"model_type": "llama", "max_position_embeddings": 77}',
    "model.safetensors": WEIGHTS,
    "tokenizer.json": b'{"model": {}}',
    "tokenizer_config.json": b"{}",
}


def changed(changes):
    """MODEL's files with these replaced, or left out where the content is None."""
    return {name: content for name, content in (MODEL | changes).items() if content is not None}


def write(folder, files=MODEL):
    """Write files into a folder, given their names and contents, and return the folder."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def cached(cache, name, files=MODEL, revision="abc"):
    """Write a snapshot as another program would, with each file a link into `blobs`."""
    repository = cache / f"models--{name.replace('/', '--')}"
    snapshot = repository / "snapshots" / revision
    snapshot.mkdir(parents=True)
    for file, content in files.items():
        write(repository / "blobs", {etag(file, content): content})
        (snapshot / file).symlink_to(f"../../blobs/{etag(file, content)}")
    return snapshot


def interrupted(cache, name, revision="main"):
    """Leave what a pull leaves when it is killed, and return the repository's folder."""
    left = {".mlxserve-pulling": revision.encode(), "blobs/1a": b"whole"}
    repository = cache / f"models--{name.replace('/', '--')}"
    return write(repository, left | {"blobs/2b.mlxserve.incomplete": b"part"})


def etag(name, content):
    """A file's hash as the Hub gives it: SHA-256 for weights, and SHA-1 for small files."""
    return (hashlib.sha256 if name.endswith(".safetensors") else hashlib.sha1)(content).hexdigest()


def commit_of(files):
    return hashlib.sha1(
        repr([(name, etag(name, files[name])) for name in files]).encode()
    ).hexdigest()


def assert_fails(result, *causes):
    """Assert that a command failed with one line, which holds each of `causes`."""
    assert result.returncode != 0
    assert result.stdout == ""
    (line,) = result.stderr.splitlines()
    for cause in causes:
        assert cause in line


class User:
    """Runs commands that can see no real model, token or settings, and reach no real hub."""

    def __init__(self, home, **variables):
        self.home = home
        self.cache = home / "hf" / "hub"
        self.variables = {
            "HOME": home,
            "HF_HOME": home / "hf",
            "HF_HUB_CACHE": self.cache,
            "HF_TOKEN": "",
            "HF_HUB_OFFLINE": int("HF_ENDPOINT" not in variables),
            "HF_HUB_DISABLE_TELEMETRY": 1,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        } | variables

    def __call__(self, *arguments, **variables):
        return mlxserve(*arguments, **self.variables | variables)

    @contextlib.contextmanager
    def starting(self, *arguments):
        """Start a command in the background, and kill it on exit."""
        words, env = [COMMAND, *map(str, arguments)], environment(**self.variables)
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(words, env=env, text=True, **pipes) as process:
            try:
                yield process
            finally:
                process.kill()

    @contextlib.contextmanager
    def terminal(self, *arguments, **variables):
        """Run a command in a pseudo-terminal."""
        # This terminal would never answer a request for the cursor's position.
        screen = {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": 1}
        with pexpect.spawn(
            COMMAND,
            list(map(str, arguments)),
            env=environment(**self.variables | screen | variables),
            encoding="utf-8",
            dimensions=(50, 400),
            timeout=120,
        ) as child:
            child.delaybeforesend = None
            yield child

    def json(self, *arguments, **variables):
        return json.loads(self(*arguments, "--json", **variables).stdout)

    def listed(self, *arguments):
        return self("list", "--quiet", *arguments).stdout.splitlines()


class Hub:
    """Serves repositories from memory, with gating, wrong sizes, damage and stalls on request."""

    def __init__(self):
        # Each repository's files, by name. A branch is named org/name@branch.
        self.repositories = {}
        self.gated = set()
        # A Xet store's address, and the hash of each file that it holds, by name.
        self.xet_url, self.xet_hashes = None, {}
        # By file name: a size to claim, bytes to send instead, and an offset at which to stall.
        self.sizes, self.damaged, self.stalls = {}, {}, {}
        # By repository: the sizes that its listing claims.
        self.sizes_in = {}
        # The method and the path's ending of each request that is to get one 429.
        self.throttled = []
        # The downloads of each repository that is tagged `mlx`, and the most on a page of those.
        self.tagged, self.page_size = {}, 1000
        # The path and query of each request.
        self.asked = []
        # Given those, it may return a status, headers and content to answer with instead.
        self.intercept = lambda request: None
        # The file name and starting offset of each download.
        self.sent = []
        # Set to let stalled downloads continue.
        self.released = threading.Event()
        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def publish(self, name, downloads=0, gigabytes=None, files=MODEL):
        """Add a repository that a search finds, and whose weights claim to be of this size."""
        self.repositories[name], self.tagged[name] = files, downloads
        if gigabytes:
            self.sizes_in[name] = {"model.safetensors": int(gigabytes * 2**30)}

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *details):
        self.released.set()
        self._server.shutdown()
        self._server.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        with contextlib.suppress(ConnectionError):
            self._answer(self.server.hub, unquote(urlsplit(self.path).path))

    do_HEAD = do_GET

    def _answer(self, hub, path):
        if path == "/xet-token":
            access = {"Cas-Url": hub.xet_url, "Access-Token": "t", "Token-Expiration": 2**32}
            return self._reply(200, {f"X-Xet-{key}": value for key, value in access.items()})
        for method, ending in list(hub.throttled):
            if self.command == method and path.endswith(ending):
                hub.throttled.remove((method, ending))
                return self._reply(429, {})
        hub.asked.append(unquote(self.path))
        if instead := hub.intercept(unquote(self.path)):
            return self._reply(*instead)
        query = parse_qs(urlsplit(self.path).query)
        if path == "/api/models":
            return self._list(hub, query)
        found = re.fullmatch(
            r"(?:/api/models)?/([^/]+/[^/]+)(?:/revision/(.+)|/resolve/(\w+)/(.+))?", path
        )
        wanted, branch, commit, file = found.groups() if found else ("", None, None, None)
        name = next((known for known in hub.repositories if known.lower() == wanted.lower()), None)
        if name is None:
            return self._reply(401, {"X-Error-Code": "RepoNotFound"})
        revisions = {}
        for known, files in hub.repositories.items():
            if known.partition("@")[0] == name:
                revisions |= dict.fromkeys([known.partition("@")[2], commit_of(files)], files)
        if (files := revisions.get(branch or commit or "")) is None:
            return self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        if file is None:
            siblings = [{"rfilename": filename} for filename in files]
            if "blobs" in query:
                sizes = {filename: len(content) for filename, content in files.items()}
                sizes |= hub.sizes | hub.sizes_in.get(name, {})
                siblings = [file | {"size": sizes[file["rfilename"]]} for file in siblings]
            about = {"id": name, "sha": commit_of(files), "siblings": siblings}
            return self._reply(200, {}, json.dumps(about).encode())
        if name in hub.gated and self.headers["Authorization"] != "Bearer granted":
            return self._reply(401, {"X-Error-Code": "GatedRepo"})
        headers = {"X-Repo-Commit": commit, "ETag": f'"{etag(file, files[file])}"'}
        if file in hub.xet_hashes:
            headers["X-Xet-Hash"] = hub.xet_hashes[file]
            headers["X-Xet-Refresh-Route"] = f"{hub.url}/xet-token"
        if self.command == "HEAD":
            size = hub.sizes.get(file, len(files[file]))
            return self._reply(200, headers | {"Content-Length": size})
        return self._send(hub, file, hub.damaged.get(file, files[file]), headers)

    def _list(self, hub, query):
        """The pages that `HfApi.list_models` reads. It finds the ids that contain its `search`."""
        names = hub.tagged if query.get("filter") == ["mlx"] else hub.repositories
        names = [name for name in names if query["search"][0].lower() in name.lower()]
        if query.get("sort") == ["downloads"]:
            names.sort(key=lambda name: -hub.tagged.get(name, 0))
        start = int(query.get("cursor", [0])[0])
        end = start + min(int(query.get("limit", [hub.page_size])[0]), hub.page_size)
        page = []
        for name in names[start:end]:
            commit = commit_of(hub.repositories.get(name, {}))
            facts = {"downloads": hub.tagged.get(name, 0), "sha": commit}
            page.append({"_id": "0", "id": name} | {key: facts[key] for key in query["expand"]})
        headers = {}
        if end < len(names):
            following = urlencode(query | {"cursor": end}, doseq=True)
            headers["Link"] = f'<{hub.url}/api/models?{following}>; rel="next"'
        return self._reply(200, headers, json.dumps(page).encode())

    def _send(self, hub, file, content, headers):
        start = int(re.search(r"\d+", self.headers["Range"] or "0")[0])
        stall = hub.stalls.pop(file, None)
        hub.sent.append((file, start))
        headers["Content-Length"] = len(content) - start
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        self._reply(206 if start else 200, headers, content[start:stall])
        if stall is not None:
            hub.released.wait()
            self.wfile.write(content[stall:])

    def _reply(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(content)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass
