"""A faster round trip for records, lists and dicts in which each position has one class.

It produces the same JSON as the general traversal, which handles every value that it declines.
"""

from dataclasses import dataclass, field
from typing import Any

from sagas.definitions.values.comparison import METADATA_KEY
from sagas.definitions.values.metadata import Tree, get_unset_fields
from sagas.definitions.values.shapes import Shape

_MAX_DEPTH = 16


class UnsupportedValueError(Exception):
    """The value or its JSON needs the general traversal."""


@dataclass(frozen=True, slots=True)
class Layout:
    """A position whose class is `cls`: a record class, or a list or a dict of `item`.

    Attributes:
        simple_names: The fields of a record for which `==` detects every difference.
        nested_fields: Its other fields.
    """

    cls: type[Any]
    item: Layout | None = None
    simple_names: tuple[str, ...] = ()
    nested_fields: dict[str, Layout] = field(default_factory=dict)

    def add_unset_fields(self, value: Any, received: Any, tree: Tree) -> int:
        """Add the metadata of `value` to its parsed JSON `tree`. Return the number of additions.

        Raises:
            UnsupportedValueError: `received`, the value of `tree`, may differ from `value`.
        """
        if not type(value) is type(received) is self.cls:
            if value is None and received is None:
                return 0
            raise UnsupportedValueError
        if self.item:
            if self.cls is list:
                return sum(map(self.item.add_unset_fields, value, received, tree, strict=True))
            if list(value) != list(received):
                raise UnsupportedValueError
            children = value.values(), received.values(), tree.values()
            return sum(map(self.item.add_unset_fields, *children, strict=True))
        sent_fields, received_fields, count = value.__dict__, received.__dict__, 0
        for name in self.simple_names:
            if sent_fields[name] != received_fields[name]:
                raise UnsupportedValueError
        for name, layout in self.nested_fields.items():
            count += layout.add_unset_fields(sent_fields[name], received_fields[name], tree[name])
        if unset_fields := get_unset_fields(value):
            tree[METADATA_KEY] = {"unset": unset_fields}
            count += 1
        return count

    def restore_unset_fields(self, value: Any, tree: Tree) -> int:
        """Apply the metadata in `tree` to `value`. Return the number of records that had any.

        Raises:
            UnsupportedValueError: The metadata is not only a list of unset fields.
        """
        if tree is None:
            return 0
        if self.item:
            children = (value, tree) if self.cls is list else (value.values(), tree.values())
            return sum(map(self.item.restore_unset_fields, *children, strict=True))
        count = 0
        for name, layout in self.nested_fields.items():
            count += layout.restore_unset_fields(value.__dict__[name], tree[name])
        if metadata := tree.get(METADATA_KEY):
            names = metadata["unset"]
            if len(metadata) > 1 or type(names) is not list or {*map(type, names)} != {str}:
                raise UnsupportedValueError
            value.__pydantic_fields_set__.difference_update(names)
            count += 1
        return count


def build_layout(shape: Shape, ancestors: tuple[type, ...] = ()) -> Layout | None:
    """Return `None` if `shape` has a union, `Any`, a validator, a serializer or a recursion."""
    if shape.is_custom or len(shape.nodes) != 1:
        return None
    if shape.record_classes:
        return _build_record_layout(shape, ancestors)
    cls: type
    if shape.types == {"list"}:
        cls, item_shape = list, shape.get_item_shape(0)
    elif shape.types == {"dict"} and shape.key_shape.is_simple:
        cls, item_shape = dict, shape.get_value_shape("")
    else:
        return None
    # A recursive alias repeats without a class.
    item = len(ancestors) < _MAX_DEPTH and build_layout(item_shape, (*ancestors, cls))
    return Layout(cls, item) if item else None


def _build_record_layout(shape: Shape, ancestors: tuple[type, ...]) -> Layout | None:
    cls = shape.record_classes[0]
    record = shape.get_record(cls)
    # Without an `extra` setting, validation ignores the metadata's key.
    if cls in ancestors or record.accepts_any_key or not record.stores_fields_in_dict:
        return None
    nested_fields = {}
    for name, field_shape in record.fields.items():
        if not field_shape.is_simple:
            if (layout := build_layout(field_shape, (*ancestors, cls))) is None:
                return None
            nested_fields[name] = layout
    simple_names = tuple(name for name in record.fields if name not in nested_fields)
    return Layout(cls, None, simple_names, nested_fields)
