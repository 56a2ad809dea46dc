"""Serialization of arguments and results to JSON, by their type annotations."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from inspect import Parameter
from typing import Any, get_type_hints

from pydantic import PydanticUserError, ValidationError
from pydantic_core import PydanticSerializationError, from_json

from sagas.definitions.errors import DefinitionError, InvalidValue
from sagas.definitions.values.comparison import Conversion, Equality
from sagas.definitions.values.metadata import METADATA_PREFIX
from sagas.definitions.values.round_trip import RoundTrip
from sagas.definitions.values.shapes import LOSSLESS, UNTYPED_SHAPE
from sagas.definitions.values.shapes import build_type_adapter as build_type_adapter

type Json = bytes
type RuleCheck = Callable[[str], bool]
"""The engine's `Runtime.uses_rule`."""

NULL: Json = b"null"

_ROUND_TRIP_RULE = "value-round-trip"
_MASKED_SECRET = b'"**********"'
_VARIADIC_KINDS = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class ValueType:
    """The serializer of one annotated value. The value is deserialized equal, or is refused.

    Args:
        annotation: The value's type annotation.
        label: Names the value in error messages.
        is_external: Whether code outside this library reads the value. It is then serialized with
            pydantic's default configuration and field aliases, and without metadata.

    Raises:
        DefinitionError: pydantic does not support `annotation`.
    """

    def __init__(self, annotation: Any, label: str, *, is_external: bool = False) -> None:
        self.annotation = annotation
        self.label = label
        self._is_external = is_external
        config = None if is_external and annotation is not bytes else LOSSLESS
        try:
            self._adapter = adapter = build_type_adapter(annotation, config)
        except PydanticUserError as error:
            raise DefinitionError(
                [
                    f"{label} is annotated {annotation!r}, which cannot be serialized to JSON; use "
                    "a pydantic model, a dataclass or built-in types, and a @resource for "
                    "connections"
                ]
            ) from error
        self._validator, self._serializer = adapter.validator, adapter.serializer
        self._round_trip = RoundTrip(annotation, adapter, is_external=is_external)
        self._shape = self._round_trip.shape

    def serialize(self, value: object, uses_rule: RuleCheck | None = None) -> Json:
        """Validate `value` and return JSON that deserializes to an equal value.

        Args:
            value: The value to send.
            uses_rule: Required in workflow code. It is called only if format 1 decided differently
                whether to refuse `value`, and False keeps the decision of format 1.

        Raises:
            InvalidValue: `value` does not match the annotation, or would arrive changed.
        """
        validated = self._validate_value(value)
        try:
            plain = self._dump_json(validated)
        except PydanticSerializationError as error:
            data = (
                None if self._is_external else self._round_trip.encode_value(value, validated, None)
            )
            if isinstance(data, bytes) and (uses_rule is None or uses_rule(_ROUND_TRIP_RULE)):
                return data
            raise self._convert_serialization_error(error) from None
        data = self._round_trip.encode_value(value, validated, plain)
        if isinstance(data, bytes):
            return data
        if uses_rule is None or uses_rule(_ROUND_TRIP_RULE):
            raise InvalidValue(f"{self.label} would not arrive unchanged: {data}")
        return plain

    def serialize_unchecked(self, value: object) -> Json:
        """Return the JSON of `value` in format 1, which has no metadata and no round-trip check."""
        try:
            return self._dump_json(self._validate_value(value))
        except PydanticSerializationError as error:
            raise self._convert_serialization_error(error) from None

    def deserialize(self, data: Json) -> Any:
        """Return `data` as an instance of the annotated type, or raise `InvalidValue`."""
        try:
            return self._round_trip.decode_json(data)
        except ValidationError as error:
            raise self._convert_validation_error(error) from None
        except ValueError as error:
            raise InvalidValue(f"{self.label} is invalid: {error}") from None

    def deserialize_input(self, data: Json) -> Any:
        """Like `deserialize`, for JSON that was written without the annotation.

        Raises:
            InvalidValue: `data` is invalid, has an unknown key, or matches several union members.
        """
        value = self.deserialize(data)
        conversion = Conversion(is_json_input=True)
        if difference := conversion.find_difference(from_json(data), value, self._shape):
            raise InvalidValue(f"{self.label} is invalid: {difference}")
        return value

    def replace_aliases(self, data: Json) -> Json:
        """Return the external JSON `data` with field names in place of serialization aliases."""
        return self._round_trip.replace_aliases(data)

    def are_equivalent(
        self, first: Json, second: Json, *, has_format_1: bool | None = None
    ) -> bool:
        """Return whether `first` and `second` deserialize to the same classes and values.

        Set order, NaN, private attributes and an omitted field that has its default are not
        differences.

        Args:
            first: The JSON of one value.
            second: The JSON of the other value.
            has_format_1: Whether one of them may be in format 1, which stored neither unset fields,
                nor subclasses, nor an infinite float in a model. If it is `None`, JSON without
                metadata matches any set fields, but its classes and values count.
        """
        if first == second:
            return True
        has_metadata = [METADATA_PREFIX in data for data in (first, second)]
        # The JSON of an external value never records its set fields.
        compares_set_fields = not self._is_external and (has_format_1 is False or all(has_metadata))
        equality = Equality(is_round_trip=False, compares_set_fields=compares_set_fields)
        # User code in validators and `__eq__` may raise any exception.
        with suppress(Exception):
            if not equality.find_difference(from_json(first), from_json(second), UNTYPED_SHAPE):
                return True
            if has_format_1 and has_metadata.count(True) == 1:
                plain, extended = (second, first) if has_metadata[0] else (first, second)
                return self.are_equivalent(plain, self._dump_json(self.deserialize(extended)))
            if self._is_external:
                first, second = self.replace_aliases(first), self.replace_aliases(second)
            values = self.deserialize(first), self.deserialize(second)
            return not equality.find_difference(*values, self._shape)
        return False

    def find_ambiguous_unions(self) -> list[str]:
        """Return an error message for each union whose members plain JSON cannot distinguish."""
        return [
            f"{self.label} has a union of {first.__name__} and {second.__name__}, whose JSON is "
            "the same when code outside this library writes it; add a discriminator field to each "
            f'class, such as kind: Literal["{second.__name__}"] = "{second.__name__}"'
            for shape in self._shape.iterate_unions(self._adapter.core_schema)
            for first, second in shape.find_ambiguous_pairs(includes_subsets=self._is_external)
        ]

    def _validate_value(self, value: object) -> Any:
        try:
            return self._validator.validate_python(value, by_name=True)
        except ValidationError as error:
            raise self._convert_validation_error(error) from None

    def _dump_json(self, value: object) -> Json:
        data = self._serializer.to_json(
            value, by_alias=self._is_external, round_trip=True, warnings=False
        )
        if data.find(_MASKED_SECRET) >= 0 and self.deserialize(data) != value:
            raise InvalidValue(
                f"{self.label} contains a pydantic secret, which would arrive as asterisks; "
                "read secrets in the step, or pass a str and use a payload codec"
            )
        return data

    def _convert_serialization_error(self, error: PydanticSerializationError) -> InvalidValue:
        return InvalidValue(f"{self.label} cannot be serialized to JSON: {error}")

    def _convert_validation_error(self, error: ValidationError) -> InvalidValue:
        # The message omits the value, because logs and failure messages bypass payload codecs.
        messages = [
            ": ".join(filter(None, [".".join(map(str, detail["loc"])), detail["msg"]]))
            for detail in error.errors(include_url=False)[:10]
        ]
        return InvalidValue(f"{self.label} is invalid: {'; '.join(messages)}")


