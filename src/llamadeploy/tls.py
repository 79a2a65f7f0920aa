"""Whom our downloads trust."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import ssl


def trusted() -> "ssl.SSLContext":
    """The system's authorities too, as apt has them: httpx alone refuses a company's proxy."""
    import httpx

    context = httpx.create_ssl_context()
    context.load_default_certs()
    return context
