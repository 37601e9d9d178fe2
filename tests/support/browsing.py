"""Actions and assertions for tests that drive the page."""

from playwright.sync_api import expect


def choose_query_file(page, name, data):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Choose a picture").click()
    chooser.value.set_files({"name": name, "mimeType": "image/jpeg", "buffer": data})


def sign_in(page, key):
    page.get_by_role("button", name="Sign in").click()
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def drag_crop_box(page, start, end):
    """Drag from `start` to `end`, each an (x, y) in fractions of the query image's size."""
    frame = page.locator("#frame").bounding_box()
    for (x, y), button_action in ((start, page.mouse.down), (end, page.mouse.up)):
        page.mouse.move(frame["x"] + x * frame["width"], frame["y"] + y * frame["height"])
        button_action()


def assert_first_result(page, name, distance="0.0000"):
    expect(page.locator(".card .path").first).to_have_text(name)
    expect(page.locator(".card .distance").first).to_have_text(distance)


def assert_results(page, images):
    """Assert that the grid shows the records `images`, in order."""
    file_names = [image["path"].split("/")[-1] for image in images]
    expect(page.locator(".card .path")).to_have_text(file_names)


def wait_for_images(page, selector=".card img"):
    """Wait until the first image that matches `selector` has loaded."""
    expect(page.locator(selector).first).not_to_have_js_property("naturalWidth", 0)
