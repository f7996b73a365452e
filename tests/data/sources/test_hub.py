"""The real `datasets`, against a Hub on loopback that has one set with a loader script."""

import hashlib
import io
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq

MAIN, CONVERTED = "a" * 40, "b" * 40
CLIENT = """
import sys
from pathlib import Path
from utils.data.reading.files import read_rows
from utils.data.sources.hub import hub_splits
from utils.errors import UserError
for config in ("de", "fr", None):
    try:
        (file,) = hub_splits("some/set", config, Path(sys.argv[1]))["train"]
        print(*(row for _, row in read_rows(file, bool, [])))
    except UserError as error:
        print(str(error).splitlines()[0])
"""


def parquet(text):
    file = io.BytesIO()
    pq.write_table(pa.table({"text": [text]}), file)
    return file.getvalue()


FILES = {
    MAIN: {"set.py": b"# a script"},
    CONVERTED: {f"{c}/train/0000.parquet": parquet(c) for c in ("de", "fr")},
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path).replace("refs/convert/parquet", CONVERTED)
        commit = CONVERTED if CONVERTED in path else MAIN
        files, name = FILES[commit], path.partition(f"{commit}/")[2]
        entries = {f: {"type": "file", "path": f, "size": len(files[f]), "oid": "0"} for f in files}
        entries |= {
            str(d): {"type": "directory", "path": str(d), "oid": "0"}
            for f in files
            for d in Path(f).parents[:-1]
        }
        if "/resolve/" in path:
            return self.answer(files.get(name), commit)
        if "/tree/" in path:
            deep = "recursive=true" in self.path.lower()
            found = [e for f, e in entries.items() if Path(name) in Path(f).parents[: None if deep else 1]]
        elif "/paths-info/" in path:
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            found = [entries[f] for f in asked if f in entries]
        else:
            found = {"id": "some/set", "sha": commit, "siblings": [{"rfilename": f} for f in files]}
        return self.answer(json.dumps(found).encode() if found else None, commit)

    do_HEAD = do_POST = do_GET

    def answer(self, body, commit):
        self.send_response(404 if body is None else 200)
        self.send_header("X-Error-Code", "EntryNotFound" if body is None else "")
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        if body and self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *message):
        pass


def test_each_configuration_of_a_script_set_loads_after_another_is_cached(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "NO_PROXY": "127.0.0.1",
            # Otherwise the libraries also report to hosts of their own.
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        command = [sys.executable, "-c", CLIENT, tmp_path]
        done = subprocess.run(
            command,
            cwd=Path(__file__).parents[3],
            env=environment,
            capture_output=True,
            text=True,
            timeout=120,
        )
        server.shutdown()
    assert done.stdout.splitlines()[:2] == ["{'text': 'de'}", "{'text': 'fr'}"], done.stdout + done.stderr
    assert done.stdout.endswith("has these configurations: de, fr.\n")
