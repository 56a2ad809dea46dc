"""What an annotation accepts at each position of a value, read from pydantic's core schema."""

from collections import Counter, OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cached_property, lru_cache
from itertools import combinations, count
from typing import Any, TypeAliasType
from uuid import UUID

from pydantic import BaseModel, ConfigDict, TypeAdapter

type Schema = Mapping[str, Any]

LOSSLESS = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="strings")
SCALAR_CLASSES: dict[str, type] = {
    cls.__name__.lower(): cls
    for cls in (bool, int, float, str, bytes, Decimal, UUID, date, time, datetime, timedelta)
}
"""By the `type` of their core schema."""
SEQUENCE_CLASSES = (list, tuple, deque)
SET_CLASSES = (set, frozenset)

_COLLECTION_CLASSES = {cls.__name__: cls for cls in (*SEQUENCE_CLASSES, *SET_CLASSES)}
_MAPPING_CLASSES = {"dict": dict, "ordered-dict": OrderedDict, "counter": Counter}
_CLASSES = SCALAR_CLASSES | _COLLECTION_CLASSES | _MAPPING_CLASSES | {"typed-dict": dict}
_WRAPPER_KEYS = ("schema", "json_schema", "lax_schema")
_LOSSLESS_TYPES = {"bool", "int", "float", "str", "bytes", "uuid", "list", "dict"}
_UNCONSTRAINED_KEYS = {"type", "ref", "metadata", "items_schema", "keys_schema", "values_schema"}
_MODEL_METACLASS: type = type(BaseModel)
_ANY: Schema = {"type": "any"}

_alias_numbers = count()


def build_type_adapter(annotation: Any, config: ConfigDict | None) -> TypeAdapter[Any]:
    """Return an adapter for `annotation` with `config`, also for a model or a dataclass."""
    # pydantic refuses a config for a bare model or dataclass, but accepts one for an alias of it.
    # It leaves the alias's name and address in a recursive model's schema, and addresses are
    # reused, so each alias needs its own name.
    alias: Any = TypeAliasType(f"Value{next(_alias_numbers)}", annotation)
    return TypeAdapter(alias, config=config)


@lru_cache(maxsize=1024)
def get_class_adapter(cls: type) -> TypeAdapter[Any]:
    return build_type_adapter(cls, LOSSLESS)


def is_record_class(cls: type) -> bool:
    """Return whether `cls` is a pydantic model or a dataclass."""
    return isinstance(cls, _MODEL_METACLASS) or hasattr(cls, "__dataclass_fields__")


def get_origin_class(cls: type) -> type:
    """Return `Box` for the generic model `Box[int]`, which pydantic treats as the same class."""
    return getattr(cls, "__pydantic_generic_metadata__", {}).get("origin") or cls


@dataclass(frozen=True, slots=True)
class Record:
    """The schema of a model or a dataclass."""

    fields: dict[str, Shape]
    optional_names: set[str]
    names_by_key: dict[str, str | None]
    """The field that each input key sets. `None` for a key that sets no field directly."""
    names_by_serialization_alias: dict[str, str]
    accepts_any_key: bool
    """Whether its `extra` setting, a validator or its `__init__` handles other keys."""
    has_input_validator: bool
    is_root_model: bool
    stores_fields_in_dict: bool = False
    is_flat: bool = False
    """Whether `==` on the `__dict__` of two instances detects every difference in their fields."""


