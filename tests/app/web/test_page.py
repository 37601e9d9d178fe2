"""Searching and browsing on the page, in real Chromium."""

import base64
import csv
import re
from io import BytesIO

import numpy as np
import pytest
from PIL import ExifTags, Image
from playwright.sync_api import expect

from harness.images import encode_image, make_collage, make_png
from harness.programs import run_cli, start_server
from harness.scenes import make_scene
from tests.support.browsing import (
    assert_first_result,
    assert_results,
    choose_query_file,
    drag_crop_box,
    sign_in,
    wait_for_images,
)


def test_browse_filter_search_view_and_navigate_back(page, service, query):
    page.goto(service.url)
    page.get_by_role("checkbox", name="tumpal").check()
    cards = page.locator(".card")
    expect(cards.locator(".label")).to_have_text(["tumpal"] * 8)
    choose_query_file(page, "mine.jpg", query)
    assert_first_result(page, "generated-soga-1.jpg")
    expect(page.locator("#chips li")).to_have_count(0)
    expect(cards.first).to_contain_text("SKU: <b>002</b>")
    wait_for_images(page)

    cards.first.locator(".open").click()
    viewer = page.locator("#viewer")
    wait_for_images(page, "#viewer img")
    with page.expect_popup() as popup:
        viewer.get_by_role("link", name="Original").click()
    wait_for_images(popup.value, "img")
    page.go_back()
    expect(viewer).to_be_hidden()
    page.go_forward()
    viewer.get_by_role("button", name="Find similar").click()
    neighbor = service.search(query)[1]
    for _ in range(2):
        assert_first_result(page, neighbor["path"].split("/")[1], f"{neighbor['distance']:.4f}")
        page.reload()


def test_examples_facets_ranges_and_grouping_persist_in_the_url(page, product_service, tmp_path):
    page.goto(product_service.url)
    page.get_by_role("button", name="More like this: 03.jpg").click()
    page.get_by_role("button", name="Less like this: 05.jpg").click()
    page.get_by_text("dc:colour", exact=True).first.click()
    expect(page.locator("#facets li", has_text="red")).to_have_text("red35")
    page.get_by_role("checkbox", name="red").press("Space")
    expect(page.get_by_role("checkbox", name="red")).to_be_focused()
    page.locator("summary", has_text="price").click()
    page.get_by_label("price from").fill("10")
    page.get_by_label("price to").fill("60")
    page.keyboard.press("Enter")
    page.get_by_label("Show").select_option("One for each SKU")
    [like], [unlike] = (
        product_service.get(f"/images?name={n}.jpg").json()["images"] for n in ("03", "05")
    )
    where = ["dc:colour:red", "price>=10", "price<=60"]
    parameters = {
        "like": like["id"],
        "unlike": unlike["id"],
        "where": where,
        "group_by": "SKU",
        "k": 48,
    }
    expected = product_service.get("/search", params=parameters).json()["results"]
    for _ in range(2):
        assert_results(page, expected)
        expect(page.locator("#chips li")).to_have_count(6)
        page.reload()
    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").click()
    rows = list(csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines(True)))
    assert [row["path"] for row in rows] == [result["path"] for result in expected]
    assert rows[0]["note"].startswith("'=one")
    page.get_by_role("button", name="Remove price up to 60").click()
    assert_results(
        page,
        product_service.get("/search", params=parameters | {"where": where[:2]}).json()["results"],
    )

    for name, expected_names in (
        ("k-7", ["07.jpg"]),
        ("K-6", ["06.jpg"]),
        ("69.J", ["69.jpg"]),
        ("%", []),
    ):
        page.get_by_label("Key or file name").fill(name)
        page.keyboard.press("Enter")
        expect(page.locator(".path")).to_have_text(expected_names)
    expect(page.get_by_text("Nothing found with these filters.")).to_be_visible()


