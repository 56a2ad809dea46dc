"""The library's public exceptions.

Histories store the module and name of an exception class, so these classes must not be moved or
renamed.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sagas.definitions.report import Report


class StepError(Exception):
    """Base class of the exceptions that awaiting a step raises."""


class Rejected(StepError):
    """Raised by a step to refuse a request without any side effect. It is not retried.

    The saga body and the caller receive a subclass as that class, with its attributes.
    """


class StepFailed(StepError):
    """A step ended with neither a result nor a rejection. `__cause__` is the step's exception."""


class SagaError(Exception):
    """Base class of the errors for a saga that did not complete. `__cause__` is the reason.

    Args:
        message: The text of the error.
        report: The saga's report at the time of the error.

    Attributes:
        report: The saga's report at the time of the error.
    """

    def __init__(self, message: str, report: Report) -> None:
        super().__init__(message, report)
        self.report = report

    def __str__(self) -> str:
        return str(self.args[0])


class RolledBack(SagaError):
    """The saga rolled back, and every step with a side effect was compensated."""


class Stuck(SagaError):
    """The saga is open, and needs an operator's repair or a deployment of fixed code."""


class Failed(SagaError):
    """The saga closed with steps that are neither all applied nor all compensated."""


class Conflict(Exception):
    """A saga id was reused with different input, or for a different saga."""


class NotFound(LookupError):
    """The namespace has no saga with the requested id."""


class Refused(Exception):
    """A request, such as a repair or an update, is not valid in the saga's current state.

    Nothing was changed.
    """


class NeedsCodec(Refused):
    """The saga's payloads were encoded by a payload codec that this client does not have."""


class UnreadableRecord(Refused, ValueError):
    """A record in the saga's history is corrupt, or is in a later format version."""


class Unreachable(ConnectionError):
    """The server, the namespace or a worker cannot be reached."""


class InvalidValue(ValueError):
    """An argument, a result or an id does not match its type or exceeds a size limit."""


class UsageError(RuntimeError):
    """A function of the library was called in a context that does not support it."""


class DefinitionError(ValueError):
    """A step, saga, resource or worker is declared incorrectly.

    Args:
        problems: One message for each problem.

    Attributes:
        problems: The distinct messages, in order.
    """

    def __init__(self, problems: Iterable[str]) -> None:
        self.problems = list(dict.fromkeys(problems))
        super().__init__(self.problems)

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return "\n  - ".join([f"{len(self.problems)} problems:", *self.problems])
