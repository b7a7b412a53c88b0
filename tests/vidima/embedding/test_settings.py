import subprocess
import sys

HOST = """
import django
from django.conf import settings

settings.configure(
    INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes", "audit", "review", "vidima", "workflow"],
    VIDIMA_CHECKPOINTS="elsewhere",
    VIDIMA_CHECKPOINT_SECONDS=7,
)
django.setup()

from workflow.signals import run_deferred
from workflow.sweeper import _periodic_tasks

run_deferred()
print([task.every_seconds for task in _periodic_tasks if task.work.__name__ == "publish"])
"""


def test_a_sites_settings_count_in_whatever_order_it_lists_the_apps():
    assert subprocess.check_output([sys.executable, "-c", HOST], text=True).strip() == "[7.0]"
