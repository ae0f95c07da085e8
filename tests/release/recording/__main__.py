"""Writes the fixtures of the installed release into the folder that the command line names."""

import gzip
import json
import lzma
import re
import socket
import sys
import tempfile
from pathlib import Path

import httpx

import tilewright as tw
from tensor_ir.targets.host_cpu import host_target
from tests.processes import Daemon, run
from tests.release.recording.database import fill_database, recorded_replies
from tests.release.recording.schedules import recorded_schedules
from tests.release.surface import describe_surface


def record(scratch):
    """Gives the uncompressed content of each fixture, by its file name."""
    database = scratch / "filled.db"
    contents = fill_database(database)
    with (
        Daemon("serve", "--port", 0, "--db", database, "--no-runner") as server,
        httpx.Client(base_url=server.address, timeout=60, trust_env=False) as client,
    ):
        contents["replies"] = recorded_replies(client, contents)
        surface = describe_surface(client.get("/openapi.json").json())
    for name, *options in (("export.jsonl",), ("bundle.db", "--bundle")):
        run("db", "export", scratch / name, *options, "--db", database).check_returncode()
    run("db", "backup", scratch / "database.db", "--db", database).check_returncode()
    lines = (f"{json.dumps(path)}: {json.dumps(facts)}" for path, facts in surface.items())
    return {
        "surface.json": ("{\n" + ",\n".join(lines) + "\n}\n").encode(),
        "contents.json.xz": json.dumps(contents).encode(),
        "schedules.json.xz": json.dumps(recorded_schedules()).encode(),
        "database.db.xz": (scratch / "database.db").read_bytes(),
        "bundle.db.xz": (scratch / "bundle.db").read_bytes(),
        "export.jsonl.gz": (scratch / "export.jsonl").read_bytes(),
    }


def require_anonymous(name, content):
    """Refuses a fixture that names this machine, its processor or one of its folders."""
    private = (
        socket.gethostname(),
        host_target().name,
        Path.home(),
        tempfile.gettempdir(),
        sys.prefix,
    )
    for text in map(str, private):
        # A short host name also occurs by chance in binary data, but not between such neighbours.
        found = re.search(rb'(?:^|["@/ ])' + re.escape(text.encode()) + rb'["/:. ]', content)
        if found:
            sys.exit(f"{name} holds {text!r} at byte {found.start()}; nothing was written")


def main(folder):
    if not Path(tw.__file__).is_relative_to(sys.prefix):
        sys.exit(f"{tw.__file__} is not an installed release; use .ci/record-release")
    with tempfile.TemporaryDirectory() as scratch:
        fixtures = record(Path(scratch))
    for name, content in fixtures.items():
        require_anonymous(name, content)
    folder.mkdir(parents=True, exist_ok=True)
    compressors = {".xz": lzma.compress, ".gz": gzip.compress, ".json": bytes}
    for name, content in fixtures.items():
        (folder / name).write_bytes(compressors[Path(name).suffix](content))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
