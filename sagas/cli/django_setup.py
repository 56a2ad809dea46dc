"""Initializes a Django project, so that the user's modules can import its models."""

import logging
import os
import sys
from importlib.util import find_spec

from sagas.cli.errors import BadInputError


def set_up_django() -> None:
    """Call `django.setup()` once, if `DJANGO_SETTINGS_MODULE` is set and Django is installed."""
    settings_module = os.environ.get("DJANGO_SETTINGS_MODULE")
    if not settings_module or not find_spec("django"):
        return
    import django
    from django.apps import apps

    if apps.ready:
        return
    root_logger = logging.getLogger()
    handlers, level = root_logger.handlers[:], root_logger.level
    loggers = [logging.getLogger(name) for name in list(root_logger.manager.loggerDict)]
    enabled_loggers = [logger for logger in loggers if not logger.disabled]
    try:
        django.setup()
    except Exception as error:
        raise BadInputError(
            f"django.setup() failed with DJANGO_SETTINGS_MODULE={settings_module!r}: "
            f"{type(error).__name__}: {error}; run the command from the directory of manage.py, "
            "and check the project with `python manage.py check`"
        ) from None
    # The `LOGGING` setting must not undo the command's `--log-format` and `--log-level`.
    for logger in enabled_loggers:
        logger.disabled = False
    if handlers:
        root_logger.handlers = handlers + [
            handler
            for handler in root_logger.handlers
            if handler not in handlers
            and getattr(handler, "stream", None) not in (sys.stdout, sys.stderr)
        ]
        root_logger.setLevel(level)
