"""One OpenTelemetry span for each pick, as a child of the gateway's span.

OpenTelemetry is an optional extra, so it is imported only when tracing is turned on.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from extproc.settings import SettingsError

if TYPE_CHECKING:
    from opentelemetry.trace import Span

_TRACE_CONTEXT_HEADERS = ("traceparent", "tracestate")


class Traces:
    """Starts spans and exports them over OTLP. The standard OTEL_ environment variables configure it."""

    def __init__(self) -> None:
        try:
            from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
            from opentelemetry.propagate import extract
            from opentelemetry.sdk.resources import OTELResourceDetector, Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
        except ImportError as error:
            raise SettingsError("--tracing needs OpenTelemetry: install kvpick with its `otel` extra") from error

        # The environment is merged in last, so that OTEL_SERVICE_NAME overrides our default name.
        resource = Resource.create({"service.name": "kvpick"}).merge(OTELResourceDetector().detect())
        try:
            self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
            self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        except Exception as error:  # OpenTelemetry raises many types of exception for an invalid variable.
            raise SettingsError(f"--tracing cannot use its OTEL_ variables: {error}") from error
        self._tracer = self._provider.get_tracer("kvpick")
        self._extract_context = extract

    def start(self, *carriers: Mapping[str, str]) -> "Span":
        """Start a pick's span. Its parent comes from the first of these sets of headers that has a `traceparent`."""
        parent: dict[str, str] = {}
        for carrier in carriers:
            if "traceparent" in carrier:
                parent = {name: carrier[name] for name in _TRACE_CONTEXT_HEADERS if name in carrier}
                break
        return self._tracer.start_span("kvpick.pick", self._extract_context(parent))

    def close(self) -> None:
        """Export the remaining spans. This blocks, so call it in a thread."""
        self._provider.shutdown()
