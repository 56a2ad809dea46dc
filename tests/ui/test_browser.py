"""The Temporal UI, rendered in Chromium. Screenshots are saved in pytest's temporary directory."""

import re
import shutil
from contextlib import suppress

import pytest
from playwright.async_api import Error, async_playwright, expect

import sagas
from sagas.client.dev_server import find_free_port, start_dev_server
from tests.support.backends import wait_for_error, wait_until
from tests.ui import shop
from tests.ui.shop import Order, place_order

CHROMIUM_ARGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
READ_FRAME_SCRIPT = """() => {
    const selectAll = (selector) => [...document.querySelectorAll(selector)];
    return {
        headings: document.readyState === "complete"
            ? selectAll("h3").map((heading) => heading.innerText)
            : [],
        lines: selectAll("li").map((line) => line.innerText),
        tagNames: selectAll("body *").map((element) => element.localName),
    };
}"""


class TemporalUi:
    """Page object for the Temporal UI at `url`."""

    def __init__(self, client, page, url, screenshot_directory):
        self.client = client
        self.page = page
        self._url = url
        self._screenshot_directory = screenshot_directory

    async def open_timeline(self, workflow_id, *patterns):
        """Open the timeline of `workflow_id`, and assert that text matches each of `patterns`."""
        run_id = (await self.client.get_workflow_handle(workflow_id).describe()).run_id
        await self.page.goto(
            f"{self._url}/namespaces/default/workflows/{workflow_id}/{run_id}/timeline"
        )
        for pattern in patterns:
            await expect(self.page.get_by_text(re.compile(pattern)).first).to_be_visible(
                timeout=60_000
            )
        await self.page.screenshot(path=self._screenshot_directory / f"{workflow_id}.png")

    async def read_details(self, workflow_id, headline):
        """Return the rendered list items of the current details, once they contain `headline`.

        Also store the names of the rendered HTML tags in `tag_names`.
        """
        await self.page.locator("a[href$='/user-metadata']").first.click()

        async def read_matching_frame():
            for frame in self.page.frames[1:]:
                # The UI replaces its iframes on refresh, and `evaluate` fails on a detached one.
                with suppress(Error):
                    if headline in (content := await frame.evaluate(READ_FRAME_SCRIPT))["headings"]:
                        return content
            return None

        content = await wait_until(read_matching_frame)
        await self.page.screenshot(path=self._screenshot_directory / f"{workflow_id}-details.png")
        self.tag_names = set(content["tagNames"])
        return [" ".join(line.split()) for line in content["lines"]]


@pytest.fixture(scope="module")
async def ui(tmp_path_factory):
    executable_path = next(
        filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
    )
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    async with await start_dev_server(ui_port=port) as server, async_playwright() as playwright:
        client = await sagas.connect(server.client.service_client.config.target_host)
        browser = await playwright.chromium.launch(
            executable_path=executable_path, args=CHROMIUM_ARGS
        )
        async with sagas.Worker(client, shop), browser:
            page = await browser.new_page(viewport={"width": 1400, "height": 940})
            yield TemporalUi(client, page, url, tmp_path_factory.mktemp("screenshots"))


async def test_ui_shows_steps_and_pivot_of_completed_saga(ui):
    await place_order.run(ui.client, "order-41", Order())

    await ui.open_timeline(
        "order-41", "reserve_stock", "capture_payment.*the pivot", "ship_order.*after the pivot"
    )
    assert await ui.read_details("order-41", "Completed: every step was applied") == [
        "Step 1 reserve_stock: done",
        "Step 2 authorize_payment: done",
        "Step 3 capture_payment, the pivot: done",
        "The pivot was passed: no step is compensated after it",
        "Step 4 ship_order: done",
    ]


async def test_ui_shows_compensations_and_cause_of_rolled_back_saga(ui):
    handle = await place_order.start(ui.client, "order-42", Order(declined="insufficient funds"))
    await wait_for_error(sagas.RolledBack, handle)

    await ui.open_timeline(
        "order-42",
        "CardDeclined: insufficient funds",
        "void_authorization.*compensates step 2, authorize_payment, after CardDeclined",
        "release_stock.*compensates step 1, reserve_stock, after CardDeclined",
    )
    assert await ui.read_details("order-42", "Rolled back: every step was compensated") == [
        "Step 1 reserve_stock: compensated by release_stock",
        "Step 2 authorize_payment: compensated by void_authorization",
        "Step 3 capture_payment, the pivot: rejected CardDeclined: insufficient funds",
    ]


async def test_ui_shows_incident_and_repair_commands_of_stuck_saga(ui):
    handle = await place_order.start(ui.client, "order-43", Order(carrier_down=True))
    await wait_for_error(sagas.Stuck, handle)

    await ui.open_timeline(
        "order-43", "STUCK at ship_order after ConnectionError: waits for an operator"
    )
    lines = await ui.read_details("order-43", "Stuck: it waits for an operator")
    assert "ConnectionError: the carrier does not answer" in lines[4]
    assert "sagas retry order-43 once the fault is fixed" in lines


async def test_ui_does_not_render_user_text_as_markdown(ui):
    text = "` **b** [link](/a) ![image](/b) <u>u</u> a|b \\ `` &amp; www.shop.test\n\n# heading `"
    await wait_for_error(
        sagas.RolledBack, await place_order.start(ui.client, "odd", Order(declined=text))
    )

    await ui.open_timeline("odd", "release_stock")
    lines = await ui.read_details("odd", "Rolled back: every step was compensated")
    assert lines[2].endswith(f"CardDeclined: {' '.join(text.split())}")
    assert ui.tag_names.isdisjoint({"a", "img", "u", "h1"})
