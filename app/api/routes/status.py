"""The routes for collection information, health probes and metrics."""

import asyncio
from dataclasses import replace
from typing import Literal

import prometheus_client
from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, Field

from serupa.app.api.auth import Permission, require_permission
from serupa.app.api.service import ContextDep
from serupa.indexer.catalog.indexing_progress import Activity
from serupa.indexer.collection_info import EncoderFacts
from serupa.indexer.field_definitions import FieldFacts
from serupa.messages import Interface, format_message
from serupa.models.encoders.metric import Metric

router = APIRouter(tags=["service"])


class CollectionFacts(BaseModel):
    images: int
    labels: dict[str, int] = Field(description="The number of images with each label.")
    encoder: str
    dimension: int
    metric: Metric
    regions: bool
    encoders: list[EncoderFacts] = Field(
        description="The default encoder first. The four preceding fields describe it."
    )
    fields: list[FieldFacts]
    indexing: Activity | None = Field(description="The progress of a running indexer, if any.")
    access: Literal["anonymous", "read", "change"] = Field(description="What this caller may do.")
    has_key: bool = Field(description="Whether a key is configured.")
    revision: int = Field(description="Increases with every change.")


class Probe(BaseModel):
    status: Literal["ok"]


@router.get("/collection", name="collection")
@require_permission(Permission.READ)
def describe_collection(context: ContextDep) -> CollectionFacts:
    """Return the collection's counts, encoders and fields, and the caller's access."""
    info, serializer = context.collection.get_info(), context.serializer
    fields = [
        replace(
            field, ambiguity=field.ambiguity and format_message(field.ambiguity, Interface.HTTP)
        )
        for field in info.fields
        if serializer.can_read_field(field.name)
    ]
    read_access = "read" if serializer.has_full_access else "anonymous"
    overrides = {
        "fields": fields,
        "access": "change" if serializer.can_write else read_access,
        "has_key": context.service.settings.has_key,
    }
    return CollectionFacts.model_validate(vars(info) | overrides)


@router.get("/healthz", name="healthz")
@require_permission(Permission.UNRESTRICTED)
async def check_liveness() -> Probe:
    """Return 200 while the process runs."""
    return Probe(status="ok")


@router.get("/readyz", name="readyz")
@require_permission(Permission.UNRESTRICTED)
async def check_readiness(context: ContextDep) -> Probe:
    """Return 503 while the catalog is corrupt or can't be read."""
    # No other route uses asyncio's default executor, so their load can't delay this probe.
    await asyncio.to_thread(context.collection.maintenance.health.raise_if_unhealthy)
    return Probe(status="ok")


@router.get("/metrics", name="metrics", response_class=PlainTextResponse)
@require_permission(Permission.READ_PRIVATE)
async def get_metrics(context: ContextDep) -> Response:
    """Return the metrics in Prometheus's text format."""
    text = prometheus_client.generate_latest(context.service.metrics.registry)
    return Response(text, media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)
