"""Write parts of a plan. Whatever a target said stays inside a string or a one-line comment."""

import re
from collections.abc import Mapping
from typing import Any

import orjson

from injflood.plan import format_duration, parse_duration

_LONGEST_COMMENT = 200


def line(key: str, value: Any, note: str = "") -> str:
    return f"{_key(key)} = {literal(value)}" + (f"  {comment(note)}" if note else "")


def comment(text: str) -> str:
    return f"# {one_line(text)}"


def one_line(text: str) -> str:
    return "".join(char if char.isprintable() else "?" for char in " ".join(text.split())[:_LONGEST_COMMENT])


def literal(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(line(key, item) for key, item in value.items()) + " }" if value else "{}"
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, str):
        return '"' + "".join(map(_escaped, value)) + '"'
    return orjson.dumps(value).decode()


def duration(seconds: float) -> str:
    """As short as it can be written without changing it."""
    short = format_duration(seconds)
    return short if parse_duration(short) == seconds else f"{seconds:.3f}".rstrip("0") + "s"


def _key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else literal(key)


def _escaped(char: str) -> str:
    if char in '"\\':
        return f"\\{char}"
    if 0xD800 <= ord(char) <= 0xDFFF:
        return "?"
    return char if char.isprintable() else f"\\U{ord(char):08x}"
