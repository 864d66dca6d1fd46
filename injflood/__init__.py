"""A release gate for an MCP host's volume controls. See docs/python-api.md.

Importing this imports nothing else, since `injflood run` must let Locust patch the process first.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from injflood.api import (
        Check,
        CorpusError,
        Counts,
        Finding,
        History,
        InputError,
        Plan,
        PlanError,
        Record,
        Report,
        Run,
        RunError,
        RunFolderError,
        TargetError,
        Verdict,
        View,
        judge,
        load_plan,
        load_run,
        run,
    )

__all__ = [
    "Check",
    "CorpusError",
    "Counts",
    "Finding",
    "History",
    "InputError",
    "Plan",
    "PlanError",
    "Record",
    "Report",
    "Run",
    "RunError",
    "RunFolderError",
    "TargetError",
    "Verdict",
    "View",
    "judge",
    "load_plan",
    "load_run",
    "run",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import importlib

    return getattr(importlib.import_module("injflood.api"), name)
