"""A Hub on loopback, whose repositories are named after what is wrong with them."""

import ssl
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from transformers import GPT2Config

REFUSALS = {
    "gated": (401, "GatedRepo"),
    "missing": (401, "RepoNotFound"),
    "adapter": (404, "EntryNotFound"),
    "forbidden": (403, ""),
    "overloaded": (503, ""),
}
CONFIG = GPT2Config(n_positions=77).to_json_string().encode()


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        repository = next((part for part in self.path.split("/") if part in REFUSALS), None)
        is_config = self.path.endswith("/config.json")
        status, code = REFUSALS.get(repository, (200, "") if is_config else (404, "EntryNotFound"))
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", '"config"')
        self.send_header("Content-Length", str(len(CONFIG)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(CONFIG)

    def log_message(self, *message):
        pass


def self_signed(folder):
    pem = folder / "server.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=127.0.0.1"
    pem.write_bytes(subprocess.check_output([*request.split(), "-keyout", "-"], stderr=subprocess.DEVNULL))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    return context


@contextmanager
def serve_hub(tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
