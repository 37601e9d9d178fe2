"""A real PostgreSQL server on loopback."""

import os
import shutil
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from glob import glob
from pathlib import Path

from harness.programs import find_free_port, is_listening, wait_until

POSTGRES_BIN_DIRECTORIES = glob("/usr/lib/postgresql/*/bin")
PG_CTL = shutil.which(
    "pg_ctl", path=os.pathsep.join([os.environ["PATH"], *POSTGRES_BIN_DIRECTORIES])
)


class PostgresServer:
    def __init__(self, directory):
        self._directory, self._port = directory, find_free_port()
        # PostgreSQL refuses to run as root.
        self._user = "postgres" if hasattr(os, "geteuid") and os.geteuid() == 0 else None
        if self._user:
            shutil.chown(directory, self._user)

    @classmethod
    @contextmanager
    def launch(cls):
        with tempfile.TemporaryDirectory() as directory:
            server = cls(directory)
            server._run_pg_ctl("init", "-o", "-A trust -U serupa -E UTF8 --no-sync")
            server.start()
            try:
                yield server
            finally:
                server.stop()

    def _run_pg_ctl(self, *arguments):
        command = [PG_CTL, "-D", f"{self._directory}/data", *arguments]
        subprocess.run(
            command, check=True, user=self._user, cwd=self._directory, stdout=subprocess.DEVNULL
        )

    def start(self):
        options = f"-h 127.0.0.1 -p {self._port} -k {self._directory} -F"
        self._run_pg_ctl("start", "-l", f"{self._directory}/log", "-o", options)

    def stop(self):
        self._run_pg_ctl("stop", "-m", "fast")

    def create_database(self, options="", settings=()):
        import psycopg

        server, name = f"postgresql://serupa@127.0.0.1:{self._port}", f"test_{uuid.uuid4().hex}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} {options}")
            for setting in settings:
                connection.execute(f"ALTER DATABASE {name} SET {setting}")
        return f"{server}/{name}"

    @contextmanager
    def start_pgbouncer(self, pgbouncer, url):
        """Yield the URL through PgBouncer in transaction mode."""
        port, directory = find_free_port(), Path(self._directory)
        (directory / "users").write_text('"serupa" ""\n')
        (directory / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self._port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = trust\nauth_file = users\npool_mode = transaction\ndefault_pool_size = 3\n"
        )
        command = [pgbouncer, "--quiet", "pgbouncer.ini"]
        with subprocess.Popen(command, user=self._user, cwd=directory) as pooler:
            try:
                wait_until(lambda: is_listening(port))
                yield url.replace(f":{self._port}/", f":{port}/")
            finally:
                pooler.kill()
