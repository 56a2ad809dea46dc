"""The `__sagas__` key, which stores in a value's JSON what pydantic's JSON omits.

This is a stored format. The key's value is an object with these optional members:

- `unset`: the fields of a model that are not in `model_fields_set`. Their values stay in the JSON.
- `class`: `module:name` of a model or a dataclass that the annotation does not determine. `null`
  stands for the annotated class. The object is validated as that class before its parent is.
- `class` and `value`: a scalar that replaces the object, such as an infinite float in a model.
"""

import math
import sys
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic_core import PydanticSerializationError, from_json, to_json, to_jsonable_python

from sagas.definitions.values.comparison import METADATA_KEY
from sagas.definitions.values.shapes import (
    SCALAR_CLASSES,
    SEQUENCE_CLASSES,
    SET_CLASSES,
    UNTYPED_SHAPE,
    Shape,
    get_class_adapter,
    get_origin_class,
    is_record_class,
)

type Tree = Any
"""Parsed JSON."""

METADATA_PREFIX = f'"{METADATA_KEY}":'.encode()
_TAGGED_SCALAR_CLASSES = {*SCALAR_CLASSES.values()} - {bool, int, float, str}


class MetadataError(ValueError):
    """The metadata is malformed, or names a class that is not loaded or not allowed."""


def dump_tree(adapter: TypeAdapter[Any], value: object) -> Tree:
    """Return the parsed JSON of `value`. If it has bytes that are not UTF-8, they are base64."""
    try:
        return from_json(adapter.dump_json(value, by_alias=False, round_trip=True, warnings=False))
    except PydanticSerializationError:
        data = adapter.dump_python(value, by_alias=False, round_trip=True, warnings=False)
        return to_jsonable_python(data, bytes_mode="base64", inf_nan_mode="strings")


def get_unset_fields(value: Any) -> list[str]:
    set_fields = getattr(value, "__pydantic_fields_set__", None)
    if set_fields is None:
        return []
    fields = type(value).__pydantic_fields__
    return (
        [] if fields.keys() <= set_fields else [name for name in fields if name not in set_fields]
    )


def add_metadata(value: Any, tree: Tree, shape: Shape, *, names_classes: bool) -> Tree:
    """Return a copy of `tree`, the parsed JSON of `value`, with metadata.

    Without `names_classes`, only unset fields are added.
    """
    if shape.is_simple and not names_classes:
        return tree
    if shape.is_untyped_value(value):
        return _convert_untyped(value, tree)
    if is_record_class(type(value)):
        return _add_record_metadata(value, tree, shape, names_classes)
    if _has_same_values(value, tree):
        return {
            key: add_metadata(item, child, shape.get_value_shape(key), names_classes=names_classes)
            for key, item, child in _pair_values(value, tree)
        }
    if _has_same_items(value, tree):
        return [
            add_metadata(item, child, shape.get_item_shape(index), names_classes=names_classes)
            for index, (item, child) in enumerate(zip(value, tree, strict=True))
        ]
    cls = type(value)
    is_ambiguous = len(shape.classes) > 1 and (
        cls in _TAGGED_SCALAR_CLASSES or issubclass(cls, Enum)
    )
    needs_class = is_ambiguous or cls is bytes or _is_non_finite(value)
    if names_classes and needs_class and cls in shape.classes and not shape.has_serializer:
        return _tag_scalar(value)
    return tree


def deserialize_tree(adapter: TypeAdapter[Any], tree: Tree, shape: Shape) -> Any:
    """Return the value of `tree`, which has metadata.

    Raises:
        ValidationError: `tree` does not match the annotation.
        MetadataError: The metadata cannot be applied.
    """
    decoder = _Decoder()
    data = decoder.decode_tree(tree, shape)
    if decoder.has_instances:
        value = adapter.validator.validate_python(data, strict=False, by_name=True)
    else:
        value = adapter.validator.validate_json(to_json(data), by_name=True)
    _restore_unset_fields(value, tree)
    return value


def replace_aliases(tree: Tree, shape: Shape) -> Tree:
    """Return a copy of `tree` with a field name in place of each serialization alias."""
    if shape.is_simple or shape.is_untyped or not isinstance(tree, list | dict):
        return tree
    for record in map(shape.get_record, shape.record_classes):
        names = record.names_by_serialization_alias
        if record.is_root_model:
            return replace_aliases(tree, record.fields["root"])
        if isinstance(tree, dict) and tree.keys() == names.keys():
            return {
                names[key]: replace_aliases(child, record.fields.get(names[key], UNTYPED_SHAPE))
                for key, child in tree.items()
            }
    if isinstance(tree, list):
        return [
            replace_aliases(child, shape.get_item_shape(index)) for index, child in enumerate(tree)
        ]
    return {key: replace_aliases(child, shape.get_value_shape(key)) for key, child in tree.items()}


