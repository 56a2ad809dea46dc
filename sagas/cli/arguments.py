"""Conversion of the `--input` option to a saga's arguments."""

import json
from collections.abc import Sequence
from typing import Any

from sagas.cli.errors import BadInputError
from sagas.cli.parsing import read_json
from sagas.definitions.errors import InvalidValue
from sagas.definitions.saga import SagaDefinition
from sagas.definitions.serialization import Json


def read_arguments(
    saga: SagaDefinition[..., Any], input_option: str | None
) -> tuple[Sequence[Any], dict[str, Any]]:
    """Return the validated positional and keyword arguments that `input_option` gives `saga`.

    If the saga has one parameter, the JSON is that parameter's value. Otherwise it is an object
    keyed by parameter name, or an array in parameter order.
    """
    signature = saga.signature
    names = [parameter.name for parameter in signature.parameters]
    usage = f"{saga.name}({', '.join(names)})"
    if input_option is None:
        try:
            return signature.deserialize_arguments([])
        except InvalidValue as error:
            raise BadInputError(f"{error}; pass it with --input JSON, @FILE or -") from None
    value = read_json(input_option, "--input")
    if len(names) == 1:
        try:
            return _deserialize_input(saga, [_encode_json(value)])
        except InvalidValue as error:
            if isinstance(value, dict) and list(value) == names:
                fix = f"--input is the value of parameter {names[0]}, so remove the outer object"
                raise BadInputError(f"{error}; {fix}") from None
            raise
    if isinstance(value, list):
        return _deserialize_input(saga, [_encode_json(argument) for argument in value])
    if not isinstance(value, dict):
        fix = "pass --input an object with these keys, or an array" if names else "omit --input"
        raise BadInputError(f"{usage} takes {len(names)} arguments; {fix}")
    if unknown_names := [name for name in value if name not in names]:
        raise BadInputError(
            f"{usage} has no parameter {unknown_names[0]!r}; correct the key in --input"
        )
    return _deserialize_input(saga, _encode_named_arguments(saga, value, usage))


def _deserialize_input(
    saga: SagaDefinition[..., Any], data: list[Json]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """Return the arguments for `data`. Raise `InvalidValue` for an unknown key at any depth."""
    for value_type, argument in zip(saga.signature.parameter_types, data, strict=False):
        value_type.deserialize_input(argument)
    return saga.signature.deserialize_arguments(data)


def _encode_named_arguments(
    saga: SagaDefinition[..., Any], arguments: dict[str, Any], usage: str
) -> list[Json]:
    """Serialize `arguments` in parameter order, with defaults for the omitted parameters."""
    encoded = []
    for parameter, value_type in zip(
        saga.signature.parameters, saga.signature.parameter_types, strict=True
    ):
        if parameter.name in arguments:
            encoded.append(_encode_json(arguments[parameter.name]))
        elif parameter.default is not parameter.empty:
            encoded.append(value_type.serialize(parameter.default))
        elif parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            encoded.append(b"[]" if parameter.kind is parameter.VAR_POSITIONAL else b"{}")
        else:
            raise BadInputError(
                f"{usage} is missing the argument {parameter.name}; add it to --input"
            )
    return encoded


def _encode_json(value: object) -> Json:
    return json.dumps(value).encode()
