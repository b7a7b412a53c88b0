import re
from urllib.parse import urlsplit

import pytest

from tests.docs.pages import NAMES, Page

PAGES = {page.path: page for page in map(Page, [*NAMES, "CHANGELOG"])}


def resolves(page, link):
    parts = urlsplit(link)
    target = (page.path.parent / parts.path).resolve() if parts.path else page.path
    return target.exists() and (not parts.fragment or (target in PAGES and parts.fragment in PAGES[target].anchors))


@pytest.mark.parametrize("page", PAGES.values(), ids=lambda page: page.name)
def test_each_link_anchor_and_image_resolves(page):
    in_html = re.findall(r'<(?:img|a|source) [^>]*(?:src|href|srcset)="([^"]+)"', page.text)
    relative = [link for link in (*page.links, *in_html) if not urlsplit(link).scheme]
    assert [link for link in relative if not resolves(page, link)] == []


def test_the_readme_lists_every_page():
    listed = {link for row in Page("README").rows("Reader") for link in re.findall(r"\(docs/(.+)\.md\)", row[1])}
    assert listed == set(NAMES) - {"README"}
