"""Creates the process's botocore session and its S3 clients, from the usual AWS settings."""

import os
import threading
import time
from typing import Any

from serupa.errors import SerupaError

_STATIC_CREDENTIALS_TTL_SECONDS = 300
"""They are read again after this time, since a credentials file may have been rotated."""

type AwsEnvironment = frozenset[tuple[str, str]]

_lock = threading.Lock()
_sessions: dict[AwsEnvironment, _Session] = {}


class _Session:
    def __init__(self) -> None:
        try:
            import botocore.session
            from botocore.credentials import RefreshableCredentials
        except ImportError:
            raise SerupaError(
                "An S3 source requires botocore; install Serupa with the `s3` extra."
            ) from None
        self._session = session = botocore.session.get_session()
        if region := os.environ.get("AWS_REGION"):  # botocore reads only AWS_DEFAULT_REGION.
            session.set_config_variable("region", region)
        self.credentials = session.get_credentials()
        # A new session would prompt for an MFA code again, so keep one that refreshes itself.
        is_refreshable = isinstance(self.credentials, RefreshableCredentials)
        self.expiry_time = time.monotonic() + (
            float("inf") if is_refreshable else _STATIC_CREDENTIALS_TTL_SECONDS
        )
        self._clients: dict[bool, Any] = {}

    def get_client(self, retry_enabled: bool) -> Any:
        import botocore
        from botocore.config import Config
        from botocore.parsers import ResponseParserFactory

        if retry_enabled not in self._clients:
            config = Config(
                signature_version=None if self.credentials else botocore.UNSIGNED,
                connect_timeout=10 if retry_enabled else 3,
                read_timeout=30 if retry_enabled else 5,
                retries=None if retry_enabled else {"total_max_attempts": 1},
                max_pool_connections=64,
                response_checksum_validation="when_required",
            )
            # Parsing timestamps would take most of a listing's time, and only their text is used.
            # The session's own factory stays as it is, since STS and SSO need parsed timestamps.
            factory = ResponseParserFactory()
            factory.set_parser_defaults(timestamp_parser=str)
            default_factory = self._session.get_component("response_parser_factory")
            self._session.register_component("response_parser_factory", factory)
            try:
                self._clients[retry_enabled] = self._session.create_client("s3", config=config)
            finally:
                self._session.register_component("response_parser_factory", default_factory)
        return self._clients[retry_enabled]


def get_aws_environment() -> AwsEnvironment:
    return frozenset((name, value) for name, value in os.environ.items() if name.startswith("AWS_"))


def get_s3_client(environment: AwsEnvironment, retry_enabled: bool) -> Any:
    """Return a client with valid credentials. A different `environment` gets a new session."""
    with _lock:
        session = _sessions.pop(environment, None)
        _sessions.clear()
        if session is None or session.expiry_time < time.monotonic():
            session = _Session()
        if session.credentials:
            session.credentials.get_frozen_credentials()  # If this fails, the session is dropped.
        _sessions[environment] = session
        return session.get_client(retry_enabled)
