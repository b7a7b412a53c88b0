import subprocess
import sys

import pytest

from tests.installation import CHECKOUT

FAIL_TWICE = """
import logging.config, sys
from celery import Celery
from vidima.logs import logging_settings

logging.config.dictConfig(logging_settings(default_format="plain"))

@Celery().task
def unforeseen():
    raise LookupError(sys.argv[1])

unforeseen.apply()
try:
    unforeseen()
except LookupError:
    logging.getLogger("django.request").exception("Internal Server Error")
"""


@pytest.mark.parametrize(("format", "level"), [("plain", "warning"), ("json", "warning"), ("plain", "debug")])
def test_an_unforeseen_error_is_logged_without_its_message_unless_debugging(format, level):
    settings = {"VIDIMA_LOG_FORMAT": format, "VIDIMA_LOG_LEVEL": level}
    command = [sys.executable, "-c", FAIL_TWICE, "what a customer wrote"]
    log = subprocess.run(command, env=settings, cwd=CHECKOUT, capture_output=True, text=True, check=True).stderr
    assert log.count("in unforeseen") == 2 and "LookupError" in log
    assert ("what a customer wrote" in log) == (level == "debug")
