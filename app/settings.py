"""Settings, from SERUPA_* environment variables."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from serupa.errors import SerupaError
from serupa.models.imaging.memory_limit import DEFAULT_MAX_MEGAPIXELS

if TYPE_CHECKING:
    from serupa.collection import Collection

LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


def _split_list(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return [item.strip() for item in value.split(",") if item.strip()]


def _normalize_root_path(path: str) -> str:
    return f"/{path.strip('/')}".rstrip("/")


def _normalize_origins(origins: tuple[str, ...]) -> tuple[str, ...]:
    if not all(re.fullmatch(r"\*|[a-zA-Z-]+://[^/]+/?", origin) for origin in origins):
        raise ValueError(f"expected origins such as https://shop.example, got {', '.join(origins)}")
    return tuple(origin.rstrip("/").lower() for origin in origins)


def _normalize_hosts(hosts: tuple[str, ...]) -> tuple[str, ...]:
    if any("/" in host or host.count(":") == 1 for host in hosts):
        raise ValueError(f"expected names without a scheme or a port, got {', '.join(hosts)}")
    return tuple(host.lower().strip("[]") for host in hosts)


CommaSeparatedList = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split_list)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="SERUPA_", env_ignore_empty=True, frozen=True)

    collection: Path = Path("collection")
    database_url: SecretStr | None = None
    max_megapixels: float = Field(DEFAULT_MAX_MEGAPIXELS, gt=0, allow_inf_nan=False)

    api_key: SecretStr | None = None
    read_key: SecretStr | None = None
    public: bool = False
    loopback_port: bool = False
    """In a container: the port is published on the host's loopback alone."""
    public_fields: CommaSeparatedList = ()
    cors_origins: Annotated[CommaSeparatedList, AfterValidator(_normalize_origins)] = ()
    allowed_hosts: Annotated[CommaSeparatedList, AfterValidator(_normalize_hosts)] = ()
    root_path: Annotated[str, AfterValidator(_normalize_root_path)] = ""

    max_upload_mb: float = Field(64, gt=0, allow_inf_nan=False)
    queue_requests: int = Field(64, gt=0)
    queue_mb: float = Field(256, gt=0, allow_inf_nan=False)

    @field_validator("read_key")
    @classmethod
    def _check_differs_from_api_key(
        cls, key: SecretStr | None, info: ValidationInfo
    ) -> SecretStr | None:
        if key and key == info.data.get("api_key"):
            raise ValueError("it is the same as SERUPA_API_KEY, and so could change everything")
        return key

    @property
    def has_key(self) -> bool:
        return bool(self.api_key or self.read_key)

    def make_collection(self) -> Collection:
        """Return the collection that these settings name. It opens at its first use."""
        from serupa.collection import Collection  # It loads faiss, which training must not.

        url = self.database_url.get_secret_value() if self.database_url else None
        return Collection(self.collection, database_url=url, max_megapixels=self.max_megapixels)


def read_settings(collection: Path | None = None) -> Settings:
    """Read the environment. `collection` overrides SERUPA_COLLECTION."""
    try:
        return Settings(collection=collection) if collection else Settings()
    except ValidationError as error:
        first_error = error.errors()[0]
        name = f"SERUPA_{first_error['loc'][0]}".upper()
        raise SerupaError(
            f"{name} is not valid ({first_error['msg']}); correct or unset it."
        ) from None