def test_filter_by_typed_value_and_date_range(page, product_service):
    page.goto(product_service.url)
    page.locator("summary", has_text="SKU").click()
    page.get_by_label("Find a value of SKU").fill("14-A")
    page.keyboard.press("Enter")
    expect(page.locator("#chips li").last).to_contain_text("SKU: 14-a")
    page.locator("summary", has_text="made").click()
    page.get_by_label("made from").fill("2024-02-27")
    page.get_by_label("made to").fill("2024-02")
    page.keyboard.press("Enter")
    expect(page.locator(".path")).to_have_text(["57.jpg", "58.jpg", "59.jpg"])
    page.get_by_label("made to").fill("soon")
    page.keyboard.press("Enter")
    expect(page.locator("#error")).to_contain_text("'soon' is no number or date")


def test_right_to_left_text_ends_on_the_left(page, product_service):
    get_edge_offsets_script = """(element) => {
      const text = element.firstChild;
      return [0, text.length - 1].map((index) => {
        const range = new Range();
        range.setStart(text, index);
        range.setEnd(text, index + 1);
        return range.getBoundingClientRect().left;
      });
    }"""
    page.goto(f"{product_service.url}/?name=03.jpg&where=title:باتيك 2 من جاوة!")
    page.locator(".card .open").click()
    for selector in ("#chips bdi", "#record dd"):
        first_character_x, last_character_x = page.locator(selector, has_text="باتيك").evaluate(
            get_edge_offsets_script
        )
        assert last_character_x < first_character_x


def test_pagination_viewer_navigation_and_scroll_restoration(page, product_service):
    page.goto(product_service.url)
    cards, viewer = page.locator(".card .open"), page.locator("#viewer")
    page.route("**/images?after=*", lambda route: route.fulfill(status=502, body="<h1>"), times=1)
    page.get_by_role("button", name="Show more").press("Enter")
    expect(page.get_by_text("behind its proxy")).to_be_in_viewport()
    page.keyboard.press("Enter")
    expect(cards).to_have_count(70)
    expect(cards.nth(48)).to_be_focused()

    cards.nth(60).click()
    scroll_y = page.evaluate("scrollY")
    viewer.get_by_role("button", name="Find similar").click()
    expect(cards).to_have_count(48)
    cards.nth(46).press("Enter")
    page.keyboard.press("ArrowRight")
    viewer.get_by_role("button", name="Next").click()
    expect(page.locator("#position")).to_have_text("49 of 69")
    viewer.get_by_role("button", name="Close").dblclick()
    expect(viewer).to_be_hidden()
    expect(page).to_have_url(re.compile("similar="))
    cards.nth(3).press("Enter")
    page.keyboard.press("ArrowLeft")
    page.keyboard.press("Escape")
    expect(cards.nth(2)).to_be_focused()
    page.go_back()
    expect(cards).to_have_count(70)
    assert page.evaluate("scrollY") == scroll_y > 1000


def test_identify_shows_a_verified_match_or_none(page, product_service):
    page.goto(product_service.url)
    query_photo, corners = make_scene(
        make_collage(7, (240, 200)), make_collage(99), np.random.default_rng(1)
    )
    choose_query_file(page, "snapshot.tif", encode_image(Image.open(BytesIO(query_photo)), "TIFF"))
    page.get_by_role("button", name="Is it in the collection?").click()
    expect(page.locator("#heading")).to_have_text("Yes, it is in the collection")
    expect(page.locator(".pair button")).to_contain_text("07.jpg")
    image_box, polygon_box = (
        page.locator(f".pair {tag}").first.bounding_box() for tag in ("img", "polygon")
    )
    left = (polygon_box["x"] - image_box["x"]) / image_box["width"] * 800
    assert left == pytest.approx(corners[:, 0].min(), abs=15)
    page.get_by_role("checkbox", name="kind 0").check()
    expect(page.locator("#heading")).to_have_text("Not among the filtered pictures")
    choose_query_file(page, "other.png", encode_image(make_collage(98)))
    page.get_by_role("button", name="Is it in the collection?").click()
    expect(page.locator("#heading")).to_have_text("No, it wasn't found")


