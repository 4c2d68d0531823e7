"""One log stream on standard error, for our own messages and those of the libraries we embed."""

import logging
import sys

import structlog
from structlog.typing import Processor


def configure(encoder: str | None, level: int = logging.INFO) -> None:
    console = sys.stderr.isatty() if encoder is None else encoder == "console"
    common: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="%H:%M:%S" if console else "iso", utc=not console),
    ]
    # Plain tracebacks, since the richer kinds print local variables, and those hold prompts.
    render: list[Processor] = (
        [structlog.dev.ConsoleRenderer(colors=sys.stderr.isatty(), exception_formatter=structlog.dev.plain_traceback)]
        if console
        else [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    )
    structlog.configure(
        processors=[*common, *render],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.PrintLoggerFactory(sys.stderr),
    )
    handler = logging.StreamHandler(sys.stderr)
    strip = structlog.stdlib.ProcessorFormatter.remove_processors_meta
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(foreign_pre_chain=common, processors=[strip, *render]))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
