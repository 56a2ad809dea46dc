"""The options that apply to a saga's start request, and not to its execution."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Protocol, TypedDict, runtime_checkable

from sagas.definitions.durations import Duration, to_seconds
from sagas.definitions.validation import Validator

_RESERVED_ATTRIBUTE_NAMES = ("Saga", "SagaStatus")


@runtime_checkable
class Priority(Protocol):
    """A `temporalio.common.Priority`. This layer does not import the SDK."""

    @property
    def priority_key(self) -> int | None: ...
    @property
    def fairness_key(self) -> str | None: ...


@runtime_checkable
class SearchAttributes(Protocol):
    """A `temporalio.common.TypedSearchAttributes`."""

    @property
    def search_attributes(self) -> Sequence[Any]: ...


class RequestOptions(TypedDict, total=False):
    """Temporal's start options, for `a_saga.options()`."""

    start_delay: Duration | None
    priority: Priority | None
    search_attributes: SearchAttributes | None
    memo: Mapping[str, Any] | None


def _validate_priority(value: object) -> Priority:
    if not isinstance(value, Priority):
        raise ValueError("must be a temporalio.common.Priority, such as Priority(priority_key=1)")
    return value


def _validate_search_attributes(value: object) -> SearchAttributes:
    if not isinstance(value, SearchAttributes):
        raise ValueError("must be a temporalio.common.TypedSearchAttributes")
    for pair in value.search_attributes:
        if pair.key.name in _RESERVED_ATTRIBUTE_NAMES:
            raise ValueError(f"must not set {pair.key.name}, by which sagas are listed")
    return value


def _validate_memo(value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise ValueError("must be a mapping with string keys")
    for key in value:
        if key.partition(".")[0] == "sagas":
            raise ValueError(f"must not have the key {key!r}; 'sagas' and 'sagas.*' are reserved")
    return dict(value)


REQUEST_VALIDATORS: dict[str, Validator] = {
    "start_delay": partial(to_seconds, allow_zero=True),
    "priority": _validate_priority,
    "search_attributes": _validate_search_attributes,
    "memo": _validate_memo,
}
