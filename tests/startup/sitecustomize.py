"""Python imports this at start-up in every process that a test starts, so that internal errors there fail it too."""

import logging
import os
import traceback


class InternalErrors(logging.Handler):
    """Appends each to the file that the running test has named."""

    def emit(self, record):
        is_the_users = record.module == "outcomes"  # an experiment that the user's step has ended
        if not is_the_users and (path := os.environ.get("INTERNAL_ERRORS_FILE")):
            with open(path, "a", encoding="utf-8") as file:
                file.write("".join([record.getMessage(), "\n", *traceback.format_exception(record.exc_info[1])]))


logger = logging.getLogger("lightning_gradwatch")
logger.setLevel(logging.DEBUG)
logger.propagate = False
logger.handlers = [InternalErrors()]
