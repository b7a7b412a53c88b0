#!/usr/bin/env python
"""Django's commands for this checkout. `manage.py vidima ...` is the same as `vidima ...`."""

import os

from django.core.management import execute_from_command_line

from vidima.processes.home import make_home
from workflow.config import config

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "vidima.settings")
    make_home(config().home)
    execute_from_command_line()
