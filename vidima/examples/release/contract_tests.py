"""A script that tests one module against a contract: `contract_tests.py MODULE REPORT < contract.json`."""

import json
import runpy
import sys
from pathlib import Path


def main(module: str, report: str) -> None:
    misses = []
    for example in json.load(sys.stdin):
        try:
            got = runpy.run_path(module)["convert"](example["given"])
        except Exception as error:
            got = error
        if got != example["expected"]:
            misses.append({**example, "got": (got if isinstance(got, str) else repr(got))[:500]})
    Path(report).write_text(json.dumps(misses))


if __name__ == "__main__":
    main(*sys.argv[1:])
