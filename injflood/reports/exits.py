"""How a command ends: its exit code, and its last word when that is an error."""

import sys
import traceback

from injflood.errors import InputError

BAD_INPUT = 2
INCONCLUSIVE = 3
OWN_ERROR = 4
EXIT_CODES = {"pass": 0, "fail": 1, "inconclusive": INCONCLUSIVE}


def complain(error: BaseException) -> int:
    """Print the error as its kind deserves, and return its exit code."""
    if isinstance(error, InputError):
        print(f"injflood: {error}", file=sys.stderr, flush=True)
        return BAD_INPUT
    traceback.print_exception(error)
    print("injflood: this error is injflood's own or a user class's, not the target's.", file=sys.stderr, flush=True)
    return OWN_ERROR


def installed_version() -> str:
    from importlib.metadata import version  # slow to import, and most commands never ask

    return version("injflood")
