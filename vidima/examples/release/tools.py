import subprocess
import sys
from pathlib import Path

from pydantic import TypeAdapter
from pydantic_core import to_json

from vidima import tool

from .state import Example, Miss

SCRIPT = Path(__file__).with_name("contract_tests.py")
PATIENCE_SECONDS = 60


@tool(version="1")
def write_file(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8")


@tool(version="1")
def run_tests(module: Path, contract: list[Example]) -> list[Miss]:
    """In a process of its own, without the worker's environment. That is no sandbox."""
    report = module.with_name("report.json")
    try:
        subprocess.run(
            [sys.executable, "-I", "-B", "-Xutf8", SCRIPT, module, report],
            input=to_json(contract),
            cwd=module.parent,
            env={},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=PATIENCE_SECONDS,
            check=True,
        )
        return TypeAdapter(list[Miss]).validate_json(report.read_bytes())
    except (subprocess.SubprocessError, FileNotFoundError):
        return [Miss(**example.model_dump(), got="the tests did not run to their end") for example in contract]
