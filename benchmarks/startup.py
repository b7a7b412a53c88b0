"""The CPU time of `vidima list`, against `django.setup()` with only auth and contenttypes.

python -m benchmarks.startup [--rounds 15]

Each round runs every program once, in a new process, and reads that process's user and system time. Both sides use
compiled bytecode. The installation is a new one on SQLite, or on the empty database that DATABASE_URL names.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from statistics import median

BARE_DJANGO = """
import django
from django.conf import settings

settings.configure(INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes"])
django.setup()
"""
BASELINE = "django.setup()"
PROGRAMS = {
    BASELINE: ["-c", BARE_DJANGO],
    "vidima --help": ["-m", "vidima", "--help"],
    "vidima list": ["-m", "vidima", "list"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    count = parser.parse_args().rounds

    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "VIDIMA_HOME": f"{folder}/home", "PYTHONPYCACHEPREFIX": f"{folder}/bytecode"}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        _round(environment)  # creates the database and compiles the bytecode
        rounds = [_round(environment) for _ in range(count)]
    for name in PROGRAMS:
        seconds = median(each[name] for each in rounds)
        ratios = [each[name] / each[BASELINE] for each in rounds]
        print(f"{name:16}{seconds:5.2f} s  {median(ratios):.2f} times (from {min(ratios):.2f} to {max(ratios):.2f})")


def _round(environment: dict[str, str]) -> dict[str, float]:
    seconds = {}
    for name, arguments in PROGRAMS.items():
        before = _cpu_of_children()
        subprocess.run([sys.executable, *arguments], env=environment, check=True, capture_output=True)
        seconds[name] = _cpu_of_children() - before
    return seconds


def _cpu_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


if __name__ == "__main__":
    main()
