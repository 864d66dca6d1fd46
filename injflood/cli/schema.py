"""`injflood schema NAME`: print a JSON Schema."""

import argparse
import json

from injflood.onboarding.schemas import SCHEMAS, schema_of


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="injflood schema", description="Print the JSON Schema of a plan, a file of cases or a report."
    )
    parser.add_argument("name", choices=SCHEMAS)
    print(json.dumps(schema_of(parser.parse_args(argv).name), indent=2))
    return 0
