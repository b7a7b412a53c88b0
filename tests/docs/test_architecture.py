import re

import pytest

from tests.docs.pages import NAMES, Page
from tests.installation import CHECKOUT

APPS = ("vidima", "audit", "review", "workflow")
PATH = re.compile(rf"({'|'.join(APPS)}|tests|benchmarks|templates|static|docs|\.ci)/[\w./-]*")


@pytest.mark.parametrize("name", NAMES)
def test_each_path_that_a_page_names_exists(name):
    assert [span for span in Page(name).spans if PATH.fullmatch(span) and not (CHECKOUT / span).exists()] == []


def test_the_map_has_every_package():
    packages = {file.parent for app in APPS for file in (CHECKOUT / app).glob("*/__init__.py")}
    djangos_own = {"migrations", "management", "templatetags", "models"}
    wanted = {f"{package.relative_to(CHECKOUT)}/" for package in packages if package.name not in djangos_own}
    spans = Page("architecture").spans
    assert {package for package in wanted if not any(span.startswith(package) for span in spans)} == set()
