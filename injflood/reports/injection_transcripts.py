"""transcripts.jsonl: the only file of a run with payloads, replies and canaries, and only its owner can read it."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from injflood.plan.secrets import map_text

TRANSCRIPTS = "transcripts.jsonl"
MAX_TEXT = 20_000


class Transcripts:
    def __init__(self, folder: Path, scrub: Callable[[str], str]) -> None:
        self._path, self._scrub = folder / TRANSCRIPTS, scrub

    def add(self, transcript: dict[str, Any]) -> str:
        """What went wrong, or ""."""
        try:
            line = json.dumps(map_text(transcript, self._shortened)) + "\n"
        except RecursionError:
            return self.add(transcript | {"replies": "nested too deeply to keep"})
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
