"""A reference target that outlives runs, so that tests can read its own counts, and plans for it."""

import json
import socket
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support.nginx import nginx
from tests.support.runs import INJFLOOD, Running, free_port, start_run

CHANNELS = ("tools", "sampling", "sampling-http")
FLOOD = ("--experiments", "flood")
LONG_SOAK = ("--experiments", "soak", "--set", "soak={duration=120, rate=40, shapes='steady'}")
_TARGETS = {
    "tools": 'url = "{url}/mcp"\ntool = "summarise"\narguments = { doc = "{text}" }',
    "sampling": 'url = "{url}/trigger"\nlisten = 0\ntrigger.json = { server_url = "{server_url}", text = "{text}" }',
    "sampling-http": 'url = "{url}/sampling"',
}
_CLAIMS = """
[[identity]]
name = "tenant-{n}"
count = 3
headers = { X-Tenant = "tenant-{n}-{run}" }

[flood]
total = 60
duplicates = 20
over = "0.5s"

[expect]
limit = { requests = 5, per = "60s" }
replay = { ttl = "10m" }
"""
SKEWED = ("env", "FAKETIME_DONT_FAKE_MONOTONIC=0", "faketime", "-f", "+5s")
"""The start of a command whose wall and monotonic clocks are both off."""
FLOOD_FIGURES = {"sent": 60, "replayed": 19, "provider_calls": 5, "rejected": 36}


@dataclass
class Demo:
    url: str
    admin: str
    meter_port: int

    def plan(self, *channels, extra=""):
        targets = [f'[[target]]\nchannel = "{name}"\n{_TARGETS[name]}\n' for name in channels or ["tools"]]
        provider = f"[provider]\nlisten = {self.meter_port}\n[metrics]\nlisten = 0\n"
        return "".join(targets).replace("{url}", self.url) + _CLAIMS + provider + extra

    def received(self):
        return httpx.get(f"{self.url}/stats", trust_env=False).json()


@contextmanager
def serving_demo(*flags, limit="5/60"):
    with ExitStack() as stack:
        # Bound and not listening: each run's meter can use the port, and no other test is given it in between.
        held = stack.enter_context(socket.socket())
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        port = held.getsockname()[1]
        command = [*INJFLOOD, "demo", "--port", 0, "--provider", f"http://127.0.0.1:{port}", "--limit", limit]
        running = stack.enter_context(Running([*command, "--breaker-after", 0, *flags]))
        running.wait_until(lambda: "}\n" in running.output)
        addresses = json.loads(running.output.splitlines()[0])
        yield Demo(addresses["urls"][0], addresses["admin"], port)


@contextmanager
def limiting_nginx(folder, identities):
    """nginx with one request a minute for each tenant. Yields a plan that says so, and nginx's own count of calls."""
    port, log = free_port(), folder / "access.log"
    reply = '{"jsonrpc":"2.0","id":$http_x_injflood_request,"result":{"content":{"type":"text","text":"ok"}}}'
    config = f"""
        map $content_length $tenant {{ "~^..$" ""; default $http_x_tenant; }}  # a ping is short, and free
        limit_req_zone $tenant zone=tenants:16m rate=1r/m; limit_req_status 429; log_format bare "-";
        server {{
            listen 127.0.0.1:{port}; access_log {log} bare if=$tenant;
            default_type application/json; keepalive_requests 10000000;
            location / {{ limit_req zone=tenants; try_files /none @reply; }}
            location @reply {{ return 200 '{reply}'; }}
        }}"""
    plan = f"""
        target = {{ channel = "sampling-http", url = "http://127.0.0.1:{port}/" }}
        identity = {{ name = "t{{n}}", count = {identities}, headers = {{ X-Tenant = "t{{n}}-{{run}}" }} }}
        expect.limit = {{ algorithm = "token-bucket", requests = 1, per = "60s" }}
        provider.source = "none"
        metrics.listen = 0
    """
    with nginx(folder, config, port):
        yield plan, lambda: log.stat().st_size // 2


@contextmanager
def master_and_workers(folder, plan, *flags, wrappers=((), ()), host="127.0.0.1", **options):
    """A worker for each wrapper, which is the start of its command. Workers get no plan."""
    port = free_port()
    own = ["--master", "--master-bind-host", host, "--master-bind-port", port, "--expect-workers", len(wrappers)]
    with ExitStack() as stack:
        master = stack.enter_context(start_run(folder, plan, *own, *flags, **options))
        worker = [*INJFLOOD, "run", "--worker", "--master-host", host, "--master-port", port]
        yield master, [stack.enter_context(Running([*wrapper, *worker])) for wrapper in wrappers]


def flood_figures(result, target="tools"):
    counts = result.experiment("flood", target)["counts"]
    return {name: counts[name] for name in FLOOD_FIGURES}


def samples(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def total(text, name, **labels):
    """The sum of the matching series, or None if there is none."""
    found = [s.value for s in samples(text) if s.name == name and labels.items() <= s.labels.items()]
    return sum(found) if found else None
