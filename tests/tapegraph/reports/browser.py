"""Opens the HTML report in real browsers, and reads it as a person would."""

import os
import shutil
from contextlib import contextmanager

import pytest

BROWSER = os.environ.get("PAGE_BROWSER", "chromium")
WIDE, PHONE = {"width": 1280, "height": 900}, {"width": 390, "height": 800}
_OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def launched():
    api = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
    if (path := shutil.which(BROWSER)) is None:
        pytest.skip(f"{BROWSER} is not on PATH")
    with api.sync_playwright() as playwright:
        if BROWSER == "chromium":
            browser = playwright.chromium.launch(executable_path=path, args=_OFFLINE)
        else:
            # This channel drives an unpatched Firefox, over WebDriver BiDi.
            browser = playwright.firefox.launch(executable_path=path, channel="moz-firefox")
        yield browser
        browser.close()


def column(page, listing, heading):
    """A name is the text of its button, without the layer that a narrow table puts under it."""
    return page.evaluate(
        """([id, heading]) => {
            const table = document.querySelector(`#${id} table`);
            const index = [...table.tHead.rows[0].cells].findIndex((cell) => cell.textContent === heading);
            const cells = [...table.querySelectorAll("tbody tr:not(.details)")].map((row) => row.cells[index]);
            return cells.map((cell) => (cell.querySelector("button") ?? cell).textContent);
        }""",
        [listing, heading],
    )


def show_all(page, listing):
    if (more := page.locator(f"#{listing} > .more")).is_visible():
        more.click()


def trail(page):
    return page.locator("#trail button").all_text_contents()


def box(page, title):
    return page.locator(f'#treemap [aria-label="{title}"]')


def rectangles(page, selector):
    script = "nodes => nodes.map((node) => node.getBoundingClientRect().toJSON())"
    return page.locator(selector).evaluate_all(script)


def middle(rectangle):
    return rectangle["x"] + rectangle["width"] / 2, rectangle["y"] + rectangle["height"] / 2


def overlap(a, b):
    return a["left"] < b["right"] and b["left"] < a["right"] and a["top"] < b["bottom"] and b["top"] < a["bottom"]


def focus_is_in(page, selector):
    return page.evaluate("selector => document.activeElement.closest(selector) !== null", selector)


def tip(page):
    return page.evaluate(
        "() => (document.getElementById('tip').hidden ? '' : document.getElementById('tip').textContent)"
    )
