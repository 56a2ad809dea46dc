"""Generates annotations, and values of them, from a seeded random number generator."""

import math
from collections.abc import Callable
from dataclasses import dataclass, make_dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from random import Random
from typing import Any, TypedDict
from uuid import UUID

from pydantic import BaseModel, Field, create_model

from tests.values.models import Approved, Color, Declined

SCALAR_VALUES = {
    bool: [True, False],
    int: [0, 1, -(2**70)],
    float: [0.0, 1.0, 0.1, math.inf, -math.inf, math.nan],
    str: ["", "1", "red", "Infinity", "2030-01-02", 'é"\0', '"__sagas__":'],
    bytes: [b"", b"abcd", b"\xff\x00"],
    Decimal: [Decimal(1), Decimal("1.50")],
    UUID: [UUID(int=1)],
    date: [date(2030, 1, 2)],
    datetime: [datetime(2030, 1, 2), datetime(2030, 1, 2, 3, 4, 5, 6, UTC)],
    timedelta: [timedelta(0), timedelta(days=-1, microseconds=1)],
    Color: [Color.RED],
    None: [None],
    Approved: [Approved("a")],
    Declined: [Declined("a")],
}
KEY_TYPES = [cls for cls in SCALAR_VALUES if cls not in (None, Declined)]


@dataclass
class GeneratedType:
    annotation: Any
    create_value: Callable[[], Any]


class TypeGenerator:
    def __init__(self, seed):
        self._seed, self._random = seed, Random(seed)
        # `__subclasses__()` holds weak references.
        self.classes = []

    def generate_type(self, depth=3):
        if depth == 0:
            return self._generate_scalar(depth)
        generators = [
            self._generate_scalar,
            self._generate_collection,
            self._generate_dict,
            self._generate_union,
            self._generate_record,
            self._generate_record,
        ]
        return self._random.choice(generators)(depth - 1)

    def _generate_scalar(self, depth, annotations=tuple(SCALAR_VALUES)):
        annotation = self._random.choice(annotations)
        values = SCALAR_VALUES[annotation]
        return GeneratedType(annotation or type(None), lambda: self._random.choice(values))

    def _generate_collection(self, depth):
        cls = self._random.choice([list, tuple, set, frozenset])
        item = self.generate_type(depth) if cls in (list, tuple) else self._generate_union(0)
        return GeneratedType(
            tuple[item.annotation, ...] if cls is tuple else cls[item.annotation],
            lambda: cls(item.create_value() for _ in range(self._random.randrange(3))),
        )

    def _generate_dict(self, depth):
        key, item = self._generate_scalar(0, KEY_TYPES), self.generate_type(depth)
        return GeneratedType(
            dict[key.annotation, item.annotation],
            lambda: {key.create_value(): item.create_value() for _ in range(2)},
        )

    def _generate_union(self, depth):
        members = [self.generate_type(depth) for _ in range(2)]
        return GeneratedType(
            members[0].annotation | members[1].annotation,
            lambda: self._random.choice(members).create_value(),
        )

    def _generate_record(self, depth):
        fields = {name: self.generate_type(depth) for name in self._random.sample("abc", 2)}
        define_class = self._random.choice(
            [self._define_model] * 2 + [self._define_dataclass, None]
        )
        if define_class is None:
            annotations = {name: field.annotation for name, field in fields.items()}
            return GeneratedType(
                TypedDict(self._get_class_name(), annotations),
                lambda: {name: field.create_value() for name, field in fields.items()},
            )
        base = define_class(fields, None)
        added_fields = {"added": self.generate_type(depth)}
        subclass = define_class(added_fields, base)

        def create_record():
            is_subclass = self._random.random() < 0.3
            cls, all_fields = (subclass, fields | added_fields) if is_subclass else (base, fields)
            values = {name: field.create_value() for name, field in all_fields.items()}
            if issubclass(cls, BaseModel):
                for name, field in cls.model_fields.items():
                    if not field.is_required() and self._random.random() < 0.5:
                        del values[name]
            return cls(**values)

        return GeneratedType(base, create_record)

    def _define_model(self, fields, base):
        definitions = {
            name: (
                field.annotation,
                self._random.choice(
                    [..., Field(field.create_value()), Field(default_factory=field.create_value)]
                ),
            )
            for name, field in fields.items()
        }
        self.classes.append(create_model(self._get_class_name(), __base__=base, **definitions))
        return self.classes[-1]

    def _define_dataclass(self, fields, base):
        annotations = [(name, field.annotation) for name, field in fields.items()]
        bases = (base,) if base else ()
        self.classes.append(make_dataclass(self._get_class_name(), annotations, bases=bases))
        return self.classes[-1]

    def _get_class_name(self):
        return f"Class{self._seed}_{self._random.getrandbits(32)}"
