"""The witnesses' own HTTP requests."""

import ssl
from collections.abc import Mapping
from functools import cache

import httpx


@cache
def _trusted() -> ssl.SSLContext:
    """The system's certificates, which are slow to load."""
    return ssl.create_default_context()


def http_client(run: str, headers: Mapping[str, str], timeout: float) -> httpx.Client:
    return httpx.Client(
        headers={"User-Agent": "injflood", "X-Injflood-Run": run} | dict(headers),
        timeout=httpx.Timeout(timeout, connect=min(timeout, 5)),
        verify=_trusted(),
        trust_env=False,
        follow_redirects=False,
    )
