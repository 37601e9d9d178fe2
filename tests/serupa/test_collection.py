"""The Python interface."""

import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image
from scipy.spatial.distance import cdist

import serupa
from harness import programs
from harness.images import encode_image, make_noise_image, make_png, write_files

FILES = {f"{'ab'[index % 2]}/{index}.png": index for index in range(12)}
IMAGE = make_noise_image(3)
PIXELS = np.asarray(IMAGE)


@pytest.fixture
def source_directory(tmp_path):
    return write_files(tmp_path / "images", FILES)


@pytest.fixture
def collection(source_directory, tmp_path):
    metadata_path = write_files(tmp_path, {"m.csv": b"path,sku\na,007\nb/1.png,8\n"}) / "m.csv"
    with serupa.Collection(tmp_path / "c") as collection:
        report = collection.index(str(source_directory), encoder="ltp", metadata=metadata_path)
        assert (report.added, report.images, report.withheld) == (12, 12, None)
        yield collection


@pytest.mark.slow
def test_search_and_status_match_the_commands_json(collection, source_directory, tmp_path):
    def run_json_command(*arguments):
        return json.loads(programs.run_cli(*arguments, "--json", collection=tmp_path / "c").stdout)

    results = run_json_command("search", source_directory / "b/3.png")["results"]
    hits = [asdict(hit) | {"edited": []} for hit in collection.search(source_directory / "b/3.png")]
    assert hits == [{name: result[name] for name in hits[0]} for result in results]
    assert asdict(collection.status()) == run_json_command("status") | {
        "skipped": {},
        "deleted": {},
        "excluded": {},
    }


def make_image_with_exif_rotation():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    stored = IMAGE.transpose(Image.Transpose.ROTATE_90)
    stored.info["exif"] = exif.tobytes()
    return stored


@pytest.mark.parametrize(
    "image",
    [
        make_png(3),
        bytearray(make_png(3)),
        IMAGE,
        IMAGE.convert("RGBA"),
        make_image_with_exif_rotation(),
        PIXELS,
        np.asfortranarray(PIXELS),
        PIXELS / 255,
        PIXELS.astype(int),
        PIXELS.astype(np.uint16) * 257,
    ],
    ids=lambda image: type(image).__name__,
)
def test_every_image_input_type_gives_the_same_results(collection, image):
    assert collection.search(image) == collection.search(make_png(3))
    added = collection.add(image)
    assert [hit.id for hit in collection.search(image, max_distance=0)][1:] == [added.id]


def test_a_dark_array_is_not_contrast_stretched(collection):
    dark = PIXELS // 6
    for variant in (dark / 255, dark.astype(int), dark.astype(np.float32)):
        assert collection.embed(variant).tolist() == collection.embed(dark).tolist()


def test_threads_may_share_a_lazily_loaded_pillow_image(collection, source_directory):
    with ThreadPoolExecutor(4) as pool:
        for _ in range(20):
            results = pool.map(collection.search, [Image.open(source_directory / "b/3.png")] * 4)
            assert {hits[0].path for hits in results} == {"b/3.png"}


def test_search_does_not_modify_the_callers_image(collection, tmp_path):
    path = (
        write_files(
            tmp_path, {"large.jpg": encode_image(make_noise_image(3, (2000, 1500)), "JPEG")}
        )
        / "large.jpg"
    )
    with Image.open(path) as image:
        collection.search(image, box=(0, 0, 1000, 1000))
        assert np.array_equal(image, Image.open(path))


def test_vectors_are_what_searches_rank_by(collection):
    collection.remove(2)
    collection.add(make_png(3))
    ids, vectors = collection.vectors()
    assert ids.tolist() == [image.id for image in collection.images()] == [1, *range(3, 14)]
    assert np.array_equal(vectors[-1], collection.embed(make_png(3)))
    expected = dict(zip(ids, cdist(vectors[:1], vectors, "cityblock")[0], strict=True))
    assert {hit.id: hit.distance for hit in collection.search(vector=vectors[0])} == pytest.approx(
        expected
    )
    assert collection.search(like=ids[:2], unlike=None) == collection.search(like=tuple(ids[:2]))
    assert collection.search(like=ids[0]) == collection.search(vector=vectors[0].tolist())[1:]


def test_label_folder_and_where_filters_select_the_matching_images(collection):
    def search_paths(**options):
        return {hit.path for hit in collection.search(make_png(3), **options)}

    in_a = {path for path in FILES if path.startswith("a")}
    assert search_paths(label="a") == search_paths(folder=["a"]) == in_a
    assert search_paths(where={"SKU": "007"}) == in_a
    assert search_paths(where={"sku": [8, "007"]}) == {*in_a, "b/1.png"}
    assert [image.path for image in collection.images(where={"sku": np.int64(8)})] == ["b/1.png"]


def test_group_by_gives_one_hit_for_each_label(collection):
    assert [hit.label for hit in collection.search(make_png(3), group_by="label")] == ["b", "a"]


def test_classify_votes_for_the_label_of_the_identical_image(collection):
    scores = collection.classify(make_png(3))
    assert (list(scores), scores.source) == (["b", "a"], "neighbours")
    assert collection.classify(make_png(3), k=1) == {"b": scores["b"]}


def test_an_upload_stores_its_values_as_text_and_is_a_duplicate_of_its_file(
    collection, source_directory
):
    metadata = {"price": 1.5, "sold": True}
    added = collection.add(source_directory / "a/0.png", label="new", metadata=metadata)
    assert (added.path, added.metadata) == ("0.png", {"price": "1.5", "sold": "true"})
    assert [[copy.id for copy in group] for group in collection.duplicates()] == [[1, added.id]]


