"""HTTP clients for the provider and for the servers that the host connects to."""

import functools
import ssl

import httpx2


@functools.cache
def _tls(verifying: bool) -> ssl.SSLContext:
    # Loading the trusted certificates is slow, and plain HTTP never uses the context.
    return ssl.create_default_context() if verifying else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def http_client(url: str, read_timeout: float | None) -> httpx2.AsyncClient:
    return httpx2.AsyncClient(
        verify=_tls(url.lower().startswith("https")),
        trust_env=False,
        timeout=httpx2.Timeout(30, read=read_timeout),
        # A bounded pool would be a concurrency cap that nobody declared.
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=32),
    )
