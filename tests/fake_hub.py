"""A local server that follows the Hub's documented API, as far as reading repositories goes."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

PAGE = 2
TOKEN = "hf_let_me_in"


def files_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        api = re.fullmatch(r"/api/(?:models/|(datasets/))([^/]+/[^/]+)/(revision|tree)/([^/]+)/?", unquote(url.path))
        found = api or re.fullmatch(r"/(datasets/)?([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)", unquote(url.path))
        name, action, revision = (found[1] or "") + found[2], found[3], found[4]
        self.server.requests.append(f"{self.command} {self.path} {self.headers.get('Range', '')}")
        if self.server.interfere(self):
            return None
        files = self.server.repos.get(name)
        commit = hashlib.sha1(
            repr({path: (len(body), body[:999]) for path, body in (files or {}).items()}).encode()
        ).hexdigest()
        self.server.history[name, commit] = files
        if revision != "main":
            commit, files = revision, self.server.history.get((name, revision))
        if files is None:
            error = "RevisionNotFound" if name in self.server.repos else "RepoNotFound"
            return self.reply(404, b"{}", {"X-Error-Code": error})
        if action == "revision":
            siblings = [{"rfilename": path} for path in files]
            return self.reply(200, json.dumps({"id": found[2], "sha": commit, "siblings": siblings}).encode())
        if action == "tree":
            start = int(parse_qs(url.query).get("cursor", [0])[0])
            page = [{"type": "file", "path": path, "size": len(files[path]), "oid": "0" * 40} for path in files]
            link = f'<http://{self.headers["Host"]}{url.path}?recursive=true&cursor={start + PAGE}>; rel="next"'
            headers = {"Link": link} if start + PAGE < len(files) else {}
            return self.reply(200, json.dumps(page[start : start + PAGE]).encode(), headers)
        if "gated" in name and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.reply(401, b"{}", {"X-Error-Code": "GatedRepo"})
        if (content := files.get(found[5])) is None:
            return self.reply(404, b"{}", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'}
        headers["Accept-Ranges"] = "bytes"
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            headers["Content-Range"] = f"bytes {wanted[1]}-{wanted[2]}/{len(content)}"
            return self.reply(206, content[int(wanted[1]) : int(wanted[2]) + 1], headers)
        return self.reply(200, content, headers)

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.server.write(self, body)

    def log_message(self, *_):
        pass


@contextmanager
def serve(repos):
    """`repos` maps `owner/name` or `datasets/owner/name` to files. The server's `env` points a client at it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repos, server.requests, home = repos, [], Path("hub").absolute()
        server.history = {}
        # A test may answer a request in the Hub's place, or send a body in its own way.
        server.interfere, server.write = lambda _: False, lambda handler, body: handler.wfile.write(body)
        server.env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "NO_PROXY": "127.0.0.1", "HF_TOKEN": ""}
        server.env |= {"HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub")}
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield server
        server.shutdown()