class Shape:
    """The alternatives that an annotation allows at one position of a value.

    Args:
        schemas: The core schema of each alternative.
        definitions: The targets of schema references, shared by the shapes of one annotation.
    """

    def __init__(self, schemas: Iterable[Schema], definitions: dict[str, Schema]) -> None:
        self._definitions = definitions
        self._children: dict[tuple[str, object], Shape] = {}
        self._records: dict[type, Record] = {}
        self.nodes: list[Schema] = []
        """The alternatives other than `None`, without unions, defaults and validators."""
        self.has_validator = self.has_input_validator = self.has_serializer = False
        self.is_nullable = self._is_discriminated = self._is_reference = False
        for schema in schemas:
            self._add_schema(schema)
        self.types = {node["type"] for node in self.nodes}
        self.is_custom = self.has_validator or self.has_serializer
        self.is_untyped = "any" in self.types and not self.is_custom
        classes = (_CLASSES.get(node["type"]) or node.get("cls") for node in self.nodes)
        literals = (value for node in self.nodes for value in node.get("expected", ()))
        self.classes: tuple[type, ...] = tuple(
            cls for cls in dict.fromkeys([*classes, *map(type, literals)]) if isinstance(cls, type)
        )
        self.record_classes = tuple(filter(is_record_class, self.classes))

    @cached_property
    def is_simple(self) -> bool:
        """Whether `==` detects every difference: one scalar class, or collections of one."""
        if self.is_custom or self._is_reference or len(self.nodes) > 1:
            return False
        if self.types & _MAPPING_CLASSES.keys():
            return self.key_shape.is_simple and self.get_value_shape("").is_simple
        if self.types & _COLLECTION_CLASSES.keys():
            item_count = len(self.nodes[0].get("items_schema", ())) if "tuple" in self.types else 1
            return all(self.get_item_shape(index).is_simple for index in range(item_count))
        return len(self.classes) <= 1 and self.types <= {*SCALAR_CLASSES, "enum", "literal"}

    @cached_property
    def is_plain_data(self) -> bool:
        """Whether the shape is simple or untyped, or is a list or a dict of untyped values."""
        if self.is_simple or self.is_custom or len(self.nodes) > 1:
            return self.is_simple
        if self.types == {"dict"}:
            has_plain_keys = self.key_shape.is_simple or self.key_shape.types == {"any"}
            return has_plain_keys and self.get_value_shape("").types == {"any"}
        return self.is_untyped or (
            self.types == {"list"} and self.get_item_shape(0).types == {"any"}
        )

    @cached_property
    def is_lossless(self) -> bool:
        """Whether every valid value survives a JSON round trip under `LOSSLESS`."""
        if not (self.is_simple and self.types <= _LOSSLESS_TYPES):
            return False
        if any(node.keys() - _UNCONSTRAINED_KEYS for node in self.nodes):
            return False
        if "dict" in self.types:
            keys = self.key_shape
            has_text_keys = keys.types == {"str"} and not keys.is_nullable
            return has_text_keys and self.get_value_shape("").is_lossless
        return "list" not in self.types or self.get_item_shape(0).is_lossless

    @cached_property
    def key_shape(self) -> Shape:
        nodes = [node for node in self.nodes if node["type"] in _MAPPING_CLASSES]
        return Shape([node.get("keys_schema", _ANY) for node in nodes], self._definitions)

    @cached_property
    def ambiguous_classes(self) -> set[type]:
        """The record classes whose JSON is also valid for another alternative."""
        return {cls for pair in self.find_ambiguous_pairs() for cls in pair}

    def is_untyped_value(self, value: object) -> bool:
        """Return whether only an `Any` alternative accepts `value`."""
        return self.is_untyped and not isinstance(value, self.classes)

    def get_item_shape(self, index: int) -> Shape:
        """Return the shape of item `index` of a sequence or a set."""
        index = min(index, self._max_item_index)
        if ("item", index) not in self._children:
            schemas = [schema for node in self.nodes for schema in _get_item_schemas(node, index)]
            self._children["item", index] = Shape(schemas, self._definitions)
        return self._children["item", index]

    def get_value_shape(self, key: object) -> Shape:
        """Return the shape of the value of `key` in a mapping."""
        key = key if key in self.typed_dict_keys else None
        if ("value", key) not in self._children:
            schemas = [schema for node in self.nodes for schema in _get_value_schemas(node, key)]
            self._children["value", key] = Shape(schemas, self._definitions)
        return self._children["value", key]

    def get_record(self, cls: type) -> Record:
        """Return the schema of `cls`, which may be a subclass of one of `record_classes`."""
        if cls not in self._records:
            origin = get_origin_class(cls)
            nodes = [node for node in self.nodes if node.get("cls") is cls] or [
                node
                for node in self.nodes
                if "cls" in node and get_origin_class(node["cls"]) is origin
            ]
            if not nodes:
                return _get_class_record(cls)
            self._records[cls] = self._build_record(cls, nodes[0])
        return self._records[cls]

    def find_ambiguous_pairs(self, *, includes_subsets: bool = False) -> list[tuple[type, type]]:
        """Return the pairs of `record_classes` that have the same fields.

        With `includes_subsets`, the first class may also have additional fields with defaults.
        """
        pairs = []
        for first_class, second_class in combinations(self.record_classes, 2):
            first, second = self.get_record(first_class), self.get_record(second_class)
            allowed_names = first.optional_names if includes_subsets else set()
            if first.fields.keys() - second.fields.keys() <= allowed_names and all(
                name in first.fields and first.fields[name].nodes == shape.nodes
                for name, shape in second.fields.items()
            ):
                pairs.append((first_class, second_class))
        return [] if self.has_input_validator or self._is_discriminated else pairs

    def iterate_unions(self, schema: object) -> Iterator[Shape]:
        """Yield the shape of each union without a discriminator in `schema`, at any depth."""
        if isinstance(schema, dict):
            if schema.get("type") == "union" and "choices" in schema:
                yield Shape([schema], self._definitions)
            schema = list(schema.values())
        for child in schema if isinstance(schema, list | tuple) else ():
            yield from self.iterate_unions(child)

    @cached_property
    def _max_item_index(self) -> int:
        tuples = [node for node in self.nodes if node["type"] in ("tuple", "named-tuple")]
        return max(
            (len(node.get("items_schema") or node.get("fields", ())) for node in tuples), default=0
        )

    @cached_property
    def typed_dict_keys(self) -> dict[str, None]:
        nodes = [node for node in self.nodes if node["type"] == "typed-dict"]
        return dict.fromkeys(key for node in nodes for key in node["fields"])

    def _add_schema(self, schema: Schema) -> None:
        schema_type: str = schema["type"]
        # pydantic has its own serializer for `Sequence`, which does not change the items.
        self.has_serializer |= "serialization" in schema and schema_type != "json-or-python"
        if schema_type.startswith("function-"):
            self.has_validator = True
            self.has_input_validator |= schema_type != "function-after"
        self.is_nullable |= schema_type in ("nullable", "none")
        self._is_discriminated |= schema_type == "tagged-union"
        self._definitions.update((item["ref"], item) for item in schema.get("definitions", ()))
        wrapped = [schema[key] for key in _WRAPPER_KEYS if key in schema]
        if schema_type == "definition-ref":
            target = self._definitions[schema["schema_ref"]]
            # The target may be a recursive alias, whose nested shapes never end.
            self._is_reference |= target["type"] not in (*SCALAR_CLASSES, "enum")
            self._add_schema(target)
        elif choices := schema.get("choices"):
            for choice in choices.values() if isinstance(choices, dict) else choices:
                self._add_schema(choice[0] if isinstance(choice, tuple) else choice)
        elif wrapped and schema_type not in ("model", "dataclass"):
            self._add_schema(wrapped[0])
        elif schema_type != "none":
            self.nodes.append(schema)

    def _build_record(self, cls: type, node: Schema) -> Record:
        is_root_model = bool(node.get("root_model"))
        contents = Shape([node.get("schema", _ANY)], self._definitions)
        if is_root_model:
            return Record({"root": contents}, set(), {}, {}, True, False, is_root_model)
        body = contents.nodes[0]
        fields = body.get("fields", {})
        if isinstance(fields, list):
            fields = {field["name"]: field for field in fields}
        names_by_key: dict[str, str | None] = dict.fromkeys(
            field.get("alias") or field["property_name"]
            for field in body.get("computed_fields", ())
        )
        for name, field in fields.items():
            alias = field.get("validation_alias", name)
            paths: Any = [[alias]] if isinstance(alias, str) else alias
            for path in paths if isinstance(paths[0], list) else [paths]:
                names_by_key[path[0]] = name if len(path) == 1 else None
        has_input_validator = contents.has_input_validator or bool(node.get("custom_init"))
        config = getattr(cls, "model_config", None) or getattr(cls, "__pydantic_config__", {})
        shapes = {
            name: Shape([field["schema"]], self._definitions)
            for name, field in fields.items()
            # A dataclass field that is private and is not a parameter is a private attribute.
            if not field.get("init_only") and (field.get("init", True) or name[0] != "_")
        }
        has_other_storage = config.get("extra") == "allow" or (
            is_dataclass(cls) and any(vars(base).get("__slots__") for base in cls.__mro__)
        )
        return Record(
            shapes,
            {name for name, field in fields.items() if field["schema"]["type"] == "default"},
            {name: name for name in fields} | names_by_key,
            {field.get("serialization_alias", name): name for name, field in fields.items()},
            has_input_validator or bool(config.get("extra")),
            has_input_validator,
            is_root_model,
            not has_other_storage,
            bool(shapes)
            and not has_other_storage
            and all(shape.is_simple for shape in shapes.values()),
        )


