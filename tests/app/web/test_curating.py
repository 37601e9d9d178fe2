"""Editing and reviewing a collection on the page."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Event

import pytest
from playwright.sync_api import expect

from harness.images import make_png, write_files
from harness.programs import run_cli, start_server
from serupa import Collection
from tests.support.browsing import (
    assert_first_result,
    assert_results,
    choose_query_file,
    sign_in,
    wait_for_images,
)


@pytest.fixture
def owner_client(page, images, tmp_path):
    """A client of a public service, to which `page` has signed in with the write key."""
    write_files(images, {"broken.jpg": b"", "large.png": make_png(1, (900, 600))})
    shutil.copy(images / "kawung/generated-jade-1.jpg", images / "kawung/copy.jpg")
    (images / "parang/generated-soga-1.jpg").rename(images / "tumpal/stray.jpg")
    run_cli("index", images, "--encoder", "ltp", collection=tmp_path / "c")
    with start_server(tmp_path / "c", api_key="k", public=True) as service:
        page.goto(service.url)
        page.locator(".open").first.click()
        expect(page.get_by_role("button", name="Edit", exact=True)).to_be_hidden()
        page.keyboard.press("Escape")
        sign_in(page, "k")
        expect(page.get_by_role("button", name="Add pictures")).to_be_visible()
        yield service


def open_image_by_name(page, name):
    """Filter by the file name `name`, and open the only result in the viewer."""
    page.get_by_label("Key or file name").fill(name)
    page.keyboard.press("Enter")
    expect(page.locator(".path")).to_have_text([name])
    page.locator(".open").click()


def run_with_confirmation(page, action, *, accept):
    """Run `action`, and accept or dismiss its confirmation dialog. Fail if none opens."""
    page.once("dialog", lambda dialog: dialog.accept() if accept else dialog.dismiss())
    with page.expect_event("dialog"):
        action()


def test_add_edit_and_delete_images(page, owner_client, tmp_path):
    page.get_by_role("button", name="Add pictures").click()
    write_files(tmp_path, {"new.png": 7, "notes.txt": b"text"})
    page.get_by_label("Pictures", exact=True).set_input_files(
        [tmp_path / "notes.txt", tmp_path / "new.png"]
    )
    page.get_by_role("combobox", name="Label").fill("gifts")
    page.get_by_role("button", name="Add", exact=True).click()
    expect(page.locator("dialog.small")).to_contain_text(re.compile("1 picture added.*notes.txt"))
    page.get_by_role("button", name="Close").click()
    expect(page.locator("#image-count")).to_have_text("51 images")
    expect(page.get_by_role("checkbox", name="gifts")).to_be_visible()
    open_image_by_name(page, "new.png")
    run_with_confirmation(page, page.get_by_role("button", name="Delete").click, accept=False)
    page.keyboard.press("Escape")
    open_image_by_name(page, "new.png")
    run_with_confirmation(page, page.get_by_role("button", name="Delete").click, accept=True)
    expect(page.locator("#image-count")).to_have_text("50 images")

    open_image_by_name(page, "copy.jpg")
    page.get_by_role("button", name="Edit", exact=True).click()
    page.get_by_label("New field").fill("origin")
    page.get_by_label("Its value").fill("<b>Solo</b>")
    page.keyboard.press("Enter")
    expect(page.locator("#record")).to_contain_text("origin (edited)<b>Solo</b>")
    [image] = owner_client.get("/images?name=copy.jpg").json()["images"]
    assert image["edited"] == ["origin"]
    page.get_by_role("button", name="Delete").click()
    expect(page.locator(".card")).to_be_hidden()
    assert owner_client.get(f"/images/{image['id']}").status_code == 404
    page.get_by_role("button", name="Undo").click()
    expect(page.locator(".card")).to_contain_text("origin: <b>Solo</b>")
    page.locator(".open").click()
    page.get_by_role("button", name="Take edits back").click()
    expect(page.locator("#record")).not_to_contain_text("Solo")
    page.get_by_role("button", name="Undo").click()
    expect(page.locator("#record")).to_contain_text("origin (edited)<b>Solo</b>")


def test_discarding_unsaved_edits_requires_confirmation(page, owner_client, query):
    [image] = owner_client.get("/images?name=stray").json()["images"]
    owner_client.patch(f"/images/{image['id']}", json={"metadata": {"donor": "Raden"}})
    page.goto(f"{owner_client.url}/?label=tumpal")
    page.get_by_role("button", name="stray.jpg").first.click()
    page.get_by_role("button", name="Edit", exact=True).click()
    donor_input = page.get_by_role("textbox", name="donor")
    donor_input.fill("Kartini")
    page.get_by_role("combobox", name="Label").fill("gifts")
    button_clicks = [page.get_by_role("button", name=name).click for name in ("Previous", "Close")]
    for navigate in (*button_clicks, partial(page.evaluate, "history.back()")):
        run_with_confirmation(page, navigate, accept=False)
        expect(donor_input).to_have_value("Kartini")
    page.get_by_label("New field").fill("Donor")
    page.get_by_label("Its value").press_sequentially("x\n")
    expect(page.locator(".editor")).to_contain_text("It has that field already")
    page.get_by_label("New field").clear()
    page.get_by_label("Its value").clear()
    page.get_by_role("button", name="Save").click()
    expect(page.locator("#record")).to_contain_text(re.compile("gifts.*Kartini"))
    page.get_by_role("button", name="Undo").click()
    expect(page.locator("#record")).to_contain_text(re.compile("Labeltumpal.*Raden"))
    assert owner_client.get(f"/images/{image['id']}").json()["edited"] == ["donor"]

    page.get_by_role("button", name="Edit", exact=True).click()
    page.get_by_role("button", name="Close").click()
    choose_query_file(page, "mine.jpg", query)
    assert_first_result(page, "stray.jpg")


def test_pagination_skips_no_result_after_an_edit(page, owner_client, tmp_path):
    for seed in range(3):
        owner_client.post("/images", files={"file": (f"{seed}.png", make_png(seed + 50))})
    page.goto(f"{owner_client.url}/?like=1&where=label!=moved")
    expect(page.locator(".card")).to_have_count(48)
    expected = owner_client.get("/search?like=1&k=99").json()["results"]
    owner_client.patch(f"/images/{expected[0]['id']}", json={"label": "moved"}).raise_for_status()
    page.get_by_role("button", name="Show more").click()
    assert_results(page, expected)


def test_read_key_hides_write_controls_and_sign_out_clears_the_page(page, collection_copy):
    with start_server(collection_copy, api_key="k", read_key="r") as service:
        page.goto(service.url)
        page.get_by_label("API key").press_sequentially("r\n")
        expect(page.get_by_role("button", name="Download CSV")).to_be_visible()
        page.locator(".card", has_text="secret-cost").first.locator(".open").click()
        expect(page.locator("#viewer-actions").get_by_role("button")).to_have_text(["Find similar"])
        page.keyboard.press("Escape")
        page.get_by_role("button", name="Sign out").click()
        page.get_by_role("button", name="Cancel").click()
        expect(page.locator("#error")).to_contain_text("needs its key")
        assert not re.search("secret-cost|kawung", page.content())


def test_review_tabs_list_skipped_files_duplicates_and_label_issues(page, owner_client):
    page.get_by_role("link", name="Skipped files").click()
    expect(page.locator(".row")).to_have_text(re.compile("broken.jpg.*empty"))
    page.get_by_role("link", name="Duplicates").click()
    expect(page.locator(".path")).to_have_text(["copy.jpg", "generated-jade-1.jpg"])
    page.get_by_role("button", name="Delete kawung/copy.jpg").dblclick(delay=150)
    expect(page.locator("#image-count")).to_have_text("49 images")
    last_delete_button = page.get_by_role("button", name="Delete kawung/gen")
    run_with_confirmation(page, last_delete_button.click, accept=True)
    expect(page.locator("#image-count")).to_have_text("48 images")
    page.get_by_role("button", name="Bring back kawung/copy.jpg").click()
    expect(page.locator(".path")).to_have_text(["copy.jpg"])
    page.get_by_role("link", name="Doubtful labels").click()
    mislabeled_card = page.locator(".card", has_text="stray.jpg")
    mislabeled_card.get_by_role("button", name="Relabel it parang").click()
    expect(mislabeled_card.locator(".label")).to_have_text("parang")
    page.get_by_role("button", name="Undo").click()
    expect(mislabeled_card.locator(".label")).to_have_text("tumpal")
    assert owner_client.get("/images?name=stray").json()["images"][0]["edited"] == []


def test_right_to_left_nested_label_ends_on_the_left(page, owner_client):
    owner_client.patch("/images/1", json={"label": "منسوجات/باتيك"}).raise_for_status()
    page.goto(f"{owner_client.url}/?label=منسوجات/باتيك")
    # The cards are rendered again once the page has fetched the user's permissions.
    expect(page.get_by_role("button", name="Add pictures")).to_be_visible()
    parents_box, leaf_box = (
        page.locator(f".card .{name}").bounding_box() for name in ("parents", "label")
    )
    assert leaf_box["x"] + leaf_box["width"] == pytest.approx(parents_box["x"], abs=1)


def test_progress_bar_is_visible_during_indexing(page, owner_client, images, tmp_path):
    page.get_by_label("Key or file name").press_sequentially("new/\n")
    write_files(images, {f"new/{n}.png": 100 + n for n in range(5)})
    resume_event = Event()

    def pause_indexing(stage, done, _):
        if (stage, done) == ("Embedding", 2):
            resume_event.wait(30)

    with Collection(tmp_path / "c") as collection, ThreadPoolExecutor(1) as pool:
        index_future = pool.submit(collection.index, images, progress=pause_indexing)
        try:
            progress_bar = page.get_by_role("progressbar", name="Indexing: 2 of 5")
            expect(progress_bar).to_have_js_property("position", 0.4)
        finally:
            resume_event.set()
        index_future.result()
    expect(page.get_by_role("progressbar")).to_be_hidden()
    expect(page.locator("#image-count")).to_have_text("55 images")
    expect(page.locator(".card")).to_have_count(5)


def test_page_handles_changed_expired_and_deleted_images(page, owner_client, images, tmp_path):
    open_image_by_name(page, "large.png")
    expect(page.locator("#viewer img")).to_have_js_property("naturalWidth", 900)
    page.keyboard.press("Escape")
    run_cli(
        "index",
        write_files(images, {"large.png": make_png(2, (400, 800))}),
        collection=tmp_path / "c",
    )
    (images / "large.png").unlink()
    thumbnail_url_pattern = re.compile(r"/thumbnail\?")
    page.route(thumbnail_url_pattern, lambda route: route.fulfill(status=401), times=1)
    page.get_by_label("Key or file name").fill("large")
    page.keyboard.press("Enter")
    expect(page.locator(".card img")).to_have_js_property("naturalWidth", 128)
    page.locator(".open").click()
    expect(page.locator("#viewer")).to_contain_text("The original is out of reach")
    page.keyboard.press("Escape")
    owner_client.delete("/images", params={"label": "kawung", "confirm": 9}).raise_for_status()
    owner_client.delete(
        f"/images/{owner_client.get('/images?name=large').json()['images'][0]['id']}"
    )
    page.locator(".open").click()
    expect(page.locator("#viewer-problem")).to_have_text("This image has been deleted.")
    page.keyboard.press("Escape")
    page.get_by_role("link", name="Serupa").click()
    expect(page.locator("#image-count")).to_have_text("40 images")
    expect(page.get_by_role("checkbox", name="kawung")).to_have_count(0)
    wait_for_images(page)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_no_view_has_accessibility_violations(page, owner_client, axe, query, scheme):
    def assert_no_violations(ready_selector):
        expect(page.locator(ready_selector).first).to_be_visible()
        violations = page.evaluate("axe.run().then((results) => results.violations)")
        assert [(rule["id"], rule["nodes"][0]["html"]) for rule in violations] == []

    page.emulate_media(color_scheme=scheme)
    page.evaluate(f"{axe}; 0")
    page.get_by_role("checkbox", name="tumpal").check()
    assert_no_violations("#chips li")
    choose_query_file(page, "notes.txt", b"text")
    assert_no_violations("#error")
    choose_query_file(page, "mine.jpg", query)
    assert_no_violations(".distance")
    for role, name, ready_selector in (
        ("button", "Is it in the collection?", ".pair"),
        ("button", "stray.jpg", "#record dd"),
        ("button", "Edit", ".editor"),
        ("button", "Close", "#heading"),
        ("link", "Doubtful labels", ".card"),
        ("link", "Duplicates", ".group"),
        ("link", "Skipped files", ".row"),
        ("button", "Add pictures", "dialog.small"),
    ):
        page.get_by_role(role, name=name).first.click()
        assert_no_violations(ready_selector)
