import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path
from urllib.request import urlopen

import pytest

from tests.installation import CHECKOUT


@pytest.fixture
def installed_command(tmp_path):
    """`vidima` from a wheel, in an environment that borrows this one's dependencies so as to need no network."""
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=CHECKOUT, check=True, capture_output=True)
    environment = tmp_path / "environment"
    venv.create(environment, symlinks=True)
    install = [sys.executable, "-m", "pip", "--python", environment / "bin" / "python", "install"]
    subprocess.run([*install, "--no-deps", "--no-index", *tmp_path.glob("*.whl")], check=True, capture_output=True)
    packages = next(environment.glob("lib/*/site-packages"))
    # Python does not read the .pth files of a folder added this way, so the checkout stays out of reach.
    (packages / "dependencies.pth").write_text(str(Path(pytest.__file__).parents[1]))
    return [environment / "bin" / "vidima"]


@pytest.mark.sqlite
def test_the_wheel_runs_a_users_own_flow_and_styles_its_pages(installation, installed_command):
    installation.command = installed_command
    del installation.environment["PYTHONPATH"]
    shutil.copy(Path(__file__).parent / "flows" / "payout.py", installation.directory / "workflow.py")
    installation.use_flows("workflow.py")
    installation.up()

    # Beside `up`, from another folder, VIDIMA_HOME is enough.
    del installation.environment["VIDIMA_FLOWS"]
    thread = installation.run("start", "payout", "--input", '{"name": "a"}', "--wait", cwd="/").stdout.strip()
    assert installation.show(thread)["status"] == "completed"

    page = urlopen(f"{installation.url}/accounts/login/").read().decode()
    assets = re.findall(r'(?:href|src)="(/static/[^"]+)"', page)
    assert "text/css" in {urlopen(installation.url + asset).headers.get_content_type() for asset in assets}