@pytest.mark.parametrize("event", ["drop", "paste"])
def test_dropped_or_pasted_file_becomes_the_query(page, service, query, event):
    def dispatch_file_event(data):
        page.evaluate(
            """([event, text]) => {
              const data = new DataTransfer();
              const bytes = Uint8Array.from(atob(text), (c) => c.charCodeAt(0));
              data.items.add(new File([bytes], "<i>a</i>.jpg"));
              dispatchEvent(event === "drop"
                ? new DragEvent(event, {dataTransfer: data})
                : new ClipboardEvent(event, {clipboardData: data}));
            }""",
            [event, base64.b64encode(data).decode()],
        )

    page.goto(service.url)
    dispatch_file_event(b"")
    expect(page.locator("#toast")).to_contain_text("is empty")
    dispatch_file_event(query)
    assert_first_result(page, "generated-soga-1.jpg")
    expect(page.locator("#query-name")).to_have_text("<i>a</i>.jpg")


def test_dropped_directory_shows_an_error(page, service, sample):
    page.goto(service.url)
    devtools = page.context.new_cdp_session(page)
    drag_event = {
        "x": 500,
        "y": 300,
        "data": {"items": [], "files": [str(sample)], "dragOperationsMask": 1},
    }
    wait_for_images(page)
    for event_type in ("dragEnter", "dragOver", "dragOver", "drop"):
        devtools.send("Input.dispatchDragEvent", {"type": event_type, **drag_event})
        page.evaluate("new Promise(requestAnimationFrame)")  # Lets the page handle the event.
    expect(page.locator("#toast")).to_contain_text("That is a folder")


def test_crop_exif_rotated_webp_with_pointer_and_keyboard(page, service, query, sample):
    composite, exif = Image.new("RGB", (192, 96)), Image.Exif()
    composite.paste(Image.open(sample / "kawung/generated-jade-1.jpg"))
    composite.paste(Image.open(BytesIO(query)), (96, 0))
    exif[ExifTags.Base.Orientation] = 3  # Rotated by 180 degrees.
    page.goto(service.url)
    choose_query_file(
        page, "halves.webp", encode_image(composite.rotate(180), "WEBP", exif=exif, lossless=True)
    )
    wait_for_images(page, "#query-image")
    drag_crop_box(page, (0.503, 0.001), (1.1, 1.1))
    expect(page.locator("#box")).to_be_visible()
    expect(page.locator(".card .label").first).to_have_text("parang")

    page.locator("#frame").focus()
    with page.expect_request("**/search?box=0%2C*"):
        for key in ["ArrowLeft"] * 12 + ["Enter"]:
            page.keyboard.press(key)
    expect(page.locator(".card .label").first).to_have_text("kawung")
    page.get_by_role("button", name="Use the whole picture").click()
    expect(page.locator("#box")).to_be_hidden()


def test_request_errors_and_timeouts_show_a_message(page, service, query):
    page.clock.install()
    page.goto(service.url)
    choose_query_file(page, "notes.txt", b"text")
    expect(page.locator("#error")).to_contain_text("not an image")
    page.route("**/preview", lambda route: route.fulfill(status=413, body="<h1>"), times=1)
    choose_query_file(page, "large.jpg", query)
    expect(page.locator("#error")).to_contain_text("too large for the proxy")

    choose_query_file(page, "mine.jpg", query)
    page.locator(".card .open").first.click()
    page.route(re.compile(r"/images/\d+$|/search\?"), lambda route: None)
    with page.expect_request("**/search?*"):
        page.get_by_role("button", name="Find similar").click()
    expect(page.locator("#status")).to_have_text("Loading…")
    page.clock.fast_forward(31_000)
    expect(page.locator("#error")).to_contain_text("takes too long")
    expect(page.locator("#query-image")).to_be_hidden()