def build_shape(adapter: TypeAdapter[Any]) -> Shape:
    return Shape([adapter.core_schema], {})


@lru_cache(maxsize=1024)
def _get_class_record(cls: type) -> Record:
    shape = build_shape(get_class_adapter(cls))
    return shape._build_record(cls, shape.nodes[0] if shape.nodes else _ANY)


def _get_item_schemas(node: Schema, index: int) -> list[Schema]:
    if node["type"] == "named-tuple":
        return [field["schema"] for field in node["fields"][index : index + 1]]
    if node["type"] == "tuple":
        start = min(index, node.get("variadic_item_index", index))
        return list(node["items_schema"][start : index + 1])
    is_collection = node["type"] in (*_COLLECTION_CLASSES, "any")
    return [node.get("items_schema", _ANY)] if is_collection else []


def _get_value_schemas(node: Schema, key: object) -> list[Schema]:
    if node["type"] == "typed-dict":
        if key in node["fields"]:
            return [node["fields"][key]["schema"]]
        return [node.get("extras_schema", _ANY)] if node.get("extra_behavior") == "allow" else []
    is_mapping = node["type"] in (*_MAPPING_CLASSES, "any")
    return [node.get("values_schema", _ANY)] if is_mapping else []


UNTYPED_SHAPE = Shape([_ANY], {})
