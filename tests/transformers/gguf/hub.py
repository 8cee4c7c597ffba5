"""A local stand-in for the hub."""

import contextlib
import hashlib
import http.server
import json
import threading


@contextlib.contextmanager
def served(folder):
    """Serves it as owner/repo. Gives the address, and the names of the files that have been sent."""
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.gguf")}
    listing = [{"type": "file", "path": name, "size": len(data), "oid": "0" * 40} for name, data in files.items()]
    pages = {f"/owner/repo/resolve/main/{name}": data for name, data in files.items()}
    pages["/api/models/owner/repo/tree/main"] = json.dumps(listing).encode()
    sent = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            page = pages.get(self.path.partition("?")[0], b"")
            self.send_response(200 if page else 404)
            self.send_header("X-Repo-Commit", "1" * 40)
            self.send_header("ETag", hashlib.sha256(page).hexdigest())
            self.send_header("Content-Length", str(len(page)))
            self.end_headers()
            return page

        def do_GET(self):
            sent.extend(name for name in files if self.path.endswith(f"/{name}"))
            self.wfile.write(self.do_HEAD())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", sent
        server.shutdown()
