"""`injflood run [PLAN]`: Locust, headless, on a locustfile that is installed with the package."""

import argparse
import sys
from pathlib import Path

from injflood.reports.exits import BAD_INPUT
from injflood.runner.options import add_options

_LOCUSTFILE = Path(__file__).parents[1] / "runner" / "locustfile.py"


def main(argv: list[str]) -> int:
    if {"-h", "--help"} & set(argv):
        _parser().print_help()
        return 0
    # Importing Locust monkey-patches the process, so nothing that opens a socket is imported before it.
    import locust.main

    ended: list[int] = []
    locust.events.quit.add_listener(lambda exit_code: ended.append(exit_code))  # type: ignore[no-untyped-call]
    sys.argv = ["injflood run", "--locustfile", str(_LOCUSTFILE), "--headless", *argv]
    try:
        locust.main.main()  # type: ignore[no-untyped-call]
    except SystemExit as leaving:
        # Locust refuses bad flags with 1 or -1, and 1 is kept for a failed check.
        if leaving.code in (1, -1) and not ended:
            return BAD_INPUT
        raise
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="injflood run",
        description="Flood a target as a plan says, and give a verdict. With no plan, the reference target.",
        epilog="Any other flag goes to Locust: --processes N, --master, --worker, --expect-workers N, "
        "-t TIME, --headful for the web UI. See locust --help.",
    )
    parser.add_argument("PLAN", nargs="?", help="the same as --plan")
    add_options(parser.add_argument)
    return parser