def test_mobile_layout_with_touch_and_dark_mode(browser, product_service):
    with browser.new_context(
        viewport={"width": 340, "height": 700}, has_touch=True, is_mobile=True, color_scheme="dark"
    ) as context:
        page = context.new_page()
        page.goto(f"{product_service.url}/?name=long")
        expect(page.locator("body")).to_have_css("background-color", "rgb(23, 20, 15)")
        label = page.locator(".card .label")
        assert label.evaluate("e => e.scrollWidth <= e.clientWidth + 1 && e.textContent") == "end"
        page.locator(".card .open").tap()
        expect(page.locator("#record dd").first).to_be_in_viewport()
        assert "\n" in page.locator("#record dd", has_text="=one").inner_text()
        page.get_by_role("button", name="Close").tap()

        choose_query_file(page, "tall.png", make_png(1, (40, 900)))
        wait_for_images(page, "#query-image")
        frame, devtools = page.locator("#frame").bounding_box(), context.new_cdp_session(page)
        assert frame["width"] > 80
        assert frame["height"] / frame["width"] == pytest.approx(900 / 40, rel=0.02)
        expect(page.locator("html")).to_have_js_property("scrollWidth", 340)

        def send_touch_drag():
            window = page.locator("#window").bounding_box()
            for phase, fraction in (("Start", 0), ("Move", 0.5), ("Move", 1), ("End", None)):
                point = {
                    "x": frame["x"] + 9 + 50 * (fraction or 0),
                    "y": window["y"] + 99 - 60 * (fraction or 0),
                }
                touch = {
                    "type": f"touch{phase}",
                    "touchPoints": [] if fraction is None else [point],
                }
                devtools.send("Input.dispatchTouchEvent", touch)

        send_touch_drag()
        expect(page.locator("#box")).to_be_hidden()
        page.get_by_role("button", name="Draw a box").click()
        send_touch_drag()
        expect(page.get_by_role("button", name="Use the whole picture")).to_be_visible()


def test_best_matching_region_is_outlined(page, collection_copy, sample, query):
    run_cli("index", sample, "--regions", collection=collection_copy)
    with start_server(collection_copy) as service:
        page.goto(service.url)
        choose_query_file(
            page, "corner.png", encode_image(Image.open(BytesIO(query)).crop((48, 48, 96, 96)))
        )
        assert_first_result(page, "generated-soga-1.jpg")
        image_box, region_box = (
            page.locator(f".card .{name}").first.bounding_box() for name in ("picture", "region")
        )
    assert (
        region_box["x"] - image_box["x"]
        == region_box["width"]
        == pytest.approx(image_box["width"] / 2, abs=1)
    )


def test_page_and_api_reference_prompt_for_the_key(page, collection_copy, query_file):
    with start_server(collection_copy, api_key="räksmörgås") as service:
        page.goto(service.url)
        page.get_by_label("API key").fill("räksmörgås")
        page.keyboard.press("Escape")
        expect(page.locator("#error")).to_contain_text("needs its key")
        sign_in(page, "räksmörgås")
        wait_for_images(page)
        expect(page.get_by_role("checkbox", name="tumpal")).to_be_visible()

        page.evaluate("sessionStorage.clear()")
        page.get_by_role("link", name="API").click()
        for key in ("wrong", "räksmörgås"):
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            expect(page.get_by_text("That key was refused.")).to_have_count(int(key == "wrong"))
        operation = page.locator("#operations-images-add_image")
        operation.locator(".opblock-summary-control").click()
        operation.get_by_role("button", name="Try it out").click()
        operation.locator("input[type=file]").set_input_files(query_file)
        operation.get_by_role("button", name="Execute").click()
        expect(operation.locator(".live-responses-table")).to_contain_text('"label": null')


def test_cors_allows_only_the_configured_origin(page, indexed, other_origin):
    post_script = """async ([url, key, bytes]) => {
      const headers = {Authorization: `Bearer ${key}`};
      return fetch(url, {method: "POST", headers, body: new Uint8Array(bytes)})
        .then(async (response) => (await response.json()).status ?? response.status,
              () => "blocked");
    }"""
    with start_server(
        indexed, api_key="k", cors_origins=f"{other_origin}/", max_upload_mb=0.02
    ) as service:
        url = f"{service.url}/search"
        page.goto(other_origin)
        cases = [("k", make_png(1)), ("no", make_png(1)), ("k", b"text"), ("k", bytes(30_000))]
        assert [page.evaluate(post_script, [url, key, list(body)]) for key, body in cases] == [
            200,
            401,
            415,
            413,
        ]
        page.goto(other_origin.replace("127.0.0.1", "localhost"))
        assert page.evaluate(post_script, [url, "k", list(make_png(1))]) == "blocked"
