"""A PostgreSQL server of the tests' own, on loopback and with a password."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import quote

import portpicker
import psycopg

from harness.processes import PATIENCE
from tests.programs import program

PASSWORD = "pa55@w0rd/%x"
# Each would be enough to give it away.
PASSWORD_PARTS = ("pa55", "w0rd")
# It refuses to run as root.
_USER = "nobody" if os.geteuid() == 0 else None


class Postgres:
    def __init__(self, folder):
        self._programs = Path(program("initdb", *Path("/usr/lib/postgresql").glob("*/bin")))
        self._folder, self.port = folder, portpicker.pick_unused_port()
        self.url = f"postgresql://site:{quote(PASSWORD, safe='')}@127.0.0.1:{self.port}/postgres"
        (folder / "password").write_text(PASSWORD)
        if _USER:
            shutil.chown(folder, _USER)
        self._run("initdb", "-U", "site", "--pwfile", "password", "-A", "md5", "-N", "-E", "UTF8")

    def start(self):
        settings = "-h 127.0.0.1 -k '' -F -c timezone=Europe/Berlin"
        self._run("pg_ctl", "start", "-w", "-l", "log", "-o", f"-p {self.port} {settings}")

    def stop(self):
        self._run("pg_ctl", "stop", "-w", "-m", "fast")

    def connect(self):
        return psycopg.connect(self.url, autocommit=True, connect_timeout=10)

    def execute(self, statement):
        with self.connect() as connection:
            done = connection.execute(statement)
            return done.description and done.fetchall()

    def hold(self, name, columns, frame):
        with self.connect() as connection:
            connection.execute(f"CREATE TABLE {name} ({columns})")
            with connection.cursor().copy(f"COPY {name} FROM STDIN (FORMAT csv)") as copy:
                copy.write(frame.to_csv(index=False, header=False))

    def save(self, query, path):
        """As the database itself writes CSV."""
        statement = f"COPY ({query}) TO STDOUT (FORMAT csv, HEADER)"
        with self.connect() as connection, connection.cursor().copy(statement) as copy:
            path.write_bytes(b"".join(copy))

    def _run(self, name, *words):
        command = [self._programs.resolve().with_name(name), "-D", "data", *words]
        settings = {"user": _USER, "cwd": self._folder, "timeout": PATIENCE}
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **settings)


@contextlib.contextmanager
def running_postgres():
    # Another user cannot enter pytest's folders.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        server = Postgres(Path(folder))
        server.start()
        try:
            yield server
        finally:
            server.stop()
