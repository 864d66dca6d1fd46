"""Run one of the plan's hooks: an HTTP request, or a command without a shell."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import quote

import gevent
import httpx

from injflood.plan import Action, fill, format_duration, resolve, safe_url
from injflood.witness.outbound import http_client

_DETAIL = 200


def names_identity(action: Action) -> bool:
    return "{identity}" in action.model_dump_json()


def run_hook(action: Action, identity: str, run: str, scrub: Callable[[str], str]) -> str:
    """What went wrong, without secrets, or "" when the hook did its work."""
    values = {"identity": identity, "run": run}
    with suppress(gevent.Timeout), gevent.Timeout(action.timeout):
        failure = _run_command(fill(resolve(action.command), values)) if action.command else _request(action, values)
        return failure and " ".join(scrub(failure).split())[:_DETAIL]
    return f"it did not end within {format_duration(action.timeout)}"


def _run_command(command: list[str]) -> str:
    try:
        # A file, not a pipe: a restart hook leaves behind a server that inherits it.
        with tempfile.TemporaryFile() as output:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )
            try:
                code = process.wait()
            except BaseException:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                raise
            output.seek(0)
            return f"{command[0]} exited with {code}: {output.read(4096).decode(errors='replace')}" if code else ""
    except OSError as error:
        return f"{command[0]} cannot be run ({error.strerror})"


def _request(action: Action, values: dict[str, str]) -> str:
    url = fill(resolve(action.url or ""), {name: quote(value, safe="") for name, value in values.items()})
    headers = {name.encode(): text.encode() for name, text in fill(resolve(action.headers), values).items()}
    body = fill(resolve(action.body), values)
    try:
        with (
            http_client(values["run"], {}, action.timeout) as client,
            client.stream(action.method.upper(), url, headers=headers, json=body) as reply,
        ):
            start = b""
            for chunk in reply.iter_bytes():
                start = start or chunk[:4096]
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        return f"{safe_url(url)} gave no reply ({error})"
    return "" if reply.is_success else f"{safe_url(url)} answered {reply.status_code} {start.decode(errors='replace')}"
