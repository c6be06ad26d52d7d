import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=60_000)

QUIET = ["--disable-gpu", "--disable-background-networking", "--disable-component-update", "--disable-quic"]
EXPECTED = re.compile(
    "/font-roboto/"  # Under a path prefix, TensorBoard misses its own fonts.
    "|ERR_CONNECTION_RESET"  # One test cuts the connection itself.
    "|status of 400"  # The console lacks the reason, so each refusal is judged by its response.
    "|incident: the run has no"  # The page may ask for the chain of an incident that the next report replaces.
    "|/facts.*: no such folder"  # One test moves a run away while the page shows its facts.
)


@pytest.fixture
def page():
    program = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    assert program, "these tests need chromium on the PATH, or its path in CHROMIUM"
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program, args=QUIET).new_page()
        page.set_viewport_size({"width": 1280, "height": 900})
        page.set_default_timeout(60_000)
        errors = []
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on(
            "console", lambda message: message.type == "error" and errors.append(f"{message.text} {message.location}")
        )
        page.on("response", lambda answer: answer.status == 400 and errors.append(f"{answer.url} {answer.text()}"))
        page.on("dialog", lambda dialog: errors.append("markup from a file ran"))
        yield page
    assert [error for error in errors if not EXPECTED.search(error)] == []
