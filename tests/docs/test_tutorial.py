"""Follows the tutorial in one shell. It differs in two things: the port is a free one, and nothing is installed."""

import re
import shlex
import subprocess
import sys

import psutil
import pytest
from playwright.sync_api import expect

from tests.browser import sign_in
from tests.docs.pages import Page
from tests.installation import wait_until_gone
from tests.servers import free_port, wait_until

DONE = "The block has ended."


class Shell:
    def __init__(self, folder, environment):
        self._log, self._before = folder.parent / "shell.log", 0
        with self._log.open("w") as log:
            streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
            self.process = psutil.Popen(["sh", "-e"], cwd=folder, env=environment, text=True, **streams)

    def run(self, commands):
        self._before = len(self._log.read_text())
        print(f"{commands}echo {DONE}", file=self.process.stdin, flush=True)
        self.wait_for(DONE)

    def wait_for(self, output):
        """In what the last block printed. `…` stands for anything."""
        pattern = ".*".join(re.escape(part.strip()) for part in output.split("…"))

        def is_printed():
            assert self.process.poll() is None, "A command failed."
            return re.search(pattern, self._log.read_text()[self._before :], re.DOTALL)

        wait_until(is_printed, f"the output {output!r}")

    def close(self):
        family = self.process.children(recursive=True) if self.process.poll() is None else []
        self.process.communicate(timeout=60)
        wait_until_gone(family)
        print(self._log.read_text())  # pytest shows it if the test failed


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "empty").mkdir()
    return tmp_path / "empty"


@pytest.fixture
def shell(installation, folder, tmp_path):
    """With this checkout's `vidima`, and `pytest`, on its PATH."""
    commands = tmp_path / "bin"
    commands.mkdir()
    for name in ("vidima", "pytest"):
        (commands / name).write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -P -m {name} "$@"\n')
        (commands / name).chmod(0o755)
    environment = {name: value for name, value in installation.environment.items() if not name.startswith("VIDIMA_")}
    environment |= {"PATH": f"{commands}:{environment['PATH']}", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    installation.home = folder / ".vidima"
    shell = Shell(folder, environment)
    shell.run("trap 'kill $! 2>/dev/null; wait' EXIT\n")  # or a failed command would leave the site running
    yield shell
    shell.close()


def approve(page, instructions):
    url, username, password = re.search(r"<(\S+)>.* as `(\S+)` with the password `(\S+)`", instructions).groups()
    sign_in(page, url, username, password)
    page.locator("main tbody a").first.click()
    for shown in ("45", "The garage charged me", "first-amount", "pay"):
        expect(page.locator("main")).to_contain_text(shown)
    page.get_by_role("button", name=re.search(r"\*\*(.+)\*\*", instructions)[1]).click()


@pytest.mark.sqlite
@pytest.mark.browser
def test_the_tutorial_leads_from_an_empty_folder_to_a_verified_thread(installation, folder, shell, page):
    install, *blocks = Page("tutorial").blocks
    assert "pip install" in install.code
    port = str(free_port())

    for language, code, _, lead in blocks:
        code, lead = code.replace("8000", port), lead.replace("8000", port)
        if language == "python":
            (folder / re.search(r"Save this as `(.+)`", lead)[1]).write_text(code)
        elif language == "text":
            shell.wait_for(code)
        else:
            if "sign in as" in lead:
                approve(page, lead)
                completed = "SELECT 1 FROM vidima_workflow_thread WHERE status = 'completed'"
                wait_until(lambda sql=completed: installation.query(sql), "the thread to complete")
            shell.run(code)

    assert len((folder / "payments.log").read_text().splitlines()) == 1
