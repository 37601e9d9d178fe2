"""Tests text queries, relevance feedback and rankings with the default encoder."""

import json

import pytest
from PIL import Image, ImageDraw
from playwright.sync_api import expect

import serupa
from harness.programs import run_cli, start_server
from tests.support.browsing import assert_results

pytestmark = pytest.mark.pretrained

COLORS = ("red", "green", "blue", "yellow")
SIDE_COUNTS = {"circle": 100, "triangle": 3, "square": 4}


@pytest.fixture(scope="module")
def shapes_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("shapes")
    for shape, side_count in SIDE_COUNTS.items():
        (directory / "images" / shape).mkdir(parents=True)
        for color in COLORS:
            for radius in (60, 90):
                image = Image.new("RGB", (224, 224), "white")
                ImageDraw.Draw(image).regular_polygon((112, 112, radius), side_count, fill=color)
                image.save(directory / "images" / shape / f"{color} {radius}.png")
    run_cli("index", directory / "images", "--encoder", "lbp", collection=directory / "collection")
    message = run_cli(
        "search", "--text", "a circle", collection=directory / "collection", expect_success=False
    ).stderr
    assert "`serupa encoders add semantic`" in message
    run_cli("encoders", "add", "semantic", collection=directory / "collection")
    return directory


@pytest.fixture(scope="module")
def service(shapes_directory):
    # The model cache is empty, since the collection stores the text encoder. Imports are logged.
    with start_server(
        shapes_directory / "collection",
        cache=shapes_directory / "none",
        env={"PYTHONPROFILEIMPORTTIME": "1"},
    ) as client:
        yield client


def send_search(service, **parameters):
    return service.get("/search", params=parameters).raise_for_status().json()


def get_shape_colors(results):
    return {result["path"].rpartition(" ")[0] for result in results}


def test_text_query_selects_the_encoder_that_supports_text(service):
    for shape in SIDE_COUNTS:
        for color in COLORS:
            document = send_search(service, text=f"a {color} {shape}", k=2)
            assert get_shape_colors(document["results"]) == {f"{shape}/{color}"}
    assert document["encoder"] == "semantic"
    assert get_shape_colors(send_search(service, text="blue", label="square", k=2)["results"]) == {
        "square/blue"
    }
    assert len(send_search(service, text="blue", group_by="label")["results"]) == 3
    log_lines = service.log_path.read_text().splitlines()
    assert "torch" not in {line.rpartition("|")[2].strip() for line in log_lines}


@pytest.mark.parametrize("text", ["красный треугольник", "赤い三角形", "红色三角形", "مثلث أحمر"])
def test_text_may_be_in_any_script(service, text):
    assert get_shape_colors(send_search(service, text=text, k=2)["results"]) == {"triangle/red"}


def test_text_combines_with_an_image_and_with_relevance_feedback(service, shapes_directory):
    image = (shapes_directory / "images/triangle/red 60.png").read_bytes()
    [red] = service.search(image, k=1, text=" ", encoder="semantic")
    assert red["distance"] == 0
    assert get_shape_colors(service.search(image, text="green", k=1)) == {"triangle/green"}

    def sum_red_ranks(**examples):
        circles = send_search(service, text="a circle", label="circle", **examples)["results"]
        return sum(result["rank"] for result in circles if "red" in result["path"])

    assert sum_red_ranks(like=red["id"]) < sum_red_ranks() <= sum_red_ranks(unlike=red["id"])
    [first] = send_search(service, text="a circle", k=1)["results"]
    others = send_search(service, text="a circle", unlike=first["id"], k=7)["results"]
    assert {result["label"] for result in others} == {"circle"}


@pytest.mark.parametrize(
    ("parameters", "field"),
    [
        ({}, "query"),
        ({"text": "a circle", "encoder": "lbp"}, "encoder"),
        ({"text": "cat " * 64}, "text"),
        ({"text": "a " * 600}, "text"),
        ({"like": 1, "unlike": 1}, "unlike"),
        ({"like": 1, "ranking": "best"}, "ranking"),
    ],
)
def test_validation_error_names_the_field(service, parameters, field):
    response = service.get("/search", params=parameters)
    assert (response.status_code, response.json()["errors"][0]["field"]) == (422, field)


def test_default_ranking_depends_on_the_encoder_and_the_query(service):
    def get_ranking(**parameters):
        document = send_search(service, like=1, **parameters)
        is_plain = all(
            result["distance"] == result["plain_distance"] for result in document["results"]
        )
        assert is_plain == (document["ranking"] == "plain")
        return document["ranking"]

    assert get_ranking() == get_ranking(encoder="semantic", ranking="plain") == "plain"
    assert get_ranking(encoder="semantic") == "context"
    assert get_ranking(encoder="semantic", max_distance=2) == get_ranking(text="red") == "plain"
    assert get_ranking(encoder="semantic", max_distance=2, ranking="context") == "context"


def test_command_line_and_python_agree_with_http(service, shapes_directory):
    parameters = {"text": "yellow", "like": [1, 2], "unlike": [9], "folder": "square"}
    expected = [
        (result["id"], result["distance"], result["plain_distance"])
        for result in send_search(service, **parameters)["results"]
    ]
    assert len(expected) >= 7
    flags = "--text", "yellow", "--like", 1, "--like", 2, "--unlike", 9, "--folder", "square"
    output = json.loads(
        run_cli("search", *flags, "--json", collection=shapes_directory / "collection").stdout
    )
    assert [
        (result["id"], result["distance"], result["plain_distance"]) for result in output["results"]
    ] == expected
    with serupa.Collection(shapes_directory / "collection") as collection:
        assert [
            (hit.id, hit.distance, hit.plain_distance) for hit in collection.search(**parameters)
        ] == expected


def test_copied_collection_supports_text_and_ranking_changes(
    shapes_directory, tmp_path, database_url
):
    with (
        serupa.Collection(shapes_directory / "collection") as source,
        serupa.Collection(tmp_path, database_url=database_url) as copy,
    ):
        source.copy_to(copy)
        expected = copy.search(text="a red square")
        assert expected == source.search(text="a red square")
        assert [(encoder.ranking, encoder.takes_words) for encoder in copy.encoders()] == [
            ("plain", False),
            ("context", True),
        ]
        copy.index(shapes_directory / "images", encoder="semantic", ranking="plain")
        copy.add_encoder("lbp", ranking="context")
        assert [encoder.ranking for encoder in copy.encoders()] == ["context", "plain"]
        assert copy.search(text="a red square") == expected
        copy.index(shapes_directory / "images", encoder="semantic", metric="euclidean")
        assert [hit.id for hit in copy.search(text="a red square")] == [hit.id for hit in expected]


def test_web_page_supports_text_search_and_encoder_selection(page, service):
    page.goto(service.url)
    page.get_by_label("Alike in").select_option("lbp")  # A text query overrides this encoder.
    page.get_by_label("Words to search by").fill("a red triangle")
    page.keyboard.press("Enter")
    assert_results(page, send_search(service, text="a red triangle", k=48)["results"])
    expect(page.get_by_role("option", name="lbp")).to_be_disabled()
    page.get_by_label("Alike in").select_option("Subject")
    page.reload()
    expect(page.get_by_label("Words to search by")).to_have_value("a red triangle")
    expect(page.locator(".card .label").first).to_have_text("triangle")
