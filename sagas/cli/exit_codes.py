"""The process exit codes of the commands."""

from enum import IntEnum

from sagas.definitions.status import Status


class ExitCode(IntEnum):
    OK = 0
    ERROR = 1
    """The command failed, as on an unreachable server, an unknown saga id or a refused repair."""
    BAD_INPUT = 2
    ROLLED_BACK = 3
    NEEDS_OPERATOR = 4
    STILL_OPEN = 5

    @classmethod
    def from_status(cls, status: Status) -> ExitCode:
        if status.needs_person:
            return cls.NEEDS_OPERATOR
        if status.is_open:
            return cls.STILL_OPEN
        return cls.OK if status is Status.COMPLETED else cls.ROLLED_BACK