class Signature:
    """The serializers of a function. Each parameter is one JSON value, in declaration order."""

    def __init__(
        self,
        name: str,
        fn: Callable[..., Any],
        *,
        is_external: bool = False,
        is_method: bool = False,
    ) -> None:
        self._name, self._fn = name, fn
        self._is_external, self._is_method = is_external, is_method

    @cached_property
    def parameters(self) -> list[Parameter]:
        return list(get_parameters(self._fn).values())[self._is_method :]

    @cached_property
    def parameter_types(self) -> list[ValueType]:
        """Resolved on first use, so that annotations may be forward references."""
        return [
            self._create_value_type(
                self._get_annotation(parameter), f"{self._name}: argument {parameter.name}"
            )
            for parameter in self.parameters
        ]

    @cached_property
    def result_type(self) -> ValueType:
        annotation = self._type_hints.get("return", Any)
        return self._create_value_type(annotation, f"{self._name}: the result")

    def serialize_arguments(
        self,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        uses_rule: RuleCheck | None = None,
    ) -> list[Json]:
        """Return one JSON value for each parameter, with defaults applied.

        `uses_rule` is described in `ValueType.serialize`.

        Raises:
            TypeError: The arguments do not match the parameters.
            InvalidValue: An argument does not match its annotation, or would arrive changed.
        """
        if kwargs or len(args) != len(self.parameters) or not self._is_positional:
            try:
                bound = inspect.Signature(self.parameters).bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{self._usage}: {error}") from None
            bound.apply_defaults()
            args = list(bound.arguments.values())
        return [
            value_type.serialize(argument, uses_rule)
            for value_type, argument in zip(self.parameter_types, args, strict=True)
        ]

    def deserialize_arguments(self, data: Sequence[Json]) -> tuple[Sequence[Any], dict[str, Any]]:
        """Return `(args, kwargs)` for `data`, which may omit trailing parameters with defaults."""
        types, named_data = self.parameter_types, iter(data)
        if self._is_external:
            named_data = (kind.replace_aliases(arg) for kind, arg in zip(types, data, strict=False))
        values = [kind.deserialize(arg) for kind, arg in zip(types, named_data, strict=False)]
        if self._is_positional and len(data) == len(self.parameters):
            return values, {}
        if len(data) > len(self.parameters):
            raise InvalidValue(
                f"{self._usage} got {len(data)} arguments; pass at most {len(self.parameters)}"
            )
        for parameter in self.parameters[len(data) :]:
            if parameter.default is parameter.empty and parameter.kind not in _VARIADIC_KINDS:
                raise InvalidValue(f"{self._usage} is missing the argument {parameter.name}")
        bound = inspect.Signature(self.parameters).bind_partial()
        names = (parameter.name for parameter in self.parameters)
        bound.arguments.update(zip(names, values, strict=False))
        bound.apply_defaults()
        return bound.args, bound.kwargs

    def find_problems(self, *, has_external_callers: bool = False) -> list[str]:
        """Return the error messages for annotations that cannot be serialized or are ambiguous.

        Code outside this library writes no metadata, so its JSON must determine the class. It
        writes the result of an external step and, with `has_external_callers`, the arguments.
        """
        try:
            parameter_types, result_type = self.parameter_types, self.result_type
        except DefinitionError as error:
            return error.problems
        external_types = parameter_types * has_external_callers + [result_type] * self._is_external
        return [
            message
            for value_type in external_types
            for message in value_type.find_ambiguous_unions()
        ]

    @cached_property
    def _is_positional(self) -> bool:
        return all(
            parameter.kind <= Parameter.POSITIONAL_OR_KEYWORD for parameter in self.parameters
        )

    @cached_property
    def _type_hints(self) -> dict[str, Any]:
        try:
            return get_type_hints(self._fn, include_extras=True)
        except NameError as error:
            fix = "import it at run time, at the top of the module"
            raise DefinitionError([f"{self._name}: in its annotations, {error}; {fix}"]) from None

    @property
    def _usage(self) -> str:
        return f"{self._name}({', '.join(parameter.name for parameter in self.parameters)})"

    def _create_value_type(self, annotation: Any, label: str) -> ValueType:
        return ValueType(annotation, label, is_external=self._is_external)

    def _get_annotation(self, parameter: Parameter) -> Any:
        hint: Any = self._type_hints.get(parameter.name, Any)
        if parameter.kind is Parameter.VAR_POSITIONAL:
            return tuple[hint, ...]
        if parameter.kind is Parameter.VAR_KEYWORD:
            return dict[str, hint]
        return hint | None if parameter.default is None else hint


def get_parameters(fn: Callable[..., Any]) -> Mapping[str, Parameter]:
    """Return the parameters of `fn`, without resolving forward references in annotations."""
    return inspect.signature(fn, annotation_format=Format.FORWARDREF).parameters
