"""A Hub on the loopback address, with one repository under any name."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

COMMIT = "c0ffee" + "0" * 34


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, urlsplit(self.path).path
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.requests.append(path)
        if server.status is None:
            server.released.wait()
            return
        status, headers = server.status, {"X-Repo-Commit": COMMIT} | server.headers
        oids = {name: hashlib.sha1(data).hexdigest() for name, data in server.files.items()}
        listed = [
            {"type": "file", "path": name, "size": len(data), "oid": oids[name]} for name, data in server.files.items()
        ]
        siblings = [{"rfilename": file["path"], "size": file["size"]} for file in listed]
        body, name = json.dumps({"id": "org/name", "sha": COMMIT, "siblings": siblings}).encode(), path.split("/")[-1]
        if path.endswith((f"/tree/{COMMIT}", f"/paths-info/{COMMIT}")):
            body = json.dumps(listed).encode()
        elif "/resolve/" in path and name in oids:
            body, headers["ETag"] = server.files[name], oids[name]
        elif "/resolve/" in path or "/tree/" in path:
            status, headers["X-Error-Code"] = 404, "EntryNotFound"
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def loopback_hub(files):
    """Set `status` and `headers` to make it refuse; a status of None makes it never answer."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.files, server.status, server.headers, server.requests = files, 200, {}, []
        server.released, server.url = threading.Event(), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()
