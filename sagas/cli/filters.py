"""The options that select sagas for `sagas list` and for bulk repairs."""

from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass
from difflib import get_close_matches
from typing import TYPE_CHECKING, Annotated

import typer

from sagas.cli.errors import BadInputError
from sagas.cli.parsing import parse_duration, parse_statuses
from sagas.definitions.status import Status

if TYPE_CHECKING:
    from temporalio.client import Client

    from sagas.client.find import Listed

_SUGGESTION_SAMPLE_SIZE = 200


@dataclass(frozen=True)
class Filters:
    needs_operator: Annotated[
        bool, typer.Option("--needs-person", help="Select the sagas that need an operator.")
    ] = False
    overdue: Annotated[
        bool,
        typer.Option(
            "--overdue", help="Select the sagas with a call that has been retrying for minutes."
        ),
    ] = False
    status: Annotated[
        list[str] | None,
        typer.Option(
            "--status",
            metavar="STATUS",
            help="Select by status, case-insensitively. Repeatable.",
            autocompletion=lambda: [status.lower() for status in Status],
        ),
    ] = None
    saga: Annotated[str | None, typer.Option(metavar="NAME", help="Select by saga name.")] = None
    older_than: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION", help="Select by minimum time since the start, such as 1h."
        ),
    ] = None

    def __post_init__(self) -> None:
        # Report an invalid value before the command connects to the server.
        self._parse_statuses()
        self._parse_min_age()

    async def find_sagas(
        self,
        client: Client,
        applicable_statuses: Collection[Status] | None = None,
        page_size: int = 1_000,
    ) -> AsyncIterator[Listed]:
        """Iterate over the matching sagas, restricted to a repair's `applicable_statuses`.

        Raises:
            BadInputError: `--status` does not apply, or no run has the name of `--saga`.
        """
        from sagas.client.find import find

        statuses = self._parse_statuses()
        if applicable_statuses:
            if statuses and not set(statuses) & set(applicable_statuses):
                raise BadInputError(
                    f"--status {','.join(statuses)} selects no saga, because this command requires "
                    f"status {' or '.join(applicable_statuses)}; omit --status"
                )
            statuses = [
                status
                for status in statuses or applicable_statuses
                if status in applicable_statuses
            ]
        saga_name, min_age = self.saga and self.saga.strip(), self._parse_min_age()
        has_match = False
        async for saga in find(
            client,
            statuses or None,
            saga_name,
            self.needs_operator or None,
            min_age,
            overdue=self.overdue or None,
            page_size=page_size,
        ):
            has_match = True
            yield saga
        if saga_name is not None and not has_match:
            await _validate_saga_name(client, saga_name)

    def _parse_statuses(self) -> list[Status]:
        return parse_statuses(self.status or [])

    def _parse_min_age(self) -> float | None:
        return None if self.older_than is None else parse_duration(self.older_than, "--older-than")


async def _validate_saga_name(client: Client, saga_name: str) -> None:
    """Raise `BadInputError` unless the namespace has a run of `saga_name`, in any status."""
    from sagas.client.find import find

    async for _ in find(client, saga=saga_name, page_size=_SUGGESTION_SAMPLE_SIZE):
        return
    recent_names = []
    async for saga in find(client, page_size=_SUGGESTION_SAMPLE_SIZE):
        recent_names.append(saga.saga)
        if len(recent_names) == _SUGGESTION_SAMPLE_SIZE:
            break
    matches = get_close_matches(saga_name, recent_names, n=1)
    fix = f"did you mean {matches[0]}?" if matches else "run `sagas list` to see the names"
    raise BadInputError(
        f"--saga {saga_name!r} is not the name of any run in namespace {client.namespace!r}; {fix}"
    )
