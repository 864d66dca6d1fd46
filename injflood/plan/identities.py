"""Expand [[identity]] templates, by a count or a CSV file, into single identities."""

import re
from pathlib import Path
from typing import Any

from injflood.errors import PlanError
from injflood.plan.secrets import fill
from injflood.plan.target import IdentityTemplate
from injflood.textfile import did_you_mean, read_table

MAX_CSV_BYTES = 64 * 1024 * 1024
MAX_IDENTITIES = 100_000
_COLUMN = re.compile(r"(?<!\$)\{([\w .-]+)\}")


def expand(template: IdentityTemplate, folder: Path, source: str) -> list[dict[str, Any]]:
    fields = template.model_dump(exclude={"count", "csv"}, exclude_none=True)
    if template.csv and template.count:
        raise PlanError(f"{source}: identity gives both csv and count. Keep one.")
    if template.csv:
        return _from_csv(fields, folder / template.csv)
    if template.count:
        if "{n}" not in str([template.headers, template.oauth]) and template.count > 1:
            raise PlanError(
                f"{source}: identity has a count, but its headers are the same for all. "
                'Number them, as in headers = { X-Tenant = "tenant-{n}" }.'
            )
        name = "tenant" if template.name == "{name}" else template.name
        fields["name"] = name if "{n}" in name else f"{name}-{{n}}"
        return [fill(fields, {"n": str(n)}) for n in range(1, template.count + 1)]
    if template.name == "{name}":
        raise PlanError(f'{source}: identity.name is missing. Add name = "tenant-a".')
    return [fields]


def _from_csv(fields: dict[str, Any], path: Path) -> list[dict[str, Any]]:
    used = set(_COLUMN.findall(str(fields))) - {"run", "n"}
    rows = read_table(path, {column.lower() for column in used} or {"name"}, MAX_CSV_BYTES, PlanError)
    if len(rows) > MAX_IDENTITIES:
        raise PlanError(f"{path}: more than {MAX_IDENTITIES:,} identities. Shorten the file.")
    identities = []
    for number, (line, row) in enumerate(rows, 1):
        for column in sorted(used):
            if column.lower() not in row:
                raise PlanError(f"{path}: the plan uses {{{column}}}, which is no column. {did_you_mean(column, row)}")
            if not row[column.lower()] or re.search(r"[\x00-\x1f]", row[column.lower()]):
                raise PlanError(f"{path}: line {line}: {column} is empty or has a line break. Give it one value.")
        identities.append(fill(fields, {"n": str(number)} | {column: row[column.lower()] for column in used}))
    return identities
