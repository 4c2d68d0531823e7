"""One log stream on standard error, for our own messages and those of the libraries we embed."""

import logging
import re
import sys
import traceback

import structlog
from structlog.typing import Processor

_UNSAFE = re.compile(r"[^A-Za-z0-9_.:@/+=-]")


def about_request(request_id: str) -> None:
    """Every later line of this task carries the id. A client may have chosen it, so it is cut down to plain text."""
    structlog.contextvars.bind_contextvars(request_id=_UNSAFE.sub("_", request_id[:128]))


def unquoted(error: BaseException) -> str:
    """A traceback without the error's message, which may quote a prompt."""
    return "".join([*traceback.format_tb(error.__traceback__), type(error).__name__])


def _without_message(record: logging.LogRecord) -> bool:
    if record.exc_info and (error := record.exc_info[1]):
        record.msg, record.args, record.exc_info = f"{record.getMessage()}\n{unquoted(error)}", (), None
    return True


def configure(encoder: str | None, level: str = "info") -> None:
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
        wrapper_class=structlog.make_filtering_bound_logger(level.upper()),
        logger_factory=structlog.PrintLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
    handler = logging.StreamHandler(sys.stderr)
    strip = structlog.stdlib.ProcessorFormatter.remove_processors_meta
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(foreign_pre_chain=common, processors=[strip, *render]))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("aiohttp.server").addFilter(_without_message)  # It quotes a request that it cannot parse.
