"""The value types of a plan, and the base of its tables. They accept what people type."""

import math
import re
from typing import Annotated, Any, NamedTuple
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from injflood.textfile import did_you_mean

_SECONDS = {
    name: seconds
    for seconds, names in (
        (0.001, "ms msec millisecond milliseconds"),
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86400, "d day days"),
    )
    for name in names.split()
}
_AMOUNT = r"[0-9]{1,12}(?:\.[0-9]{1,9})?|\.[0-9]{1,9}"
_PART = re.compile(rf"({_AMOUNT})\s*([a-z]+)\s*")
_LONGEST = 366 * 86400
_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")


def parse_duration(value: object) -> float:
    """Seconds, from `60`, `"60"`, `"1m"`, `"1 minute"`, `"minute"` or `"1m 30s"`."""
    seconds = math.nan
    if isinstance(value, int | float) and not isinstance(value, bool):
        seconds = min(value, _LONGEST + 1)
    elif isinstance(value, str) and len(value) < 100:
        text = value.strip().lower()
        parts = _PART.findall(text)
        if re.fullmatch(_AMOUNT, text):
            seconds = float(text)
        elif text in _SECONDS:
            seconds = _SECONDS[text]
        elif parts and not _PART.sub("", text) and all(unit in _SECONDS for _, unit in parts):
            seconds = sum(float(amount) * _SECONDS[unit] for amount, unit in parts)
    if not 0 <= seconds <= _LONGEST:
        raise ValueError('is not a duration of at most a year. Write one like "500ms", "60s" or "5m".')
    return float(seconds)


def format_duration(seconds: float) -> str:
    """A duration as a plan would give it."""
    for unit, size in (("h", 3600), ("m", 60)):
        if seconds > 60 and seconds % size == 0:
            return f"{seconds / size:g}{unit}"
    return f"{round(seconds, 3 if seconds < 1 else 1):g}s"


def _whole(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a whole number.")
    if isinstance(value, str) and re.fullmatch(r"\d{1,3}([, ]\d{3})+", value.strip()):
        return re.sub("[, ]", "", value)
    return value


def parse_share(value: object) -> object:
    if isinstance(value, str) and re.fullmatch(rf"({_AMOUNT})\s*%", value.strip()):
        return float(value.strip()[:-1]) / 100
    return value


def _word(value: object) -> object:
    return re.sub(r"[\s_]+", "-", value.strip().lower()) if isinstance(value, str) else value


def _listed(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def _url(url: str) -> str:
    url = url.strip()
    if url.startswith(("${", "/", "{")):  # known only when the run starts
        return url
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and ("${" in url or parts.port != 0)
    except ValueError:
        valid = False
    if not valid or re.search(r"[\x00-\x20\x7f]", url):
        raise ValueError('is not an HTTP address. Write one like "http://127.0.0.1:8000/mcp".')
    return url


def _headers(headers: dict[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name):
            raise ValueError(f"has the header name {name!r}. Use letters, digits and hyphens.")
        if re.search(r"[\x00-\x08\x0a-\x1f\x7f]", value.strip()):
            raise ValueError(f"has a line break or control character in {name}. Remove it.")
        if name.lower() in ("user-agent", "x-injflood-run", "content-length", "transfer-encoding"):
            raise ValueError(f"sets {name}, which injflood sets itself. Remove it.")
    return {name: value.strip() for name, value in headers.items()}


class Address(NamedTuple):
    host: str
    port: int


def _address(value: object) -> object:
    if isinstance(value, list | tuple):
        return value
    match = re.fullmatch(r"(?:http://)?(?:\[?([\w.:-]*?)\]?:)?([0-9]{1,5})/?", str(value).strip())
    if not match or int(match[2]) > 65535:
        raise ValueError('is not an address to listen on. Write one like "127.0.0.1:9900".')
    return Address(match[1] or "127.0.0.1", int(match[2]))


Word = BeforeValidator(_word)
OneOrMany = BeforeValidator(_listed)
Seconds = Annotated[float, BeforeValidator(parse_duration)]
Duration = Annotated[float, Field(gt=0), BeforeValidator(parse_duration)]
Whole = Annotated[int, Field(ge=0, le=10**12), BeforeValidator(_whole)]
Count = Annotated[int, Field(ge=1, le=10**12), BeforeValidator(_whole)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_whole)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(parse_share)]
Url = Annotated[str, AfterValidator(_url)]
Headers = Annotated[dict[str, str], AfterValidator(_headers)]
Listen = Annotated[Address, BeforeValidator(_address)]


def key_spelling(key: str) -> str:
    return re.sub(r"[\s-]+", "_", key.strip().lower()).replace("authorized", "authorised")


class UnknownKeyError(ValueError):
    def __init__(self, key: str, known: list[str]) -> None:
        super().__init__(f"is not a key of this table. {did_you_mean(key, known)}")
        self.key = key


class Table(BaseModel):
    """A table of the plan. Keys ignore letter case and take hyphens for underscores."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, serialize_by_alias=True, defer_build=True
    )

    @classmethod
    def from_shorthand(cls, value: object) -> object:
        """The table that a plain value stands for."""
        return value

    @model_validator(mode="before")
    @classmethod
    def _spell_keys(cls, data: Any) -> Any:
        data = cls.from_shorthand(data)
        if not isinstance(data, dict):
            return data
        known = [field.alias or name for name, field in cls.model_fields.items()]
        spelled: dict[str, Any] = {}
        for key, value in data.items():
            name = key_spelling(str(key))
            if name not in known:
                raise UnknownKeyError(str(key), known)
            if name in spelled:
                raise ValueError(f"gives {name} twice. Remove one.")
            spelled[name] = value
        return spelled
