"""Prometheus metrics."""

from collections.abc import Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from serupa.app.api.scheduler import CapacityLimiter

_BUCKETS_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class ServiceMetrics:
    def __init__(self, request_slots: CapacityLimiter, body_bytes: CapacityLimiter) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._request_counter = Counter(
            "serupa_requests", "Completed requests.", ["route", "status"], registry=registry
        )
        self._request_durations = Histogram(
            "serupa_request_seconds",
            "Request duration.",
            ["route"],
            registry=registry,
            buckets=_BUCKETS_SECONDS,
        )
        self._stage_durations = Histogram(
            "serupa_stage_seconds",
            "Search duration by stage.",
            ["stage"],
            registry=registry,
            buckets=_BUCKETS_SECONDS,
        )
        slot_gauge = Gauge(
            "serupa_queue_requests", "Queued or running requests.", registry=registry
        )
        slot_gauge.set_function(lambda: request_slots.usage)
        byte_gauge = Gauge("serupa_queue_bytes", "Buffered request body bytes.", registry=registry)
        byte_gauge.set_function(lambda: body_bytes.usage)

    def record_request(self, route_name: str, status: int, duration_seconds: float) -> None:
        self._request_counter.labels(route_name, status).inc()
        self._request_durations.labels(route_name).observe(duration_seconds)

    def record_stage_durations(self, stage_seconds: Mapping[str, float]) -> None:
        for stage, duration_seconds in stage_seconds.items():
            self._stage_durations.labels(stage).observe(duration_seconds)
