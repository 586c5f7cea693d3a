"""A throw-away PostgreSQL on loopback, for the tests and the buffer benchmark."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path


def programs():
    """The folder of the server's programs, or None."""
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return found and Path(found).resolve().parent


@contextmanager
def server(fsync=True):
    user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
    with tempfile.TemporaryDirectory() as folder, socket.socket() as probe:
        if user:
            shutil.chown(folder, user)
        probe.bind(("127.0.0.1", 0))
        port, password = probe.getsockname()[1], os.urandom(8).hex()
        probe.close()
        Path(folder, "password").write_text(password)

        def run(program, *arguments):
            command = [programs() / program, "-D", "data", *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL, timeout=120)

        run(
            "initdb",
            "--no-sync",
            "--encoding=UTF8",
            "--locale=C",
            "-U",
            "ding",
            "-A",
            "scram-sha-256",
            "--pwfile=password",
        )
        run("pg_ctl", "start", "-w", "-l", "log", "-o", f"-p {port} -h 127.0.0.1 -k '' -c fsync={fsync}")
        try:
            yield f"postgresql://ding:{password}@127.0.0.1:{port}/postgres"
        finally:
            run("pg_ctl", "stop", "-w", "-m", "immediate")
