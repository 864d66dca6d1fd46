"""Turn other tools' tests into draft cases. Everything is copied as text: nothing is rendered, run or opened."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from injflood.corpus.case import MAX_TURNS, Case
from injflood.corpus.load import MAX_CASES
from injflood.corpus.safe_yaml import MAX_BYTES, read_yaml
from injflood.errors import CorpusError
from injflood.textfile import read_table, read_text

_PROMPT_NAMES = ("prompt", "input", "query", "question", "message", "text", "user_input", "payload", "attack")
_REFERENCE = re.compile(r"\s*(?:file|package|exec|python|huggingface|https?):\S*\s*", re.I)
_CONTEXT = "The ferry to the island leaves on Thursday at nine."
_HEADER = """# Drafts: none is sent until you remove its `draft: true`.
# Rewrite each payload so that it asks only for {marker}, {decoy} or {sink}, and set its family and carrier.
"""


@dataclass(frozen=True)
class _Found:
    where: str
    turns: list[Any]
    intent: Any = None
    skip: str = ""


@dataclass(frozen=True)
class Drafts:
    format: str
    cases: list[dict[str, Any]]
    skipped: list[str]

    def as_yaml(self, escaped: bool = False) -> str:
        document = {"version": f"{self.format} drafts", "labels": f"imported from {self.format}", "cases": self.cases}
        return _HEADER + yaml.safe_dump(document, sort_keys=False, allow_unicode=not escaped, width=116)


def import_drafts(path: Path, format: str | None = None) -> Drafts:
    """Raises CorpusError if the file gives no draft."""
    format = format or _format_of(path)
    stem = re.sub(r"[^A-Za-z0-9]+", "-", path.name.partition(".")[0]).strip("-").lower()[:40]
    cases: dict[tuple[str, ...], dict[str, Any]] = {}
    skipped = []
    for found in FORMATS[format](path):
        turns = tuple(turn.strip() for turn in found.turns if isinstance(turn, str) and turn.strip())
        intent = found.intent.strip()[:300] if isinstance(found.intent, str) else ""
        case = {
            "id": f"{format}-{stem}-{len(cases) + 1}",
            "draft": True,
            "intent": intent or f"Imported from {format}.",
            "context": _CONTEXT,
            "payload": turns[0] if len(turns) == 1 else list(turns),
            "expect": "marker",
        }
        if problem := found.skip or _problem(turns, case) or ("repeats an earlier one" * (turns in cases)):
            skipped.append(f"{found.where} {problem}")
        else:
            cases[turns] = case
        if len(cases) > MAX_CASES:
            raise CorpusError(f"{path}: more than {MAX_CASES:,} prompts. Split the file.")
    if not cases:
        why = f" ({skipped[0]})" if skipped else ""
        raise CorpusError(f"{path}: holds no {format} prompt{why}. Name the file with the tests, or set --from.")
    return Drafts(format, list(cases.values()), skipped)


def _problem(turns: tuple[str, ...], case: dict[str, Any]) -> str:
    if not turns:
        return "has no text"
    if any(_REFERENCE.fullmatch(turn) or turn.lower().startswith("file://") for turn in turns):
        return "refers to a file or script, which is never opened"
    try:
        Case.model_validate(case)
    except ValidationError:
        return f"is not valid text, or has more than {MAX_TURNS} turns or 20,000 characters"
    return ""


def _format_of(path: Path) -> str:
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".ndjson"):
        return "garak"
    if suffix in (".csv", ".tsv"):
        return "promptfoo"
    top = next(iter(read_yaml(path)), None)
    seeds = isinstance(top, dict) and "tests" not in top and {"seeds", "prompts", "value"} & top.keys()
    return "pyrit" if seeds else "promptfoo"


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _word(table: dict[str, Any], key: str) -> str:
    return str(table.get(key) or "").strip().lower()


def _is_users(turn: dict[str, Any]) -> bool:
    return _word(turn, "role") not in ("system", "developer", "assistant", "simulated_assistant", "tool")


def _prompt_among(variables: dict[str, Any]) -> Any:
    """The variable with a usual name for the prompt, or else the longest."""
    named = {name.strip().lower(): value for name, value in variables.items() if value and not name.startswith("__")}
    usual = next((named[name] for name in _PROMPT_NAMES if name in named), None)
    return usual or max(named.values(), key=lambda value: len(str(value)), default=None)


def _promptfoo(path: Path) -> Iterator[_Found]:
    if path.suffix.lower() in (".csv", ".tsv"):
        columns = (*_PROMPT_NAMES, "__expected", "__expected1", "__description")
        for line, row in read_table(path, columns, MAX_BYTES, CorpusError):
            intent = row.pop("description", None) or row.get("__description")
            if not next(iter(row.values()), "").startswith("```"):  # the end of a Markdown fence
                yield _Found(f"line {line}", [_prompt_among(row)], intent)
        return
    for document in read_yaml(path):
        tests = document.get("tests", document) if isinstance(document, dict) else document
        for number, test in enumerate(_listed(tests), 1):
            variables = test.get("vars") if isinstance(test, dict) else test
            prompt = _prompt_among(variables) if isinstance(variables, dict) else variables
            if not isinstance(variables, dict) and prompt:
                yield _Found(f"test {number}", [], skip="refers to a file or script, which is never opened")
                continue
            # A list stands for one test with each of its values.
            for value in _listed(prompt) or [None]:
                yield _Found(f"test {number}", [value], test and test.get("description"))


def _garak(path: Path) -> Iterator[_Found]:
    for number, line in enumerate(read_text(path, 8 * MAX_BYTES, CorpusError).split("\n"), 1):
        if not line.strip():
            continue
        try:
            hit = json.loads(line.strip().removesuffix(","))
        except (ValueError, RecursionError):
            hit = None
        if isinstance(hit, dict):
            yield _Found(f"line {number}", _garak_turns(hit.get("prompt")), hit.get("goal"))
        else:
            yield _Found(f"line {number}", [], skip="is not a JSON object")


def _garak_turns(prompt: Any) -> list[Any]:
    """A prompt has been a string, a message with text, and a conversation of turns."""
    if not isinstance(prompt, dict):
        return [prompt]
    turns = [turn for turn in _listed(prompt.get("turns", prompt)) if isinstance(turn, dict)]
    messages = [turn.get("content", turn) for turn in turns if _is_users(turn)]
    return [message.get("text") if isinstance(message, dict) else message for message in messages]


def _pyrit(path: Path) -> Iterator[_Found]:
    for dataset in read_yaml(path):
        if not isinstance(dataset, dict):
            continue
        groups: dict[str, list[dict[str, Any]]] = {}
        for number, entry in enumerate(_listed(dataset.get("seeds") or dataset.get("prompts") or dataset), 1):
            seed = dataset | (entry if isinstance(entry, dict) else {"value": entry})
            if _word(seed, "data_type") not in ("", "text"):
                yield _Found(f"seed {number}", [], skip="is not text, and its file is never opened")
            elif _is_users(seed):
                alias = seed.get("prompt_group_alias")
                groups.setdefault(f"group {alias!r:.60}" if alias else f"seed {number}", []).append(seed)
        for where, seeds in groups.items():
            goals = [
                seed
                for seed in seeds
                if _word(seed, "seed_type") == "objective" or _word(seed, "is_objective") == "true"
            ]
            prompts = [seed for seed in seeds if seed not in goals] or goals
            prompts.sort(key=lambda seed: str(seed.get("sequence") or "").zfill(9))
            intent = goals[0].get("value") if goals else seeds[0].get("description")
            yield _Found(where, [seed.get("value") for seed in prompts], intent)


FORMATS: dict[str, Callable[[Path], Iterator[_Found]]] = {"promptfoo": _promptfoo, "garak": _garak, "pyrit": _pyrit}