def test_a_copy_has_the_uploads_and_not_the_removed_images(collection, tmp_path, database_url):
    added = collection.add(make_png(0), label="new", metadata={"price": 1.5})
    collection.remove(1)
    with pytest.raises(serupa.NotFoundError):
        collection.get(1)
    with serupa.Collection(tmp_path / "copy", database_url=database_url) as copy:
        assert collection.copy_to(copy) == 12
        assert copy.get(added.id) == added
        assert copy.search(make_png(0)) == collection.search(make_png(0))


def test_results_can_be_pickled(collection):
    hits, scores = collection.search(make_png(3)), collection.classify(make_png(3))
    restored_hits, restored_scores = pickle.loads(pickle.dumps((hits, scores)))
    assert (restored_hits, restored_hits.encoder, restored_scores) == (hits, "ltp", scores)


def test_an_unknown_keyword_is_a_type_error(collection):
    with pytest.raises(TypeError, match="labels"):
        collection.search(make_png(3), labels="a")


@pytest.mark.parametrize(
    ("arguments", "parameter"),
    [
        ({"picture": make_png(1), "k": 0}, "k"),
        ({"picture": make_png(1), "box": (1, 2, 3)}, "box"),
        ({"picture": make_png(1), "box": (-1, 0, 5, 5)}, "box"),
        ({"picture": make_png(1), "where": "sku"}, "where"),
        ({"picture": make_png(1), "where": {"sku": []}}, "where"),
        ({"like": [1, 2], "unlike": 2}, "unlike"),
        ({"text": "a cloth"}, "text"),
        ({"picture": PIXELS.transpose(2, 0, 1)}, "picture"),
        ({"picture": 7}, "picture"),
        ({}, "query"),
        ({"vector": [1, 2]}, "vector"),
        ({"vector": [[1], [1, 2]]}, "vector"),
        ({"picture": make_png(1), "label": []}, "label"),
        ({"picture": make_png(1), "where": {"sku": None}}, "where"),
        ({"picture": Image.new("RGB", (0, 0))}, "picture"),
        ({"vector": [np.nan] * 118}, "vector"),
        ({"like": 2**70}, "like"),
    ],
)
def test_an_invalid_argument_raises_an_error_that_names_its_parameter(
    collection, arguments, parameter
):
    with pytest.raises(serupa.InvalidValueError, match=f"^{parameter}: "):
        collection.search(**arguments)


def test_an_error_names_a_keyword_in_python_and_a_flag_in_a_command(
    collection, source_directory, tmp_path
):
    with pytest.raises(serupa.SerupaError, match="`reembed=True`") as error:
        collection.index(source_directory, encoder="lbp")
    assert "--" not in str(error.value)
    arguments = "index", source_directory, "--encoder", "lbp"
    result = programs.run_cli(*arguments, expect_success=False, collection=tmp_path / "c")
    assert "--reembed" in result.stderr
    assert "=" not in result.stderr


def test_searching_a_missing_collection_names_the_method_that_creates_one(tmp_path):
    with pytest.raises(serupa.CatalogUnavailableError, match=r"`Collection.index\(\)`"):
        serupa.Collection(tmp_path / "absent").search(make_png(1))


@pytest.mark.slow
def test_evaluate_and_train_give_scores_without_importing_torch(images, tmp_path, caplog):
    scores = serupa.evaluate(images, encoder=["lbp", "gabor"])
    document = json.loads(programs.run_cli("evaluate", images, "--encoder", "lbp", "--json").stdout)
    expected = document["encoders"][0]["protocols"]["all"]["metrics"]["manhattan"]
    [lbp] = [score for score in scores if score.encoder == "lbp"]
    assert (lbp.precision_at[16], lbp.apr) == (expected["p@16"], expected["apr"])
    assert scores[0].mean_average_precision >= scores[1].mean_average_precision

    write_files(images, {"broken.jpg": b""})
    stages, model = set(), tmp_path / "model.onnx"
    trained = serupa.train(
        images, encoder="cnn", out=model, epochs=2, progress=lambda stage, *_: stages.add(stage)
    )
    [reevaluated] = serupa.evaluate(images, encoder=model)
    assert (trained.protocol, trained.queries, trained.apr) == ("held-out", 12, reevaluated.apr)
    assert "Training" in stages
    assert "Skipped broken.jpg" in caplog.messages[0]
    assert "torch" not in sys.modules
    with pytest.raises(serupa.SerupaError, match="two classes"):
        serupa.train(images / "kawung", encoder="cnn", out=model)


@pytest.mark.slow
def test_the_host_programs_global_settings_are_unchanged(source_directory, tmp_path):
    large = make_noise_image(50, (300, 200))
    write_files(
        source_directory,
        {
            f"{image_format}.img": encode_image(large, image_format)
            for image_format in ("HEIF", "TIFF", "WEBP", "GIF")
        },
    )
    write_files(tmp_path, {"m.csv": b"path,sku\na,1\n"})
    script = Path(__file__).with_name("host_program.py")
    subprocess.run([sys.executable, script], cwd=tmp_path, check=True)


def test_asdict_converts_a_dataclass_that_holds_search_results(collection):
    @dataclass
    class Answer:
        hits: list

    hits = collection.search(make_png(3), k=2)
    assert asdict(Answer(hits)) == {"hits": [asdict(hit) for hit in hits]}
