"""The JSON files that users keep: versioned, and checked against a TypedDict when they are read.

msgspec accepts a negative count and drops a field's description unless each carries a `msgspec.Meta`. That
would be a compiled dependency, named throughout the schemas, to replace two short functions.
"""

import functools
import json
import typing
from pathlib import Path

from onnxfuse._support.errors import InputError

_JSON_NAMES = {dict: "an object", list: "a list", str: "a string", int: "a count", bool: "true or false"}
_JSON_NAMES[float] = "a number, zero or more"

_SCHEMA_TYPES = {
    dict: "object",
    list: "array",
    str: "string",
    int: "integer",
    bool: "boolean",
    float: "number",
}
_fields_of = functools.cache(typing.get_type_hints)

_Content = typing.TypeVar("_Content")


def json_bytes(content: object) -> bytes:
    """ASCII with the keys in their own order, so equal runs give equal bytes."""
    return json.dumps(content, indent=2, allow_nan=False).encode("ascii") + b"\n"


def read_versioned(path: str | Path, schema: type[_Content], noun: str, latest_version: int) -> _Content:
    try:
        # Given bytes, json detects the BOM or UTF-16 that a Windows shell's redirection leaves.
        content = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a {noun}: it is not valid JSON ({error})") from error
    version = content.get("format_version") if isinstance(content, dict) else None
    if type(version) is not int or version < 1:
        raise InputError(f"{path} is not a {noun}: it has no valid format_version")
    if version > latest_version:
        raise InputError(
            f"{path} has {noun} format {version} and this onnxfuse reads up to {latest_version}: "
            "upgrade onnxfuse"
        )
    if flaw := first_flaw(content, schema, noun.split()[0]):
        raise InputError(f"{path} is a damaged {noun}: {flaw}")
    return typing.cast(_Content, content)


def first_flaw(value: object, annotation: typing.Any, place: str) -> str | None:
    """Say where `value` departs from its type in the schema. Unknown keys are allowed."""
    if annotation is object:
        return None
    is_record = typing.is_typeddict(annotation)
    expected = dict if is_record else typing.get_origin(annotation) or annotation
    has_type = type(value) is expected or (type(value), expected) == (int, float)
    if not has_type or (isinstance(value, int | float) and not 0 <= value < 2**128):
        return f"{place} is not {_JSON_NAMES[expected]}"
    parts: list[tuple[object, object, str]] = []
    if isinstance(value, dict) and is_record:
        for key, field in _fields_of(annotation).items():
            if key in value:
                parts.append((value[key], field, f"{place}.{key}"))
            elif key in annotation.__required_keys__:
                return f"{place}.{key} is missing"
    elif isinstance(value, dict):
        parts = [(item, typing.get_args(annotation)[1], f"{place}.{key}") for key, item in value.items()]
    elif isinstance(value, list):
        item_type = typing.get_args(annotation)[0]
        parts = [(item, item_type, f"{place}[{index}]") for index, item in enumerate(value)]
    return next((flaw for part in parts if (flaw := first_flaw(*part))), None)


def json_schema(annotation: typing.Any) -> dict[str, object]:
    """What `read_versioned` demands of a value of that type."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.NotRequired:
        return json_schema(arguments[0])
    if origin is typing.Annotated:
        return {"description": arguments[1], **json_schema(arguments[0])}
    if typing.is_typeddict(annotation):
        fields = annotation.__annotations__
        return {
            **({"description": annotation.__doc__} if annotation.__doc__ else {}),
            "type": "object",
            "required": [key for key in fields if key in annotation.__required_keys__],
            "properties": {key: json_schema(field) for key, field in fields.items()},
        }
    schema: dict[str, object] = {"type": _SCHEMA_TYPES[origin or annotation]}
    if origin is not None:
        schema["items" if origin is list else "additionalProperties"] = json_schema(arguments[-1])
    return schema | ({"minimum": 0} if annotation in (int, float) else {})
