"""A real Prometheus server for a test.

with prometheus(tmp_path, ["127.0.0.1:9646"]) as server:
    server.wait_for("up == 1")
    server.query("sum(injflood_provider_calls_total)")

It begins to scrape some seconds after it starts, so share one where you can.
"""

import json
from contextlib import contextmanager

import httpx

from tests.support.runs import Running, free_port


class Prometheus:
    def __init__(self, url, running):
        self.url = url
        self.running = running

    def query(self, expression):
        """The result of an instant query."""
        reply = httpx.get(f"{self.url}/api/v1/query", params={"query": expression}, trust_env=False, timeout=30)
        assert reply.status_code == 200, reply.text
        return reply.json()["data"]["result"]

    def wait_for(self, expression):
        """The first result of the query that is not empty."""
        return self.running.wait_until(lambda: self.query(expression))

    def ready(self):
        try:
            return httpx.get(f"{self.url}/-/ready", trust_env=False).status_code == 200
        except httpx.HTTPError:
            return False


@contextmanager
def prometheus(folder, targets=(), interval="200ms", job="target", config=None):
    """Scrape each HOST:PORT of `targets`. `config` adds or replaces top-level keys, such as rule_files."""
    settings = {
        "global": {"scrape_interval": interval, "evaluation_interval": interval},
        "scrape_configs": [{"job_name": job, "static_configs": [{"targets": list(targets)}]}],
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "prometheus.yml").write_text(json.dumps(settings | (config or {})))
    address = f"127.0.0.1:{free_port()}"
    command = [
        "prometheus",
        f"--config.file={folder / 'prometheus.yml'}",
        f"--storage.tsdb.path={folder / 'data'}",
        f"--web.listen-address={address}",
    ]
    with Running(command) as running:
        server = Prometheus(f"http://{address}", running)
        running.wait_until(server.ready)
        yield server
