"""Timeouts that bound how long a slow or silent client can hold a connection."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ClientTimeouts:
    """All values are in seconds. docs/deployment.md lists the defaults."""

    request_head: float = 10
    """For the request line and the headers to arrive."""
    body_grace: float = 15
    """How far a body may fall behind the minimum rate before it gets 408."""
    eviction_grace: float = 2
    """How far a body may fall behind the preferred rate before another request can evict it."""
    body_drain: float = 30
    """For discarding the rest of a rejected body."""
    response_stall: float = 60
    """For the client to read any more of a response."""
    poll_interval: float = 1
    """Between two checks of a connection's timeouts."""


DEFAULT_TIMEOUTS = ClientTimeouts()
