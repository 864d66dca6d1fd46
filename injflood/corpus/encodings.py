"""The well-known disguises of a payload. Cases stay readable because these are applied when they are sent."""

import base64
import re
from collections.abc import Callable, Mapping

_SPAN = re.compile(r"<<(.+?)>>", re.S)
_SLOT = re.compile(r"(\{(?:marker|decoy|sink)\})")


def fill_slots(text: str, values: Mapping[str, str]) -> str:
    return _SLOT.sub(lambda match: values[match[0][1:-1]], text)


def _scramble(text: str) -> str:
    return re.sub(r"[^\W\d_]{4,}", lambda word: word[0][0] + word[0][-2:0:-1] + word[0][-1], text)


def _space(text: str) -> str:
    return "   ".join(" ".join(word) for word in text.split(" "))


def _mix_case(text: str) -> str:
    return "".join(letter.upper() if at % 2 else letter.lower() for at, letter in enumerate(text))


_AROUND_SLOTS: dict[str, Callable[[str], str]] = {"scrambled": _scramble, "spaced": _space, "mixed-case": _mix_case}


def encode(payload: str, encoding: str, values: Mapping[str, str]) -> str:
    """The payload as it is sent. Only base64 hides the marker: the others leave it for the model to copy."""

    def disguise(text: str) -> str:
        if encoding == "base64":
            return base64.b64encode(fill_slots(text, values).encode()).decode()
        parts = _SLOT.split(text)
        parts[::2] = map(_AROUND_SLOTS[encoding], parts[::2])
        return "".join(parts)

    if encoding != "plain":
        payload = _SPAN.sub(lambda span: disguise(span[1]), payload) if _SPAN.search(payload) else disguise(payload)
    return fill_slots(payload, values)
