"""history.jsonl: a header line, then a line for each record, provider call and event, in order of arrival."""

import gc
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

import orjson
from pydantic import TypeAdapter

from injflood.errors import RunFolderError
from injflood.history.events import Event
from injflood.history.records import OUTCOMES, ProviderCall, Record, Row

FORMAT = 1
MAX_LINE_BYTES = 16 * 1024 * 1024
E = TypeVar("E", bound=Event)

_PROVIDER = "provider"
_LINE = orjson.OPT_APPEND_NEWLINE


@dataclass
class History:
    records: list[Record] = field(default_factory=list)
    provider_calls: list[ProviderCall] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    damaged_lines: list[int] = field(default_factory=list)
    """Lines that could not be read, such as the last one of a killed run."""

    def of(self, kind: type[E]) -> list[E]:
        return [event for event in self.events if isinstance(event, kind)]


def encode_header() -> bytes:
    header = {"format": FORMAT, "record": Record._fields, _PROVIDER: ProviderCall._fields}
    return orjson.dumps(header, option=_LINE)


def encode_records(rows: Iterable[Row]) -> bytes:
    """Rows must be plain tuples with every field."""
    dumps = orjson.dumps
    return b"\n".join([*map(dumps, rows), b""])


def encode_provider_calls(calls: Iterable[ProviderCall]) -> bytes:
    return encode_records((_PROVIDER, *call) for call in calls)


def encode_event(event: Event) -> bytes:
    return orjson.dumps({"event": type(event).__name__, **vars(event)}, option=_LINE)


def read_history(path: Path) -> History:
    """Everything that can be read. A damaged line is noted, not fatal."""
    history = History()
    collecting = gc.isenabled()
    gc.disable()  # a million tuples would be scanned again and again
    try:
        with path.open("rb") as file:
            _check_header(path, file.readline(MAX_LINE_BYTES))
            _read_lines(iter(lambda: file.readline(MAX_LINE_BYTES), b""), history)
    except OSError as error:
        raise RunFolderError(f"{path}: cannot be read ({error.strerror}). Give the folder of a run.") from None
    finally:
        if collecting:
            gc.enable()
    return history


def _check_header(path: Path, line: bytes) -> None:
    try:
        version = orjson.loads(line.removeprefix(b"\xef\xbb\xbf"))["format"]
    except (ValueError, TypeError, KeyError):
        raise RunFolderError(f"{path}: has no history header. Give the folder of a run.") from None
    if version != FORMAT:
        raise RunFolderError(f"{path}: has format {version!r:.20}, and this injflood reads {FORMAT}. Upgrade it.")


def _read_lines(lines: Iterable[bytes], history: History) -> None:
    share = {"": ""}.setdefault  # one object for each repeated string halves the memory
    outcomes = {outcome: outcome for outcome in OUTCOMES}
    shapes: set[tuple[type, ...]] = set()
    adapters: dict[str, TypeAdapter[Any]] = {}
    make, add, loads = tuple.__new__, history.records.append, orjson.loads
    for number, line in enumerate(lines, 2):
        try:
            row = loads(line)
            if type(row) is dict:
                kind = row.pop("event")
                if kind not in adapters:
                    adapters[kind] = TypeAdapter(Event.kinds[kind])
                history.events.append(adapters[kind].validate_python(row))
                continue
            shape = tuple(map(type, row))
            if shape not in shapes:
                _check_shape(row)
                shapes.add(shape)
            if shape[0] is str:
                history.provider_calls.append(make(ProviderCall, row[1:]))
                continue
            row[1:6] = map(share, row[1:6], row[1:6])
            row[9], row[10] = share(row[9], row[9]), share(row[10], row[10])
            row[15], row[16] = outcomes[row[15]], share(row[16], row[16])
            add(make(Record, row))
        except (ValueError, TypeError, KeyError, IndexError):
            if line.strip():
                history.damaged_lines.append(number)


def _check_shape(row: list[Any]) -> None:
    kind, values = (ProviderCall, row[1:]) if row[0] == _PROVIDER else (Record, row)
    for value, hint in zip(values, get_type_hints(kind).values(), strict=True):
        if not (isinstance(value, hint) or (type(value) is int and isinstance(0.0, hint))):
            raise TypeError(hint)
