"""Loading flows from files."""

import pytest

pytestmark = pytest.mark.sqlite

SCREENING = """
from enum import Enum
from vidima import END, START, Flow, Replace, State

class Verdict(Enum):
    CLEAR = "clear"
    BLOCKED = "blocked"

class Screened(State):
    verdict: Replace[Verdict]

screening = Flow("screening", Screened)

@screening.pure(writes=[Screened.verdict])
def screen(state, ctx):
    return Screened.verdict.set(Verdict.BLOCKED)

screening.chain(START, screen, END)
"""
CLAIMS = """
from vidima import END, START, Flow, Replace, State

class Claim(State):
    is_blocked: Replace[bool]

claims = Flow("claims", Claim)
check = claims.call(
    "check",
    screening,
    into=lambda child: Claim.is_blocked.set(child.verdict == Verdict.BLOCKED),
    writes=[Claim.is_blocked],
)
claims.chain(START, check, END)
"""
RUN = """
import django
django.setup()
from tests.harness import Handle, work
import vidima
thread = vidima.start("claims", {})
work()
print(Handle(thread).state["is_blocked"])
"""


def write(installation, files):
    for name, text in files.items():
        (path := installation.directory / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    installation.environment["VIDIMA_FLOWS"] = ",".join(
        str(installation.directory / name) for name in files if files[name]
    )
    installation.migrate()


@pytest.mark.parametrize(
    "files",
    [
        {"screening.py": SCREENING, "claims.py": f"from screening import Verdict, screening\n{CLAIMS}"},
        {"old.py": SCREENING, "claims.py": SCREENING + CLAIMS},
    ],
    ids=["imported", "copied"],
)
def test_a_parent_gets_its_childs_state_in_the_classes_that_it_knows(installation, files):
    write(installation, files)
    assert installation.run_python(RUN) == "True\n"


@pytest.mark.parametrize("module", ["screening", "desk.screening"])
def test_a_file_that_is_also_imported_has_one_copy_of_its_classes(installation, module):
    write(installation, {"desk/__init__.py": "", f"{module.replace('.', '/')}.py": SCREENING})
    installation.environment["PYTHONPATH"] = (
        f"{installation.directory}:{installation.environment.get('PYTHONPATH', '')}"
    )
    code = f"from workflow.runtime.registry import flows\n(flow,) = flows()\nimport {module}"
    assert installation.run_python(f"{code}\nprint(flow is {module}.screening)") == "True\n"


def test_a_file_with_the_name_of_another_module_is_loaded_without_replacing_it(installation):
    write(installation, {"workflow.py": SCREENING})
    assert "screening" in installation.run("check").stdout


@pytest.mark.parametrize("module", ["desk.flows", "flows"])
def test_an_old_copy_does_not_hide_the_new_one(installation, module):
    path = f"{module.replace('.', '/')}.py"
    newer = SCREENING.replace("Screened)\n", "Screened, version=2)\n")
    files = {"old/desk/__init__.py": "", "desk/__init__.py": "", f"old/{path}": SCREENING, path: newer}
    write(installation, files)
    installation.environment["VIDIMA_FLOWS"] = f"old/{path},{module}"
    assert installation.run_python("from workflow.runtime.registry import flows\nprint(len(flows()))") == "2\n"


def test_two_copies_of_a_version_with_other_code_are_refused(installation):
    write(
        installation, {"old.py": SCREENING, "new.py": SCREENING.replace("set(Verdict.BLOCKED)", "set(Verdict.CLEAR)")}
    )
    assert "Two different flows are both screening version 1" in installation.run("check", check=False).stderr
