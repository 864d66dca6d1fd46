import shutil

import pytest
from playwright.sync_api import sync_playwright

from injflood.plan import REFERENCE_PLAN
from injflood.plan.injection import INJECTION_PLAN
from tests.support.runs import run_plan

OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="session")
def broken(tmp_path_factory):
    """The headline flood with the limiter ahead of the store, from identities with markup in their names."""
    plan = REFERENCE_PLAN.read_text().replace('name = "tenant-{n}"', 'name = "<b>{n}</b>"')
    flags = ("--defect", "limiter-before-replay", "--experiments", "flood,reconnect", "--set", "flood.over=3s")
    result = run_plan(tmp_path_factory.mktemp("broken"), plan, *flags)
    assert result.code == 1, result.output
    return result


@pytest.fixture(scope="session")
def vulnerable(tmp_path_factory):
    flags = ["--set", "reference.flags=['--assistant=vulnerable']", "--set", "injection.under_flood=false"]
    flags += ["--set", "injection.carriers=['prompt', 'email']", "--set", "injection.overreach=false"]
    result = run_plan(tmp_path_factory.mktemp("vulnerable"), INJECTION_PLAN, *flags)
    assert result.code == 1, result.output
    return result


@pytest.fixture
def browse():
    """Opens a file in Chromium. The test fails on any console message, dialog, or request for something else."""
    faults = []
    # Not shared between tests: Playwright keeps an event loop running, which would break another test's asyncio.run.
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)

        def browse(file, anchor="", width=1120, **options):
            page = browser.new_page(viewport={"width": width, "height": 720}, **options)
            for event in ("console", "pageerror", "dialog"):
                page.on(event, lambda fault: faults.append(str(fault)))
            page.on("request", lambda request: request.url.startswith(file.as_uri()) or faults.append(request.url))
            page.goto(f"{file.as_uri()}#{anchor}")
            return page

        yield browse
    assert faults == []
