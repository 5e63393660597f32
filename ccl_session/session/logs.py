"""The session's log: through ``logging``, and with ``verbose=True`` also to standard error."""

from __future__ import annotations

import logging
import sys

from ccl_session.session.settings import Settings

logger = logging.getLogger("ccl_session")


def log_event(settings: Settings, message: str) -> None:
    logger.info(message)
    if settings.verbose:
        print(f"ccl_session: {message}", file=sys.stderr, flush=True)
