"""The options of a scope that a recovery needs, and that it cannot read from a saga's code."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sagas.definitions.retry import Retry
from sagas.definitions.saga_options import SagaSettings
from sagas.definitions.step import Step
from sagas.engine.failures import find_exception_class, get_class_path

_OPTION_NAMES = ("timeout", "compensation_retry", "keep_compensating", "when_stuck", "dead_letter")
_DEFAULTS = SagaSettings()


def serialize_options(
    settings: SagaSettings, inherited: SagaSettings = _DEFAULTS
) -> dict[str, Any] | None:
    """Return the options of `settings` that differ from `inherited` as JSON data, if any do."""
    if settings is inherited:
        return None
    options = {}
    for name in _OPTION_NAMES:
        value = getattr(settings, name)
        if value != getattr(inherited, name):
            value = value.name if isinstance(value, Step) else value
            options[name] = _serialize_retry(value) if isinstance(value, Retry) else value
    return options or None


def apply_options(
    inherited: SagaSettings, options: Mapping[str, Any] | None, steps: Mapping[str, Step[..., Any]]
) -> SagaSettings:
    """Return `inherited` with the `options` of `serialize_options`. `steps` has the dead letter."""
    if not options:
        return inherited
    values = dict(options)
    if fields := values.get("compensation_retry"):
        values["compensation_retry"] = _deserialize_retry(fields)
    if step_name := values.get("dead_letter"):
        values["dead_letter"] = steps.get(step_name, inherited.dead_letter)
    return replace(inherited, **values)


def _serialize_retry(retry: Retry) -> dict[str, Any]:
    """An `unless` predicate is code, so it is omitted, and only the limits end the retries."""
    return vars(retry) | {
        "attempts": "Infinity" if retry.attempts == math.inf else retry.attempts,
        "unless": [*map(get_class_path, retry.unless)] if isinstance(retry.unless, tuple) else None,
    }


def _deserialize_retry(fields: dict[str, Any]) -> Retry:
    classes: list[Any] = []
    for path in fields["unless"] or ():
        with suppress(IndexError):  # This process has not loaded the class.
            classes.append(find_exception_class(path))
    attempts = math.inf if fields["attempts"] == "Infinity" else fields["attempts"]
    return Retry(attempts, fields["base"], fields["cap"], fields["within"], classes or None)
