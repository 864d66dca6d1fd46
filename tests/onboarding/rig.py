"""The reference target as a server of the user's own, and a plan for it."""

import json
import subprocess
from contextlib import contextmanager

from tests.support.runs import INJFLOOD

TOKEN = "s3cret-token-value"


@contextmanager
def demo(*flags):
    command = [*INJFLOOD, "demo", "--port=0", "--exit-with-stdin", *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        yield json.loads(process.stdout.readline())


def write_plan(folder, url, more="", token=TOKEN):
    (folder / "plan.toml").write_text(
        f'[target]\nurl = "{url}/mcp"\ntool = "summarise"\narguments = {{ doc = "{{text}}" }}\n'
        f'headers = {{ Authorization = "Bearer {token}" }}\n[provider]\nlisten = "127.0.0.1:0"\n{more}'
    )
    return folder / "plan.toml"
