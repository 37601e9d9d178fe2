"""IIIF manifests and collections as URL manifests."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.images import make_png, write_files
from serupa.collection import Collection
from serupa.indexer.metadata.feeds.iiif_image import build_image_url
from tests.support.collections import get_counts
from tests.support.manifests import get_records_by_url_path, index_private_urls, make_route

LEVEL_2 = "http://iiif.io/api/image/2/level2.json"
SIZES = [{"width": 400, "height": 300}, {"width": 2000, "height": 1500}]


@pytest.fixture
def collection(tmp_path):
    with Collection(tmp_path / "collection") as empty_collection:
        yield empty_collection


def make_v3_canvas(body, size=(4000, 3000), **properties):
    page = {"type": "AnnotationPage", "items": [{"type": "Annotation", "body": body}]}
    return {"type": "Canvas", "width": size[0], "height": size[1], "items": [page], **properties}


def make_v3_manifest(url, *image_urls):
    return {
        "id": url,
        "type": "Manifest",
        "label": {"nl": ["Doek"], "en": ["Cloth"]},
        "metadata": [
            {"label": {"en": ["Date"]}, "value": {"none": ["1890"]}},
            {
                "label": {"en": ["Maker"]},
                "value": {"en": ["<p>A &amp; <a href='x'>B</a></p>", "C"]},
            },
        ],
        "items": [
            make_v3_canvas(
                {"id": image, "type": "Image"}, id=f"{url}/{index}", label={"none": ["f"]}
            )
            for index, image in enumerate(image_urls)
        ],
    }


def make_v2_manifest(url, *image_urls):
    canvases = [
        {"@id": f"{url}/{index}", "label": "f", "images": [{"resource": {"@id": image}}]}
        for index, image in enumerate(image_urls)
    ]
    return {
        "@id": url,
        "@type": "sc:Manifest",
        "label": [{"@value": "Doek", "@language": "nl"}, {"@value": "Cloth", "@language": "en-GB"}],
        "metadata": [
            {"label": "Date", "value": 1890},
            {"label": "Maker", "value": "<span>A &amp; B</span>"},
            {"label": "maker", "value": [{"@value": "C"}]},
        ],
        "sequences": [{"canvases": canvases}],
    }


@pytest.mark.parametrize("make_manifest", [make_v2_manifest, make_v3_manifest])
@pytest.mark.parametrize("is_remote", [False, True])
def test_each_canvas_is_an_image(collection, server, tmp_path, make_manifest, is_remote):
    url = f"{server.url}/manifest"
    content = json.dumps(make_manifest(url, f"{server.url}/0", f"{server.url}/1")).encode()
    server.routes["/manifest"] = content
    location = url if is_remote else write_files(tmp_path, {"m.json": content}) / "m.json"
    index_private_urls(collection, location, key_column="manifest")
    records = get_records_by_url_path(collection, server)
    assert [(path, record.key) for path, record in records.items()] == [
        ("/0", url),
        ("/1", f"{url}~2"),
    ]
    assert records["/1"].label == "Cloth"
    assert records["/1"].metadata == {
        "manifest_label": "Cloth",
        "manifest": url,
        "canvas_label": "f",
        "canvas": f"{url}/1",
        "Date": "1890",
        "Maker": ["A & B", "C"],
    }


def test_a_collection_is_traversed_and_a_failing_member_keeps_its_images(
    collection, server, caplog
):
    url = server.url
    image_service = {"id": f"{url}/image", "type": "ImageService3", "profile": "level1"}
    inline_manifest = make_v3_manifest(f"{url}/inline") | {
        "items": [make_v3_canvas({"type": "Image", "service": [image_service]})]
    }
    documents = {
        "/top": {
            "id": f"{url}/top",
            "type": "Collection",
            "items": [{"id": f"{url}/paged"}, {"id": f"{url}/a"}, inline_manifest],
        },
        "/paged": {"@type": "sc:Collection", "first": f"{url}/page-1"},
        "/page-1": {"@type": "sc:Collection", "manifests": [f"{url}/a"], "next": f"{url}/page-2"},
        "/page-2": {
            "@type": "sc:Collection",
            "collections": [{"@id": f"{url}/top"}],
            "members": [{"@id": f"{url}/b"}],
        },
        "/a": make_v3_manifest(f"{url}/a", f"{url}/0", f"{url}/1"),
        "/b": make_v2_manifest(f"{url}/b", f"{url}/2"),
    }
    server.routes |= {path: json.dumps(document).encode() for path, document in documents.items()}
    server.routes["/image/full/1600,/0/default.jpg"] = make_png(20)
    assert get_counts(index_private_urls(collection, f"{url}/top")) == {"added": 4}
    assert sorted(path for path, _ in server.request_log) == sorted(
        [*documents, "/0", "/1", "/2", "/image/full/1600,/0/default.jpg"]
    )

    for route in (make_route(503), b"<html>Maintenance</html>"):
        server.routes["/b"] = route
        report = collection.index()
        assert (report.removed, f"{url}/b is unavailable" in report.withheld) == (0, True)
        assert caplog.messages[-1].startswith(f"Skipped {url}/b")
    assert get_counts(collection.index(prune=True)) == {"removed": 1}


@pytest.mark.parametrize(
    ("service", "image_size", "expected_url"),
    [
        (
            {"type": "ImageService3", "profile": "level1"},
            (4000, 3000),
            "s/full/1600,/0/default.jpg",
        ),
        ({"type": "ImageService3", "maxWidth": 1000}, (3000, 4000), "s/full/750,/0/default.jpg"),
        ({"type": "ImageService3"}, (40_000, 2000), "s/full/4096,/0/default.jpg"),
        ({"type": "ImageService3"}, (800, 600), "s/full/max/0/default.jpg"),
        ({"profile": LEVEL_2}, (800, 600), "s/full/full/0/default.jpg"),
        ({"profile": [LEVEL_2, {"maxArea": 120_000}]}, (800, 600), "s/full/400,/0/default.jpg"),
        ({"profile": LEVEL_2}, ("4000", "3000"), "s/full/1600,/0/default.jpg"),
        (
            {"@context": "http://iiif.io/api/image/1/context.json"},
            (9, 9),
            "s/full/full/0/native.jpg",
        ),
        ({"type": "ImageService3", "profile": "level0"}, (4000, 3000), "static"),
        (
            {"type": "ImageService3", "profile": "level0", "sizes": SIZES},
            (4000, 3000),
            "s/full/2000,1500/0/default.jpg",
        ),
        ({"type": "AuthProbeService2"}, (4000, 3000), "static"),
    ],
)
def test_the_requested_size_is_one_that_the_service_supports(service, image_size, expected_url):
    image = {"id": "static", "type": "Image", "service": [{"id": "s/", **service}]}
    choice = {"type": "Choice", "items": [image, {"id": "x-ray", "type": "Image"}]}
    assert build_image_url(make_v3_canvas(choice, image_size)) == expected_url


def test_a_derivative_or_a_region_is_requested_at_the_full_images_scale():
    service = {"id": "s", "type": "ImageService3"}
    image = {"id": "thumbnail", "type": "Image", "width": 200, "height": 150, "service": service}
    assert build_image_url(make_v3_canvas(image)) == "s/full/1600,/0/default.jpg"
    selector = {"type": "ImageApiSelector", "region": "2000,0,2000,3000"}
    half = {"type": "SpecificResource", "source": image, "selector": selector}
    assert build_image_url(make_v3_canvas(half)) == "s/2000,0,2000,3000/1200,/0/default.jpg"


def test_a_canvas_without_an_image_has_no_url():
    assert build_image_url(make_v3_canvas({"id": "film.mp4", "type": "Video"})) is None


NAMES = "id type items body images resource service profile width height sizes maxArea".split()  # noqa: SIM905
JSON_VALUES = st.recursive(
    st.sampled_from([None, 0, -1, 3000, 1e400, "Image", "ImageService3", "level0"]),
    lambda values: st.lists(values, max_size=2) | st.dictionaries(st.sampled_from(NAMES), values),
)


@given(st.dictionaries(st.sampled_from(NAMES), JSON_VALUES), JSON_VALUES)
def test_a_malformed_canvas_gives_a_url_or_none(service, size):
    image = {"id": "static", "width": size, "service": {"type": "ImageService3", **service}}
    url = build_image_url(make_v3_canvas(image))
    assert url == "static" or url.endswith("/0/default.jpg")
