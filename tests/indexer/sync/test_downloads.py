"""Runs whose URLs are silent, shared, very long, forbidden, or replaced by a placeholder."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.images import make_png, write_files
from harness.programs import start_server, wait_until
from serupa.errors import SerupaError
from serupa.indexer.sources import http_client
from tests.support.collections import get_counts
from tests.support.manifests import (
    get_records_by_url_path,
    index_private_urls,
    make_route,
    make_url_rows,
)
from tests.support.watching import start_watcher


@pytest.fixture
def release_event(server, monkeypatch):
    """`/slow` answers only once this event is set."""
    monkeypatch.setattr(http_client, "_DEFERRAL_TIMEOUT_SECONDS", 0.5)
    event = threading.Event()
    server.routes["/slow"] = lambda request: (
        event.wait(60) and request.send_reply(200, make_png(40))
    )
    yield event
    event.set()


@pytest.mark.parametrize("is_redirect", [False, True])
@pytest.mark.parametrize("count", [2, 6])
def test_a_placeholder_replaces_no_image_until_pruned(
    collection, server, write_manifest, is_redirect, count
):
    index_private_urls(collection, write_manifest(*make_url_rows(7)))
    placeholder = make_route(302, Location="/11") if is_redirect else make_png(11)
    server.routes |= {f"/{number}": placeholder for number in range(count)} | {"/6": make_png(30)}
    for expected_change_count in (1, 0):
        report = collection.index()
        assert report.changed == expected_change_count
        assert report.withheld.startswith(f"{count} of the URLs ({server.url}/0, {server.url}/1")
        assert collection.search(make_png(0))[0].distance == 0
    assert get_counts(collection.index(prune=True)) == {"changed": count}
    server.routes["/6"] = placeholder
    assert "1 of the URLs" in collection.index().withheld


def test_urls_that_had_one_image_may_change_together(collection, server, write_manifest):
    server.routes["/1"] = server.routes["/0"]
    index_private_urls(collection, write_manifest(*make_url_rows(5)))
    server.routes |= {"/0": make_png(30), "/1": make_png(30)}
    assert get_counts(collection.index()) == {"changed": 2}


def test_rows_that_share_a_url_share_its_requests(collection, server, write_manifest):
    manifest = write_manifest(*(f"@/0,{number}" for number in range(300)), header="url,sku")
    assert get_counts(index_private_urls(collection, manifest)) == {"added": 300}
    assert get_counts(collection.index()) == {}
    assert server.request_log == [("/0", 200), ("/0", 304)]
    server.routes["/0"] = make_png(30)
    assert get_counts(collection.index(prune=True)) == {"changed": 300}
    assert (collection.duplicates(), len(server.request_log)) == ([], 6)


def test_very_long_urls_are_stored(collection, server, write_manifest):
    signature = random.Random(0).randbytes(4000).hex()
    paths = [f"/{signature}?{number}" for number in range(3)]
    server.routes |= {paths[0]: make_png(20), paths[1]: make_png(21)}
    manifest = write_manifest(*(f"@{path}" for path in paths))
    assert get_counts(index_private_urls(collection, manifest)) == {"added": 2}
    assert list(collection.list_skipped()) == [server.url + paths[2]]
    assert get_counts(collection.index()) == {}
    with collection.media.open_original(2).file as file:
        assert file.read() == make_png(21)
    assert get_counts(collection.index(write_manifest(f"@{paths[0]}"))) == {"removed": 1}
    assert (list(get_records_by_url_path(collection, server)), collection.list_skipped()) == (
        paths[:1],
        {},
    )


def test_a_forbidden_url_does_not_block_a_new_encoder(collection, server, write_manifest, caplog):
    index_private_urls(collection, write_manifest(*make_url_rows(3)))
    working_routes = dict(server.routes)
    server.routes = dict.fromkeys(working_routes, make_route(403))
    with pytest.raises(SerupaError, match="3 of the images"):
        collection.add_encoder("ltp")
    server.routes = working_routes | {"/0": make_route(403)}
    collection.add_encoder("ltp")
    assert "thumbnails were embedded" in caplog.text
    assert collection.search(make_png(0), encoder="ltp")[0].plain_distance > 0
    assert get_counts(collection.index()) == {}

    server.routes = working_routes
    assert get_counts(collection.index()) == {"changed": 1}
    hit = collection.search(make_png(0), encoder="ltp")[0]
    assert (hit.id, hit.plain_distance, get_counts(collection.index())) == (1, 0, {})


@pytest.mark.slow
def test_other_rows_are_searchable_while_a_url_is_silent(
    collection, write_manifest, release_event, caplog
):
    collection.create(encoder="lbp")
    manifest = write_manifest("@/slow", "@/absent", *make_url_rows(12))
    with ThreadPoolExecutor() as executor:
        future = executor.submit(index_private_urls, collection, manifest)
        wait_until(lambda: collection.get_info().images == 12)
        release_event.set()
    assert (get_counts(future.result()), future.result().skipped) == ({"added": 13}, 1)
    assert ["/absent" in message for message in caplog.messages] == [True]


@pytest.mark.slow
def test_a_slow_new_url_is_still_recognized_as_a_move(
    collection, server, write_manifest, release_event
):
    server.routes["/0"] = make_png(40)
    index_private_urls(collection, write_manifest("@/0"))
    threading.Timer(2, release_event.set).start()
    assert get_counts(collection.index(write_manifest("@/slow"))) == {"moved": 1}


@pytest.mark.slow
def test_a_slow_url_counts_towards_a_placeholder(collection, server, write_manifest, release_event):
    send_slowly, server.routes["/slow"] = server.routes["/slow"], make_png(30)
    index_private_urls(collection, write_manifest("@/slow", *make_url_rows(5)))
    server.routes |= {"/slow": send_slowly, "/0": make_png(40)}
    threading.Timer(2, release_event.set).start()
    report = collection.index()
    assert (report.changed, report.withheld[:13]) == (0, "2 of the URLs")


@pytest.mark.slow
def test_a_silent_url_does_not_delay_a_watched_directory(
    collection, write_manifest, release_event, tmp_path
):
    directory = write_files(tmp_path / "images", {"a.png": 50})
    locations = directory, write_manifest("@/slow", "@/0")
    with start_watcher(collection, *locations, encoder="lbp", allow_private=True) as reports:
        write_files(directory, {"b.png": 51})
        wait_until(lambda: len(reports) == 2)
        assert len(collection.list_skipped()) == 1
        release_event.set()
        wait_until(lambda: len(reports) == 3)
    assert list(map(get_counts, reports)) == [{"added": 2}, {"added": 1}, {"added": 1}]


@pytest.mark.slow
@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_a_silent_url_does_not_delay_other_previews(
    collection, server, write_manifest, release_event, tmp_path
):
    directory = write_files(tmp_path / "images", {"a.png": 50})
    release_event.set()
    index_private_urls(collection, [directory, write_manifest("@/slow", "@/0")])
    release_event.clear()
    ids = {record.path.rpartition("/")[2]: record.id for record in collection.images()}
    with start_server(collection.directory) as service, ThreadPoolExecutor(24) as executor:
        futures = [
            executor.submit(service.get, f"/images/{ids['slow']}/preview") for _ in range(24)
        ]
        time.sleep(0.5)
        for name, seed in {"a.png": 50, "0": 0}.items():
            assert service.get(f"/images/{ids[name]}/file").content == make_png(seed)
        assert not any(future.done() for future in futures)
        thumbnail = service.get(f"/images/{ids['slow']}/thumbnail").content
        assert {future.result().content for future in futures} == {thumbnail}


def test_a_placeholder_at_a_new_query_replaces_no_image(collection, server, write_manifest):
    index_private_urls(collection, write_manifest(*make_url_rows(5)))
    server.routes |= dict.fromkeys(["/0?v=2", "/1?v=2"], make_png(11))
    report = collection.index(write_manifest("@/0?v=2", "@/1?v=2", *make_url_rows(5)[2:]))
    assert (report.added, report.removed, report.withheld[:13]) == (0, 0, "2 of the URLs")
