"""A smoke test in Firefox. It uses Marionette, since Playwright needs its own Firefox build."""

import pytest
from marionette_driver import By
from marionette_driver.keys import Keys
from marionette_driver.marionette import Marionette

from harness.programs import find_free_port, wait_until
from tests.support.programs import require_program


@pytest.fixture
def firefox(tmp_path):
    # Requests to any host but loopback go to a proxy port on which nothing listens.
    prefs = {"network.proxy.type": 1, "network.proxy.failover_direct": False}
    for scheme in ("http", "ssl"):
        prefs |= {
            f"network.proxy.{scheme}": "127.0.0.1",
            f"network.proxy.{scheme}_port": find_free_port(),
        }
    options = {
        "prefs": prefs,
        "port": find_free_port(),
        "workspace": str(tmp_path),
        "headless": True,
    }
    browser = Marionette(
        bin=require_program("firefox-esr"), gecko_log=str(tmp_path / "log"), **options
    )
    try:
        browser.start_session({"strictFileInteractability": False})
        yield browser
    finally:
        browser.cleanup()


def test_search_crop_identify_and_view(firefox, service, query_file):
    def wait_for_element(selector, condition="element.checkVisibility()"):
        """Return the first match of `selector`, once the JavaScript `condition` is true."""
        script = f"const element = document.querySelector({selector!r});"
        wait_until(lambda: firefox.execute_script(f"{script} return element && {condition};"))
        return firefox.find_element(By.CSS_SELECTOR, selector)

    firefox.navigate(service.url)
    wait_for_element(".card img", "element.naturalWidth")
    wait_for_element("#file", "true").send_keys(str(query_file))
    assert wait_for_element(".distance").text == "0.0000"
    frame = wait_for_element("#frame")
    mouse = firefox.actions.sequence("pointer", "mouse", {"pointerType": "mouse"})
    offset = int(0.45 * frame.rect["width"])
    mouse.pointer_move(-offset, -offset, origin=frame).pointer_down()
    mouse.pointer_move(offset, offset, origin=frame).pointer_up().perform()
    wait_for_element("#box")
    wait_for_element("#identify").click()
    wait_for_element(".pair button").click()
    assert wait_for_element("#viewer-path").text == "generated-soga-1.jpg"
    wait_for_element("#viewer img", "element.naturalWidth")
    firefox.actions.sequence("key", "keys").send_keys(Keys.ESCAPE).perform()
    wait_for_element("#viewer", "!element.open")
    assert wait_for_element("#heading").text == "Yes, it is in the collection"
