"""The page, in Chromium."""

import contextlib
import importlib.util
import os
import shutil

import faults
import pytest

import pumice as pm
from pumice.engine.hooks.locations import named

pytestmark = [pytest.mark.browser, pytest.mark.host]
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which(os.environ.get("CHROMIUM") or "chromium")
    if not chromium or not importlib.util.find_spec("playwright"):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(
            "the viewer's tests need playwright, and Chromium on PATH or in CHROMIUM (apt-get install chromium)"
        )
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=FLAGS) as browser:
        yield browser


@pytest.fixture
def visit(browser, tmp_path, cli):
    """Opens a trace's page. It must ask for nothing else, and raise no error."""
    problems, path = [], tmp_path / "page.html"
    with contextlib.closing(browser.new_context(offline=True, viewport={"width": 1280, "height": 800})) as context:

        def visit(trace, *options):
            assert cli("view", trace.path, "-o", path, "--json", *options) == (0, {"ok": True, "files": [str(path)]})
            page = context.new_page()
            page.set_default_timeout(120_000)
            page.on("pageerror", lambda event: problems.append(event))
            page.on("console", lambda message: message.type == "error" and problems.append(message.text))
            page.on("request", lambda request: request.url.startswith(("data:", "file:")) or problems.append(request))
            page.goto(path.as_uri())
            return page

        yield visit
    assert not problems


def title(page):
    return page.inner_text("#details h2")


def test_page_opens_on_the_wrong_dispatch_and_shows_it(visit, faulty):
    page, finding = visit(faulty), faulty.check().first_wrong
    assert title(page) == f"#{finding.dispatch} {finding.contract}"
    details = page.inner_text("#details")
    for text in finding.problem, finding.variants[0], "Net.layers.1.conv1", "y = self.conv1(x)", "x_width", "write":
        assert text in details
    assert page.locator("#details .histogram").count() >= 3
    red_columns = page.evaluate("""async () => {
        const image = document.querySelector('img[alt="Wrong elements"]');
        await image.decode();
        const pen = new OffscreenCanvas(8, 8).getContext("2d");
        pen.drawImage(image, 0, 0);
        return [...Array(image.naturalWidth).keys()].filter((x) => pen.getImageData(x, 3, 1, 1).data[0] > 200);
    }""")
    assert red_columns == [7]

    maker = faulty[finding.dispatch].group.makers[0][0]
    page.locator("#graph g", has_text=f"#{maker.index} ").click()
    assert title(page) == f"#{maker.index} {maker.name}"
    page.click("#verdict button")
    assert title(page).startswith(f"#{finding.dispatch} ")
    page.fill("#filter", "net.head")
    page.locator(".row").click()
    assert "Net.head" in page.inner_text("#details")


def test_names_from_the_trace_stay_text(visit, tmp_path):
    name = "</script><img src=x onerror=window.owned=1><script>window.owned=1</script><!--$script"
    with named(name):
        trace = faults.record(tmp_path / "<b>t.pmtrace", lambda: pm.log(pm.matrix([[0.0, -1.0], [1.0, 2.0]])))
    page = visit(trace)
    assert name in page.inner_text("#details") and page.inner_text("h1") == "<b>t.pmtrace"
    assert "1 NaN (red), 1 infinite" in page.inner_text("#details")
    assert page.evaluate("[window.owned, document.scripts.length, document.querySelector('img[src=x]')]") == [
        None,
        2,
        None,
    ]


def test_ten_thousand_dispatches_stay_usable(visit, tmp_path):
    def count(x):
        for _ in range(10_000):
            x = x + 1
        return x.sum()

    page = visit(faults.record(tmp_path / "t", count, pm.matrix([0.0]), data=False))
    assert "10,001 dispatches" in page.inner_text("#about")
    assert page.evaluate("document.querySelectorAll('*').length") < 1000
    page.fill("#filter", "#7654")
    page.keyboard.press("ArrowDown")
    assert title(page) == "#7655 add" and page.inner_text(".row[aria-selected=true]").startswith("#7655")
    page.locator("#graph g", has_text="#7654 ").click()
    assert title(page) == "#7654 add"

    def clicked(x):
        page.click("#timeline", position={"x": x, "y": 20})
        return int(title(page).split()[0][1:])

    wide = clicked(1000) - clicked(200)
    page.mouse.wheel(0, -1200)
    page.wait_for_function("() => view[1] - view[0] < total / 10")
    assert 0 <= clicked(1000) - clicked(200) < wide
    page.fill("#filter", "sum")
    page.locator(".row").click()
    assert title(page) == "#10000 sum"


def test_an_empty_trace_has_a_page(visit, tmp_path):
    assert "0 dispatches" in visit(faults.record(tmp_path / "t", list)).inner_text("#about")
