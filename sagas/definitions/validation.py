"""Validation of keyword options.

A validator returns the normalized value, or raises a `ValueError` whose message follows
`name=value`.
"""

from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from typing import Any

from sagas.definitions.errors import DefinitionError
from sagas.definitions.retry import Retry

type Validator = Callable[[Any], object]


def validate_options(
    label: str,
    options: Mapping[str, object],
    options_type: Any,
    validators: Mapping[str, Validator],
    problems: Iterable[str] = (),
) -> dict[str, Any]:
    """Return the normalized `options`, without those that are `None`.

    Args:
        label: Names the step or saga in error messages.
        options: The options that the user passed.
        options_type: The `TypedDict` whose keys are the allowed options.
        validators: The validator of each option.
        problems: Problems found earlier, to report in the same error.

    Raises:
        DefinitionError: An option is unknown or invalid, or `problems` is not empty.
    """
    allowed_names = sorted(options_type.__optional_keys__)
    validated, problems = {}, list(problems)
    for name, value in options.items():
        if name not in allowed_names:
            matches = get_close_matches(name, allowed_names, n=1)
            fix = f"did you mean {matches[0]}?" if matches else f"use {', '.join(allowed_names)}"
            problems.append(f"unknown option {name!r}; {fix}")
        elif value is not None:
            try:
                validated[name] = validators[name](value)
            except ValueError as error:
                problems.append(f"{name}={value!r} {error}")
    if problems:
        raise DefinitionError(f"{label}: {problem}" for problem in problems)
    return validated


def validate_name(value: object) -> str:
    if not (isinstance(value, str) and value.strip() and value.isprintable() and len(value) <= 200):
        raise ValueError("must be a printable string of 1 to 200 characters")
    if value.startswith("sagas."):
        raise ValueError("must not start with the reserved prefix 'sagas.'")
    return value


def build_type_validator(expected_type: type, description: str) -> Validator:
    def validate_type(value: object) -> object:
        if not isinstance(value, expected_type):
            raise ValueError(f"must be {description}")
        return value

    return validate_type


def build_choice_validator(*choices: str) -> Validator:
    def validate_choice(value: object) -> object:
        if value not in choices:
            raise ValueError(f"must be {' or '.join(map(repr, choices))}")
        return value

    return validate_choice


validate_bool = build_type_validator(bool, "True or False")
validate_retry = build_type_validator(Retry, "a Retry, such as Retry(attempts=3)")