def _add_record_metadata(value: Any, tree: Tree, shape: Shape, names_classes: bool) -> Tree:
    cls: type = type(value)
    metadata: dict[str, Any] = {}
    record = shape.get_record(cls)
    if record.is_root_model:
        return add_metadata(value.root, tree, record.fields["root"], names_classes=names_classes)
    unset_fields = get_unset_fields(value)
    if names_classes:
        is_annotated = get_origin_class(cls) in map(get_origin_class, shape.record_classes)
        if not is_annotated:
            tree = dump_tree(get_class_adapter(cls), value)
        if not is_annotated or len(shape.classes) > 1:
            metadata["class"] = _get_class_path(cls)
        elif unset_fields:
            metadata["class"] = None
    if not isinstance(tree, dict):
        return tree
    if unset_fields:
        metadata["unset"] = unset_fields
    extra_fields = getattr(value, "__pydantic_extra__", None) or {}
    tree = dict(tree)
    for name, child in () if record.is_flat and not names_classes else tree.items():
        if field_shape := record.fields.get(name):
            item = getattr(value, name)
            tree[name] = add_metadata(item, child, field_shape, names_classes=names_classes)
        elif name in extra_fields:
            tree[name] = _convert_untyped(extra_fields[name], child)
    return {**tree, METADATA_KEY: metadata} if metadata else tree


def _convert_untyped(value: Any, tree: Tree, *, is_converted: bool = False) -> Tree:
    """Return the JSON form that the SDK's pydantic converter gives `value`, with sets sorted.

    The order of a set differs between processes, and cannot be ignored once the set is a list.
    `is_converted` says that `tree` already has the converter's form.
    """
    if isinstance(value, Iterator) or (type(value) in (str, dict, list) and value == tree):
        return tree
    if _has_same_values(value, tree):
        return {
            key: _convert_untyped(item, child, is_converted=is_converted)
            for key, item, child in _pair_values(value, tree)
        }
    if _has_same_items(value, tree):
        items = [
            _convert_untyped(item, child, is_converted=is_converted)
            for item, child in zip(value, tree, strict=True)
        ]
        return sorted(items, key=to_json) if isinstance(value, SET_CLASSES) else items
    if not is_converted:
        tree = from_json(to_json(value))
    if is_record_class(type(value)) and isinstance(tree, dict):
        fields = getattr(type(value), "__pydantic_fields__", {})
        names = {field.serialization_alias or name: name for name, field in fields.items()}
        return {
            key: _convert_untyped(
                getattr(value, names.get(key) or key, None), child, is_converted=True
            )
            for key, child in tree.items()
        }
    return _tag_scalar(tree) if _is_non_finite(tree) else tree


def _tag_scalar(value: object) -> Tree:
    cls: type = type(value)
    tree = dump_tree(get_class_adapter(cls), value)
    return {METADATA_KEY: {"class": _get_class_path(cls), "value": tree}}


class _Decoder:
    """Removes metadata from a tree, and replaces each object that names a class by an instance."""

    def __init__(self) -> None:
        self.has_instances = False

    def decode_tree(self, tree: Tree, shape: Shape) -> Any:
        if not isinstance(tree, list | dict):
            return tree
        classes = shape.record_classes
        if len(classes) == 1 and (record := shape.get_record(classes[0])).is_root_model:
            return self.decode_tree(tree, record.fields["root"])
        if isinstance(tree, list):
            return [
                self.decode_tree(child, shape.get_item_shape(index))
                for index, child in enumerate(tree)
            ]
        metadata = _get_metadata(tree)
        if "value" in metadata:
            return self._decode_scalar(metadata, shape)
        cls = _find_class(metadata["class"], shape) if "class" in metadata else None
        # Without a class in the metadata, the tree has only unset fields to remove.
        record_class = cls or (classes[0] if len(shape.classes) == 1 and classes else None)
        fields = shape.get_record(record_class).fields if record_class else {}
        data = {
            key: self.decode_tree(child, fields.get(key) or shape.get_value_shape(key))
            for key, child in tree.items()
            if key != METADATA_KEY
        }
        if cls is None:
            return data
        self.has_instances = True
        for name in metadata.get("unset", ()):
            # pydantic does not validate a default, so it may be invalid, as in `name: str = None`.
            field = getattr(cls, "__pydantic_fields__", {}).get(name)
            item = data.get(name)
            if field and type(item) is type(field.default) and item == field.default:
                data.pop(name, None)
        value = get_class_adapter(cls).validator.validate_python(data, strict=False, by_name=True)
        _restore_unset_fields(value, tree)
        return value

    def _decode_scalar(self, metadata: dict[str, Any], shape: Shape) -> Any:
        if metadata.get("class") == _get_class_path(float):
            return get_class_adapter(float).validator.validate_python(metadata["value"])
        cls = _find_class(metadata.get("class"), shape)
        if cls is None:
            return metadata["value"]
        self.has_instances = True
        return get_class_adapter(cls).validator.validate_json(to_json(metadata["value"]))


