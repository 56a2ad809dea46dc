"""Undocumented names of pydantic and pytest. Each docstring names the code that depends on one."""

import dataclasses

import pydantic
import pytest

from sagas.definitions.serialization import build_type_adapter


def test_only_pydantic_classes_have_validator_attribute():
    """`analysis.calls` recognizes a class that validates its arguments by this attribute."""

    class Model(pydantic.BaseModel): ...

    @pydantic.dataclasses.dataclass
    class ValidatedDataclass: ...

    @dataclasses.dataclass
    class PlainDataclass: ...

    pydantic.TypeAdapter(PlainDataclass)

    assert hasattr(Model, "__pydantic_validator__")
    assert hasattr(ValidatedDataclass, "__pydantic_validator__")
    assert not hasattr(PlainDataclass, "__pydantic_validator__")


def test_type_alias_applies_config_to_dataclass():
    """`serialization.build_type_adapter` configures a class by wrapping it in a type alias."""

    @dataclasses.dataclass
    class Order:
        amount: int

    adapter = build_type_adapter(Order, pydantic.ConfigDict(alias_generator=str.upper))

    assert adapter.serializer.to_json(Order(1), by_alias=True) == b'{"AMOUNT":1}'
    assert adapter.validator.validate_json(b'{"AMOUNT":1}') == Order(1)


def test_pytest_failures_have_class_name_failed():
    """`testing.exploration` recognizes a test failure by this name, without importing pytest."""
    with pytest.raises(BaseException) as explicit_failure:
        pytest.fail("message")
    with pytest.raises(BaseException) as unmet_expectation, pytest.raises(ValueError):
        pass

    assert explicit_failure.type.__name__ == unmet_expectation.type.__name__ == "Failed"
