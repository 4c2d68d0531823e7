"""One OpenTelemetry span for each pick, as a child of the gateway's. The library is an optional extra."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from extproc.settings import SettingsError

if TYPE_CHECKING:
    from opentelemetry.trace import Span


class Traces:
    def __init__(self) -> None:
        try:
            from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
            from opentelemetry.propagate import extract
            from opentelemetry.sdk.resources import OTELResourceDetector, Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
        except ImportError as error:
            raise SettingsError("--tracing needs OpenTelemetry: install kvpick with its `otel` extra") from error
        resource = Resource.create({"service.name": "kvpick"}).merge(OTELResourceDetector().detect())
        try:
            self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
            self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        except Exception as error:  # The library has no common type for a bad variable.
            raise SettingsError(f"--tracing cannot use its OTEL_ variables: {error}") from error
        self._tracer, self._extract = self._provider.get_tracer("kvpick"), extract

    def start(self, *carriers: Mapping[str, str]) -> "Span":
        """Continues the trace of the first carrier that has one."""
        carrier = next((each for each in carriers if "traceparent" in each), {})
        known = {name: carrier[name] for name in ("traceparent", "tracestate") if name in carrier}
        return self._tracer.start_span("kvpick.pick", self._extract(known))

    def close(self) -> None:
        self._provider.shutdown()