def _restore_unset_fields(value: Any, tree: Tree) -> None:
    if not isinstance(tree, list | dict):
        return
    if getattr(value, "__pydantic_root_model__", False):
        _restore_unset_fields(value.root, tree)
    elif is_record_class(type(value)) and isinstance(tree, dict):
        if isinstance(value, BaseModel):
            value.model_fields_set.difference_update(_get_metadata(tree).get("unset", ()))
        for name, child in tree.items():
            if isinstance(child, list | dict) and name != METADATA_KEY:
                _restore_unset_fields(getattr(value, name, None), child)
    elif isinstance(tree, dict) and _has_same_values(value, tree):
        for _, item, child in _pair_values(value, tree):
            _restore_unset_fields(item, child)
    elif isinstance(value, SEQUENCE_CLASSES) and _has_same_items(value, tree):
        for item, child in zip(value, tree, strict=True):
            _restore_unset_fields(item, child)


def _get_metadata(tree: dict[str, Tree]) -> dict[str, Any]:
    metadata: dict[str, Any] = tree.get(METADATA_KEY, {})
    unset_fields = metadata.get("unset", []) if isinstance(metadata, dict) else None
    if not (isinstance(unset_fields, list) and all(type(name) is str for name in unset_fields)):
        raise MetadataError(f"the key {METADATA_KEY} is reserved; rename it")
    return metadata


def _find_class(path: object, shape: Shape) -> type | None:
    """Search the annotated classes and their loaded subclasses. A payload never causes an import.

    Return `None` if the position is untyped, or is annotated with no record class.
    """
    if path is None:
        return next(iter(shape.record_classes), None)
    candidates = list(shape.classes)
    for cls in candidates:
        candidates += type.__subclasses__(cls) if is_record_class(cls) else ()
    # The name alone matches if the class has moved, or its module is `__main__` in one process.
    name = str(path).rpartition(":")[2]
    matches = [cls for cls in candidates if _get_class_path(cls) == path] or [
        cls for cls in candidates if cls.__qualname__ == name
    ]
    if matches:
        # Temporal's sandbox defines a class again for each run, in that run's `sys.modules`.
        return max(reversed(matches), key=lambda cls: (cls in shape.classes, _is_current(cls)))
    if shape.is_untyped or not shape.record_classes:
        return None
    raise MetadataError(
        f"its class {path!s:.200} is not the annotated class or a loaded subclass of it; import "
        "that class at the top of the module that has the annotation"
    )


def _is_current(cls: type) -> bool:
    return getattr(sys.modules.get(cls.__module__), cls.__qualname__, None) is cls


def _get_class_path(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _is_non_finite(value: object) -> bool:
    return type(value) is float and not math.isfinite(value)


def _has_same_values(value: object, tree: Tree) -> bool:
    return isinstance(tree, dict) and isinstance(value, Mapping) and len(value) == len(tree)


def _has_same_items(value: object, tree: Tree) -> bool:
    is_list = isinstance(tree, list)
    return (
        is_list and isinstance(value, (*SEQUENCE_CLASSES, *SET_CLASSES)) and len(value) == len(tree)
    )


def _pair_values(
    value: Mapping[Any, Any], tree: dict[str, Tree]
) -> Iterator[tuple[str, Any, Tree]]:
    """Yield each key of `tree` with both values. Keys that became strings are paired in order."""
    value_keys = tree if value.keys() == tree.keys() else value
    for value_key, (key, child) in zip(value_keys, tree.items(), strict=True):
        yield key, value[value_key], child
