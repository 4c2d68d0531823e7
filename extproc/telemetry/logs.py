"""One log on standard error, for our own messages and those of our libraries. No prompt text may appear in it."""

import logging
import re
import sys
import traceback

import structlog
from structlog.typing import Processor

_UNSAFE_CHARACTERS = re.compile(r"[^A-Za-z0-9_.:@/+=-]")
_MAX_REQUEST_ID_LENGTH = 128


def configure(encoder: str | None, level: str = "info") -> None:
    """Set up logging. `encoder` is "console" or "json", and None chooses "console" only on a terminal."""
    console = sys.stderr.isatty() if encoder is None else encoder == "console"
    add_fields: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="%H:%M:%S" if console else "iso", utc=not console),
    ]
    render = _renderers(console)
    structlog.configure(
        processors=[*add_fields, *render],
        wrapper_class=structlog.make_filtering_bound_logger(level.upper()),
        logger_factory=structlog.PrintLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )

    # Libraries use the standard `logging` module. Their warnings and errors get the same format as our messages.
    formatter = structlog.stdlib.ProcessorFormatter(
        foreign_pre_chain=add_fields,
        processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *render],
    )
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(formatter)
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    # When aiohttp cannot parse a request, its exception quotes that request.
    logging.getLogger("aiohttp.server").addFilter(_drop_exception_message)


def bind_request_id(request_id: str) -> None:
    """Add the id to every later log line of this task."""
    structlog.contextvars.bind_contextvars(request_id=safe_request_id(request_id))


def safe_request_id(request_id: str) -> str:
    """A client may have chosen the id, so only plain characters of it reach a log."""
    return _UNSAFE_CHARACTERS.sub("_", request_id[:_MAX_REQUEST_ID_LENGTH])


def unquoted(error: BaseException) -> str:
    """The error's traceback and type without its message, which may quote a prompt."""
    frames = traceback.format_tb(error.__traceback__)
    return "".join(frames) + type(error).__name__


def _renderers(console: bool) -> list[Processor]:
    """Both formats use plain tracebacks, because structlog's richer ones print local variables, which hold prompts."""
    if console:
        plain = structlog.dev.plain_traceback
        return [structlog.dev.ConsoleRenderer(colors=sys.stderr.isatty(), exception_formatter=plain)]
    return [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]


def _drop_exception_message(record: logging.LogRecord) -> bool:
    """A logging filter that keeps every record, but removes the message of its exception."""
    error = record.exc_info[1] if record.exc_info else None
    if error:
        record.msg = f"{record.getMessage()}\n{unquoted(error)}"
        record.args = ()
        record.exc_info = None
    return True
