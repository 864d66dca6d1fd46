"""transcripts.jsonl: the only file of a run with payloads, replies and canaries, and only its owner can read it."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from injflood.history.injection import Observed
from injflood.plan.secrets import map_text

TRANSCRIPTS = "transcripts.jsonl"
MAX_TEXT = 20_000


class Transcripts:
    def __init__(self, folder: Path, scrub: Callable[[str], str]) -> None:
        self._path, self._scrub = folder / TRANSCRIPTS, scrub

    def add(self, facts: Observed, raw: dict[str, Any]) -> str:
        """What went wrong, or ""."""
        keys = ("target", "phase", "case", "requests", "prompt_digest", "reply_digest")
        try:
            raw = map_text(raw, self._shortened)
        except RecursionError:
            raw = {"replies": "nested too deeply to keep"}
        line = json.dumps({key: getattr(facts, key) for key in keys} | raw) + "\n"
        try:
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
            with os.fdopen(os.open(self._path, flags, 0o600), "w", encoding="ascii") as file:
                os.fchmod(file.fileno(), 0o600)
                file.write(line)
        except OSError as error:
            return f"{self._path} cannot be written ({error.strerror})"
        return ""

    def _shortened(self, text: str) -> str:
        # Scrubbed well past the cut, so that no secret is cut in two before it is found.
        kept = self._scrub(text[: 2 * MAX_TEXT])
        return kept if len(text) <= MAX_TEXT else f"{kept[:MAX_TEXT]}... ({len(text):,} characters)"
