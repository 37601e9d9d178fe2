"""The command line, HTTP and Python take the same options, and give the same results."""

import inspect
import json

import pytest
import typer.main
from typer.testing import CliRunner

import serupa
from harness.images import write_files
from serupa.app.cli.main import cli
from serupa.errors import InvalidValueError

COMMANDS = typer.main.get_command(cli).commands
CLI_ONLY = {"as_json", "as_csv", "collection"}
PYTHON_ONLY = {"progress", "vector", "stop", "max_download_mb", "max_megapixels"}


@pytest.fixture(scope="module")
def python_collection(indexed):
    with serupa.Collection(indexed) as collection:
        yield collection


@pytest.fixture(scope="module")
def openapi_paths(service):
    return service.get("/openapi.json").json()["paths"]


def get_keywords(function):
    parameters = inspect.signature(function).parameters.values()
    return {item.name for item in parameters if item.kind is item.KEYWORD_ONLY} - PYTHON_ONLY


def get_cli_options(command):
    return {item.name for item in command.params if item.param_type_name == "option"} - CLI_ONLY


def to_text_values(options):
    """Return each option's values as a list of strings, as a URL and a command line take them."""
    return {
        name: [",".join(map(str, value))]
        if isinstance(value, tuple)
        else [str(item) for item in (value if isinstance(value, list) else [value])]
        for name, value in options.items()
    }


def invoke_cli(command, query_file, collection_directory, options):
    arguments = [command, str(query_file), "--json", "--collection", str(collection_directory)]
    for name, values in to_text_values(options).items():
        flag = "-k" if name == "k" else f"--{name.replace('_', '-')}"
        arguments += [argument for value in values for argument in (flag, value)]
    return CliRunner().invoke(cli, arguments)


@pytest.mark.parametrize(
    ("method", "command", "route", "other_names"),
    [
        ("search", "search", "post /search", set()),
        ("identify", "identify", "post /identify", set()),
        ("classify", "classify", "post /classify", set()),
        ("doubts", "doubts", "get /doubts", set()),
        ("values", "fields", "get /fields/{field}", {"set_type", "unparsed"}),
        ("export", "export", "get /export", {"format"}),
        ("remove_matching", "delete", "delete /images", {"key"}),
    ],
)
def test_an_operation_has_the_same_options_in_all_three_interfaces(
    openapi_paths, method, command, route, other_names
):
    http_method, path = route.split()
    parameters = openapi_paths[path][http_method]["parameters"]
    http_options = {parameter["name"] for parameter in parameters if parameter["in"] == "query"}
    keywords = get_keywords(getattr(serupa.Collection, method))
    assert len(keywords) >= 3
    assert get_cli_options(COMMANDS[command]) - other_names == keywords
    assert http_options - other_names == keywords


@pytest.mark.parametrize(
    ("function", "command", "cli_only"),
    [
        (serupa.Collection.index, COMMANDS["index"], {"watch", "every"}),
        (serupa.Collection.watch, COMMANDS["index"], {"watch", "dry_run"}),
        (serupa.Collection.create, COMMANDS["create"], set()),
        (serupa.Collection.add_encoder, COMMANDS["encoders"].commands["add"], set()),
        (serupa.train, COMMANDS["train"], set()),
        (serupa.evaluate, COMMANDS["evaluate"], set()),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_an_offline_operation_has_the_same_options_in_python_and_the_cli(
    function, command, cli_only
):
    assert get_cli_options(command) - cli_only == get_keywords(function)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"k": 5, "offset": 3},
        {"box": (8, 16, 64, 48)},
        {"max_distance": 0.0},
        {"label": ["kawung", "tumpal"], "folder": "kawung"},
        {"where": ["SKU:001"], "ranking": "context"},
        {"group_by": "label", "encoder": "ltp"},
        {"like": [3, 4], "unlike": 40},
    ],
    ids=str,
)
def test_search_gives_the_same_results_in_all_three_interfaces(
    python_collection, service, indexed, query_file, query, options
):
    hits = python_collection.search(query_file, **options)
    http_results = service.search(query, **to_text_values(options))
    cli_results = json.loads(invoke_cli("search", query_file, indexed, options).stdout)["results"]
    assert hits
    assert (hits == python_collection.search(query_file)) == (not options)
    assert cli_results == http_results
    assert [(result["id"], result["distance"]) for result in http_results] == [
        (hit.id, hit.distance) for hit in hits
    ]


def test_classify_gives_the_same_scores_in_all_three_interfaces(
    python_collection, service, indexed, query_file, query
):
    options = {"k": 2, "box": (0, 0, 80, 80)}
    scores = python_collection.classify(query_file, **options)
    document = service.post("/classify", content=query, params=to_text_values(options)).json()
    assert json.loads(invoke_cli("classify", query_file, indexed, options).stdout) == document
    assert {item["label"]: item["score"] for item in document["labels"]} == scores
    assert len(scores) == 2


def test_each_interface_names_an_invalid_option_in_its_own_terms(
    python_collection, service, indexed, query_file, query
):
    options = {"group_by": "absent"}
    with pytest.raises(InvalidValueError, match=r"^group_by: .*absent"):
        python_collection.search(query_file, **options)
    assert str(invoke_cli("search", query_file, indexed, options).exception).startswith(
        "--group-by: "
    )
    response = service.post("/search", content=query, params=options)
    assert response.json()["errors"][0]["field"] == "group_by"
    assert "--" not in response.text


@pytest.mark.parametrize(
    ("options", "value"),
    [({"k": 0}, "0"), ({"ranking": "best"}, "best"), ({"where": "red"}, "red")],
)
def test_python_and_http_name_the_invalid_value(python_collection, service, query, options, value):
    with pytest.raises(InvalidValueError, match=f"got '?{value}"):
        python_collection.search(query, **options)
    assert (
        f"got '{value}'" in service.post("/search", content=query, params=options).json()["detail"]
    )


def test_a_box_outside_one_query_image_fails_only_that_query(indexed, query_file, tmp_path):
    small_file = write_files(tmp_path, {"small.png": 1}) / "small.png"
    arguments = [small_file, query_file, "--box", "0,0,90,90", "--json", "--collection", indexed]
    result = CliRunner().invoke(cli, ["search", *map(str, arguments)])
    failure, success = map(json.loads, result.stdout.splitlines())
    assert failure["error"].startswith(f"{small_file}: --box: ")
    assert (len(success["results"]), result.exit_code) == (16, 1)
