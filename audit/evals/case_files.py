"""Cases in a JSON Lines file, one a line."""

import re
from typing import BinaryIO

from pydantic import ValidationError

from audit.evals.case import Case
from workflow.batches.readers.text import COMMENTS, decode, without_fence
from workflow.config import config
from workflow.definition.codec import problems_in
from workflow.definition.stored_json import read_json
from workflow.errors import Refused

PROBLEMS_SHOWN = 20


def read_cases(file: BinaryIO, flow: str) -> list[Case]:
    """All of them, or a refusal that names the lines at fault."""
    limit = config().max_batch_bytes
    if len(content := file.read(limit + 1)) > limit:
        raise Refused(f"The file of cases is over the limit of {limit:,} bytes.")
    try:
        text = without_fence(decode(content))
    except UnicodeDecodeError:
        raise Refused("The file of cases is not UTF-8 text.") from None
    cases: dict[str, Case] = {}
    problems = []
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if line.strip() and not line.startswith(COMMENTS) and (problem := _add(line, flow, cases)):
            problems.append(f"line {number}: {problem}")
        if len(problems) == PROBLEMS_SHOWN:
            break
    if problems:
        raise Refused("\n  ".join(["No case was read. Each line must hold one case, as a JSON object.", *problems]))
    return list(cases.values())


def _add(line: str, flow: str, cases: dict[str, Case]) -> str | None:
    try:
        case = Case.model_validate(read_json(line))
    except ValidationError as error:
        return problems_in(error)
    except ValueError as error:
        return f"Invalid JSON: {error}"
    if case.flow not in (None, flow):
        return f"this is a case of {case.flow!r}, not of {flow}"
    if cases.setdefault(case.name, case) is not case:
        return f"an earlier case is also called {case.name!r}"
    return None
