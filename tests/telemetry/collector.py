"""A mock OTLP collector that listens on loopback, over HTTP or gRPC."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceRequest,
)
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from tests.telemetry.capture import MetricPoint, SpanRecord

_REQUEST_TYPES = {
    "trace": ExportTraceServiceRequest,
    "metrics": ExportMetricsServiceRequest,
    "logs": ExportLogsServiceRequest,
}


def parse_attributes(pairs):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in pairs}


class Collector:
    def __init__(self):
        self.url = None
        self.requests_by_signal = {signal: [] for signal in _REQUEST_TYPES}

    def receive_request(self, path, body):
        signal = next(name for name in _REQUEST_TYPES if name in path)
        self.requests_by_signal[signal].append(_REQUEST_TYPES[signal].FromString(body))
        return b""

    @property
    def service_names(self):
        return {
            parse_attributes(resource.resource.attributes)["service.name"]
            for request in self.requests_by_signal["trace"]
            for resource in request.resource_spans
        }

    @property
    def spans(self):
        return [
            SpanRecord(
                int.from_bytes(span.trace_id),
                int.from_bytes(span.span_id),
                int.from_bytes(span.parent_span_id) or None,
                span.name,
                parse_attributes(span.attributes),
                [event.name for event in span.events],
                span.status.code == Status.STATUS_CODE_ERROR,
                span.start_time_unix_nano,
            )
            for request in list(self.requests_by_signal["trace"])
            for resource in request.resource_spans
            for scope in resource.scope_spans
            for span in scope.spans
        ]

    @property
    def points(self):
        """The metric points of the most recent export."""
        return [
            MetricPoint(
                metric.name,
                parse_attributes(point.attributes),
                point.count if data_type == "histogram" else point.as_int,
            )
            for resource in self.requests_by_signal["metrics"][-1].resource_metrics
            for scope in resource.scope_metrics
            for metric in scope.metrics
            for data_type in [metric.WhichOneof("data")]
            for point in getattr(metric, data_type).data_points
        ]

    @property
    def logs(self):
        return [
            record
            for request in self.requests_by_signal["logs"]
            for resource in request.resource_logs
            for scope in resource.scope_logs
            for record in scope.log_records
        ]


@contextmanager
def run_http_collector():
    collector = Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            collector.receive_request(
                self.path, self.rfile.read(int(self.headers["Content-Length"]))
            )
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_): ...

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        collector.url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield collector
        finally:
            server.shutdown()


@contextmanager
def run_grpc_collector():
    collector = Collector()

    class Handler(grpc.GenericRpcHandler):
        def service(self, call_details):
            return grpc.unary_unary_rpc_method_handler(
                lambda body, _: collector.receive_request(call_details.method, body)
            )

    with ThreadPoolExecutor(3) as pool:
        server = grpc.server(pool, [Handler()])
        collector.url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        try:
            yield collector
        finally:
            server.stop(None).wait()
