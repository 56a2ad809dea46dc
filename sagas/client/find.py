"""Lists sagas from Temporal's visibility store."""

from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, fields
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any

from temporalio.client import Client

from sagas.definitions.durations import Duration, validate_duration_argument
from sagas.definitions.status import Status
from sagas.runtimes.temporal.history.listing import SagaEntry, list_sagas
from sagas.runtimes.temporal.throttling import get_retrying_client

if TYPE_CHECKING:
    from sagas.client.handle import Handle

_FIELD_NAMES = [field.name for field in fields(SagaEntry)]


@dataclass(frozen=True, slots=True)
class Listed(SagaEntry):
    """A saga that `find` returned. Visibility may lag behind the saga by about a second."""

    def handle(self, client: Client) -> Handle[Any]:
        """Return a handle on this saga, as `attach` does, or on its run `earlier_run_id`.

        Args:
            client: A client for the saga's namespace.

        Returns:
            A handle whose result is untyped JSON data.
        """
        # `sagas list` needs no handle, whose module imports most of the library.
        from sagas.client.handle import UNTYPED
        from sagas.client.temporal_handle import TemporalHandle

        return TemporalHandle(client, self.id, UNTYPED, self.earlier_run_id)


async def find(
    client: Client,
    status: Status | str | Iterable[Status | str] | None = None,
    saga: Any = None,
    needs_person: bool | None = None,
    older_than: Duration | None = None,
    *,
    overdue: bool | None = None,
    page_size: int = 1_000,
) -> AsyncIterator[Listed]:
    """List the sagas that match every filter.

    Args:
        client: A client for the namespace.
        status: One or more statuses.
        saga: A saga, or its name.
        needs_person: If True, only the sagas for which `Listed.needs_person` is true. If False,
            only the others.
        older_than: Only the sagas that started at least this long ago.
        overdue: If True, only the sagas with an overdue call. If False, only the others.
        page_size: The number of workflows for each visibility request.

    Yields:
        The open sagas, then the closed ones, most recently closed first. An id that was started
        again has one more entry for each earlier run that needs an operator.

    Raises:
        Unreachable: The namespace does not have the search attributes.
        InvalidValue: `older_than` is not a valid duration.
        ValueError: `status` is not a status.
    """
    requested = [status] if isinstance(status, str) else status
    async for entry in list_sagas(
        get_retrying_client(client),
        set(Status) if requested is None else set(map(Status, requested)),
        saga_name=getattr(saga, "name", saga),
        needs_operator=needs_person,
        overdue=overdue,
        start_cutoff=_get_start_cutoff(older_than),
        page_size=page_size,
    ):
        yield Listed(*(getattr(entry, name) for name in _FIELD_NAMES))


def _get_start_cutoff(older_than: Duration | None) -> datetime | None:
    if older_than is None:
        return None
    seconds = validate_duration_argument(older_than, "find: older_than")
    return datetime.now(UTC) - timedelta(seconds=seconds)
