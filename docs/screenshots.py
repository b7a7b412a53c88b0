"""Writes the manual's screenshots to docs/images/, from a demo in a temporary home: `python -m docs.screenshots`.

It needs the dev dependencies, Chromium and pngquant.
"""

import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from playwright.sync_api import Browser, expect, sync_playwright

from tests.browser import FLAGS, PATIENCE_MS, sign_in
from tests.installation import Installation
from tests.services import CHROMIUM

IMAGES = Path(__file__).parent / "images"
WIDTH = 1280


class Shot(NamedTuple):
    name: str
    start: str
    link: str | None  # words of a link to follow from there
    height: int


SHOTS = {
    "reviewer": [
        Shot("queue", "/review/", None, 585),
        Shot("request", "/review/", "charged twice for my ticket", 1096),
    ],
    "facilities": [Shot("invoice", "/review/", "invoice L-7069", 1060)],
    "operator": [Shot("dashboard", "/", None, 845)],
    "admin": [Shot("reconcile", "/reconcile/", "constant_case", 900)],
    "auditor": [
        Shot("story", "/audit/", "The bakery on Mill Lane", 970),
        Shot("paths", "/audit/paths/", None, 1000),
    ],
}


def photograph(browser: Browser, demo: Installation, role: str) -> None:
    page = browser.new_page(base_url=demo.url, color_scheme="light", locale="en-GB", timezone_id="UTC")
    page.set_default_timeout(PATIENCE_MS)
    sign_in(page, "/", role, demo.passwords[role])
    for shot in SHOTS[role]:
        page.set_viewport_size({"width": WIDTH, "height": shot.height})
        page.goto(shot.start)
        if shot.link:
            page.goto(page.get_by_role("link", name=shot.link).evaluate("link => link.href"))
        path = IMAGES / f"{shot.name}.png"
        command = ["pngquant", "--nofs", "--speed=1", "--strip", "-"]
        small = subprocess.run(command, input=page.screenshot(), stdout=subprocess.PIPE, check=True).stdout
        print(f"{path.name}: {path.write_bytes(small) // 1000} KB")
    page.close()


def main() -> None:
    expect.set_options(timeout=PATIENCE_MS)
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        demo = Installation(Path(directory))
        del demo.environment["VIDIMA_LEASE_SECONDS"]  # the tests' short lease would put retries in the pictures
        try:
            demo.demo()
            browser = playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)
            for role in SHOTS:
                photograph(browser, demo, role)
        finally:
            for process in demo.processes:
                process.kill()


if __name__ == "__main__":
    main()
