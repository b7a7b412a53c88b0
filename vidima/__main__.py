import sys
from pathlib import Path

from vidima.cli import main

# `python -m` puts the working directory first, where a user's own workflow.py would hide the package of that name.
if sys.path[0] == str(Path.cwd()):
    sys.path.append(sys.path.pop(0))

main(prog_name="vidima")
