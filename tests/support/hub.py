"""A model hub on the loopback address, serving one folder as `tiny/llama`."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

COMMIT = "c0ffee".ljust(40, "0")


@contextmanager
def serving(folder):
    """Yields the variables that point a client at it."""

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = Path(folder, self.path.rpartition("/")[2])
            found = "/tiny/llama/resolve/" in self.path and file.is_file()
            body = file.read_bytes() if found else b""
            self.send_response(200 if found else 404)
            headers = {"ETag": hashlib.sha1(body).hexdigest()} if found else {"X-Error-Code": "EntryNotFound"}
            for name, value in (headers | {"X-Repo-Commit": COMMIT, "Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "0"}
        finally:
            hub.shutdown()
