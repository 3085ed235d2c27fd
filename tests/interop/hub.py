"""A local stand-in for the Hugging Face Hub, with just enough of it for the real client."""

import base64
import hashlib
import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

COMMIT = "a" * 40


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, hub = self.rfile.read(int(self.headers["Content-Length"])), self.server
        answer = {}
        if self.path.endswith("/repos/create"):
            hub.created = json.loads(body)
            hub.is_private = (
                hub.created.get("private") or hub.created.get("visibility") == "private"
            )
            answer = {"url": f"{hub.url}/{hub.created['organization']}/{hub.created['name']}"}
        elif "/preupload/" in self.path:
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            answer = {"files": [file | modes for file in json.loads(body)["files"]]}
        elif "/commit/" in self.path:
            lines = map(json.loads, body.splitlines())
            for file in (line["value"] for line in lines if line["key"] == "file"):
                hub.files[file["path"]] = base64.b64decode(file["content"])
            answer = {"commitUrl": f"{hub.url}/user/model/commit/{COMMIT}", "commitOid": COMMIT}
        self.answer(200, json.dumps(answer).encode())

    def do_GET(self):
        if self.path.split("?")[0] == "/api/models/user/model" and self.server.created:
            about = {"id": "user/model", "private": self.server.is_private}
            return self.answer(200, json.dumps(about).encode())
        name = unquote(self.path).rpartition("/resolve/")[2].partition("/")[2]
        self.server.asked.add(name)
        is_known = "/resolve/" in self.path and name in self.server.files
        self.answer(*((200, self.server.files[name]) if is_known else (404, b"{}")))

    do_HEAD = do_GET

    def answer(self, status, content):
        self.send_response(status)
        self.send_header("Content-Length", len(content))
        if status == 404 and self.path.startswith("/api/models/"):
            is_there = self.server.created and "/user/model/tree/" in self.path
            self.send_header("X-Error-Code", "EntryNotFound" if is_there else "RepoNotFound")
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    def log_message(self, *_):
        pass


@contextmanager
def local_hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.url, hub.files, hub.asked = f"http://127.0.0.1:{hub.server_port}", {}, set()
        hub.created = None
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield hub
        hub.shutdown()


def environment_for(hub, home):
    """For a process that knows no other Hub than this one."""
    env = {name: None for name in os.environ if name.startswith("HF_")}
    env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(home), "HF_TOKEN": "hf_local"}
    return env | {
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "NO_PROXY": "127.0.0.1",
    }
