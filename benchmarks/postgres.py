"""A temporary PostgreSQL server for tests and benchmarks."""

import os
import pwd
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sagas.client.dev_server import find_free_port


@contextmanager
def start_postgres_server(*, durable: bool = False) -> Iterator[str]:
    """Start a PostgreSQL server on a free loopback port, and delete it on exit.

    Args:
        durable: Whether to enable `fsync`, so that a commit waits for the disk.

    Yields:
        The server's SQLAlchemy URL, valid for synchronous and asynchronous engines.

    Raises:
        RuntimeError: PostgreSQL is not installed, or `initdb` or `pg_ctl` failed.
    """
    bin_directory = _find_bin_directory()
    # PostgreSQL does not run as root.
    owner = pwd.getpwnam("nobody") if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory(prefix="sagas-postgres-") as directory:
        data_directory, log_path = Path(directory, "data"), Path(directory, "log")
        if owner:
            os.chown(directory, owner.pw_uid, owner.pw_gid)

        def run_program(program: str, *args: str) -> None:
            process = subprocess.run(
                [bin_directory / program, f"--pgdata={data_directory}", *args],
                cwd=directory,
                user=owner.pw_uid if owner else None,
                group=owner.pw_gid if owner else None,
                capture_output=True,
                text=True,
            )
            if process.returncode:
                server_log = log_path.read_text() if log_path.exists() else ""
                raise RuntimeError(
                    f"{program} exited with code {process.returncode}: {process.stderr}{server_log}"
                )

        password_path = Path(directory, "password")
        password_path.write_text(password := os.urandom(16).hex())
        password_path.chmod(0o644)
        auth_options = ["--username=postgres", "--auth=scram-sha-256", f"--pwfile={password_path}"]
        run_program("initdb", *auth_options, "--encoding=UTF8", "--no-locale", "--no-sync")
        port = find_free_port()
        settings = (
            f"-p {port} -c listen_addresses=127.0.0.1 -c unix_socket_directories='' "
            f"-c max_connections=300 -c fsync={durable}"
        )
        run_program("pg_ctl", "start", "--wait", f"--log={log_path}", f"--options={settings}")
        try:
            yield f"postgresql+psycopg://postgres:{password}@127.0.0.1:{port}/postgres"
        finally:
            run_program("pg_ctl", "stop", "--wait", "--mode=immediate")


def _find_bin_directory() -> Path:
    """Return the directory of `initdb`: from PATH, or else Debian's newest installed version."""
    if initdb_path := shutil.which("initdb"):
        return Path(initdb_path).resolve().parent
    if debian_paths := list(Path("/usr/lib/postgresql").glob("*/bin/initdb")):
        return max(debian_paths, key=lambda path: float(path.parts[-3])).parent
    raise RuntimeError(
        "PostgreSQL's initdb is not on PATH; install it with `apt-get install postgresql` "
        "or `brew install postgresql`"
    )
