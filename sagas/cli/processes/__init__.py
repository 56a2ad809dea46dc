"""Process management for `sagas worker` and `sagas dev`. It requires POSIX."""

import os

from sagas.cli.errors import CommandError

if os.name != "posix":
    raise CommandError(
        "this command requires Linux, macOS or WSL; on this platform, run `sagas.Worker` from a "
        "script"
    )
