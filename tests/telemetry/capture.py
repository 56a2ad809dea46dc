"""Captures spans and metrics in memory, and converts them to records for assertions."""

import asyncio
from dataclasses import dataclass
from typing import get_args

from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from sagas.telemetry.gauges import GaugeName

_GAUGE_NAMES = ("sagas.in_flight", "sagas.currently_stuck", "sagas.currently_blocked")
ALL_GAUGE_NAMES = {f"sagas.{name}" for name in get_args(GaugeName.__value__)}


@dataclass
class SpanRecord:
    trace_id: int
    span_id: int
    parent_id: int | None
    name: str
    attributes: dict
    event_names: list[str]
    is_error: bool
    start_time: int

    @property
    def label(self):
        """The span name, attempt number and outcome, such as `step A 2 failed`."""
        details = [self.attributes.get(f"saga.{name}") for name in ("attempt", "outcome")]
        return " ".join(str(part) for part in [self.name, *details] if part)


@dataclass
class MetricPoint:
    name: str
    labels: dict
    value: float
    """For a histogram, the number of observations."""


def format_span_tree(spans):
    """Return the labels of `spans`, indented by depth. Fail on an orphaned or duplicate span."""
    span_ids = [span.span_id for span in spans]
    assert len(span_ids) == len(set(span_ids))
    assert [span.label for span in spans if span.parent_id and span.parent_id not in span_ids] == []

    def format_children(parent_id, depth):
        children = [span for span in spans if span.parent_id == parent_id]
        for child in sorted(children, key=_get_sort_key):
            yield "  " * depth + child.label
            yield from format_children(child.span_id, depth + 1)

    return list(format_children(None, 0))


def _get_sort_key(span):
    return span.name.startswith("end "), span.start_time


def sum_points(points, name, **labels):
    """Sum the points of metric `name` that have `labels`. Return `None` if there are none."""
    values = [
        point.value
        for point in points
        if point.name == name and labels.items() <= point.labels.items()
    ]
    return sum(values) if values else None


class TelemetryCapture:
    def __init__(self):
        self.exporter = InMemorySpanExporter()
        self.processor = SimpleSpanProcessor(self.exporter)
        self.reader = InMemoryMetricReader()

    @property
    def spans(self):
        return [
            SpanRecord(
                span.context.trace_id,
                span.context.span_id,
                span.parent.span_id if span.parent else None,
                span.name,
                dict(span.attributes),
                [event.name for event in span.events],
                not span.status.is_ok,
                span.start_time,
            )
            for span in self.exporter.get_finished_spans()
        ]

    def find_spans(self, name):
        return [span for span in self.spans if span.name == name]

    async def collect_points(self):
        """Collect metrics on another thread, as an exporter does."""
        data = await asyncio.to_thread(self.reader.get_metrics_data)
        return [
            MetricPoint(
                metric.name, dict(point.attributes), getattr(point, "count", 0) or point.value
            )
            for resource in (data.resource_metrics if data else ())
            for scope in resource.scope_metrics
            for metric in scope.metrics
            for point in metric.data.data_points
        ]

    async def collect_totals(self):
        """Return the total of each non-zero counter and histogram, across all labels."""
        points = await self.collect_points()
        names = {point.name for point in points} - ALL_GAUGE_NAMES
        return {name: total for name in names if (total := sum_points(points, name))}

    async def collect_gauges(self, saga_name):
        """Return the in-flight, stuck and blocked counts for `saga_name`."""
        points = await self.collect_points()
        return tuple(sum_points(points, name, saga=saga_name) for name in _GAUGE_NAMES)
