"""Tests identification on synthetic images whose ground-truth outlines are known."""

import json
from functools import partial
from io import BytesIO

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageDraw, ImageOps

import serupa
from harness.images import encode_image, make_collage, write_files
from harness.programs import run_cli, start_server
from harness.scenes import make_scene
from serupa.indexer.verification.candidates import CandidateRetriever
from serupa.indexer.verification.verifier import Verifier
from serupa.models.imaging.photo_simulation import simulate_photo

COLLAGE_SIZE = (600, 500)
COLLAGE_COUNT = 24
MIN_IOU = 0.96


def compute_iou(outline, expected_outline):
    """Return the intersection over union of the convex hulls of two polygons."""
    first, second = (cv2.convexHull(np.float32(points)) for points in (outline, expected_outline))
    intersection = cv2.intersectConvexConvex(first, second)[0]
    return intersection / (cv2.contourArea(first) + cv2.contourArea(second) - intersection)


def make_rectangle(x, y, width, height):
    return [(x, y), (x + width, y), (x + width, y + height), (x, y + height)]


def get_collage_path(seed):
    return f"{seed % 3}/{seed}.jpg"


def list_paths(matches):
    return [match.path for match in matches]


@pytest.fixture(scope="module")
def collection_directory(tmp_path_factory):
    """A collection whose originals were moved to ../moved, so only thumbnails are available."""
    root = tmp_path_factory.mktemp("identify")
    files = {
        get_collage_path(seed): encode_image(make_collage(seed), "JPEG")
        for seed in range(COLLAGE_COUNT)
    }
    files |= {
        "0/copy.jpg": files["0/0.jpg"],
        "1/crop.jpg": encode_image(make_collage(0).crop((0, 0, 450, 400)), "JPEG"),
        "2/uniform.png": encode_image(Image.new("RGB", (90, 60), "teal")),
    }
    with serupa.Collection(root / "collection") as collection:
        collection.index(write_files(root / "images", files), encoder="lbp")
    (root / "images").rename(root / "moved")
    return root / "collection"


@pytest.fixture(scope="module")
def collection(collection_directory):
    with serupa.Collection(collection_directory) as collection:
        yield collection


@pytest.mark.slow
@settings(max_examples=12)
@given(seed=st.integers(1, COLLAGE_COUNT - 1), photo_seed=st.integers(0, 999))
def test_distorted_fragment_matches_only_its_source_image(collection, seed, photo_seed):
    query = simulate_photo(make_collage(seed), np.random.default_rng(photo_seed), hard=True)
    assert list_paths(collection.identify(query)) == [get_collage_path(seed)]
    assert collection.identify(query, where=f"label!={seed % 3}") == []


@pytest.mark.parametrize("seed", [4, 5, 6])
def test_outlines_locate_an_image_in_a_scene(collection, seed):
    query, corners = make_scene(make_collage(seed), make_collage(99), np.random.default_rng(seed))
    [match] = collection.identify(query)
    assert match.path == get_collage_path(seed)
    assert compute_iou(match.query_outline, corners) > MIN_IOU
    assert compute_iou(match.outline, make_rectangle(0, 0, *COLLAGE_SIZE)) > MIN_IOU


def test_box_and_outlines_respect_exif_orientation(collection):
    canvas = Image.new("RGB", (3600, 1500))
    canvas.paste(make_collage(7).resize((1800, 1500)))
    canvas.paste(make_collage(8).resize((1800, 1500)), (1800, 0))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    query = encode_image(canvas.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif)
    box = (2100, 300, 900, 750)
    [match] = collection.identify(query, box=box)
    assert match.path == get_collage_path(8)
    assert compute_iou(match.outline, make_rectangle(100, 100, 300, 250)) > MIN_IOU
    assert compute_iou(match.query_outline, make_rectangle(*box)) > MIN_IOU


def test_copies_and_crops_match_subject_to_filters_and_grouping(collection):
    identify = partial(collection.identify, make_collage(0).crop((50, 50, 350, 350)))
    assert set(list_paths(identify())) == {"0/0.jpg", "0/copy.jpg", "1/crop.jpg"}
    assert set(list_paths(identify(group_by="label"))) == {"0/0.jpg", "1/crop.jpg"}
    assert list_paths(identify(folder="1")) == ["1/crop.jpg"]
    assert len(identify(k=1)) == 1


@pytest.mark.parametrize("options", [{"group_by": "sku"}, {"where": "sku:1"}, {"encoder": "none"}])
def test_unknown_field_or_encoder_is_rejected(collection, options):
    with pytest.raises(serupa.InvalidValueError):
        collection.identify(make_collage(0), **options)


def test_different_objects_with_shared_features_do_not_match(collection):
    original = make_collage(10)
    logo = original.crop((0, 0, 170, 170))
    same_logo, moved_logo, same_border = make_collage(98), make_collage(96), original.copy()
    same_logo.paste(logo)
    moved_logo.paste(logo, (430, 330))
    same_border.paste(make_collage(95, (380, 300)), (110, 100))
    luma, *chroma = original.convert("YCbCr").split()
    recolored = Image.merge("YCbCr", (luma, *map(ImageOps.invert, chroma))).convert("RGB")
    mirrored, unrelated = ImageOps.mirror(original), make_collage(97)
    for query in (same_border, same_logo, moved_logo, recolored, mirrored, unrelated):
        assert collection.identify(query) == []


def test_occluded_grayscale_and_downscaled_queries_match(collection):
    original, occluded = make_collage(10), make_collage(10)
    ImageDraw.Draw(occluded).ellipse((-200, 150, 250, 450), "tan")
    for query in (occluded, original.convert("L"), original.resize((120, 100))):
        assert list_paths(collection.identify(query)) == [get_collage_path(10)]


@pytest.mark.parametrize("shape", [(1, 1), (5, 4000), (40_000, 2), (20, 20), (300, 300)])
def test_noise_and_blank_queries_of_any_shape_do_not_match(collection, shape):
    noise = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    assert collection.identify(noise) == []
    assert collection.identify(np.zeros_like(noise)) == []


def test_byte_identical_file_matches_without_texture(collection, collection_directory):
    [match] = collection.identify(collection_directory.parent / "moved/2/uniform.png")
    assert (match.path, match.outline) == ("2/uniform.png", make_rectangle(0, 0, 90, 60))


@pytest.mark.slow
def test_min_strength_selects_the_stronger_matches(collection):
    query = make_collage(11)
    query.paste(make_collage(99, (250, 500)))
    [match] = collection.identify(query)
    assert collection.identify(query, min_strength=match.strength - 1) == [match]
    assert collection.identify(query, min_strength=match.strength + 1) == []
    with pytest.raises(serupa.InvalidValueError, match="min_strength"):
        collection.identify(query, min_strength=0)


@pytest.mark.pretrained
def test_each_of_several_objects_is_found(collection_directory, tmp_path):
    query = Image.new("RGB", (1900, 560), "gray")
    for index, seed in enumerate((4, 8, 15)):
        query.paste(make_collage(seed), (25 + 625 * index, 30))
    with serupa.Collection(tmp_path) as collection:
        collection.index(collection_directory.with_name("moved"))
        matches = {match.path: match.query_outline for match in collection.identify(query)}
    assert len(matches) == 3
    for index, seed in enumerate((4, 8, 15)):
        expected_outline = make_rectangle(25 + 625 * index, 30, *COLLAGE_SIZE)
        assert compute_iou(matches[get_collage_path(seed)], expected_outline) > MIN_IOU


def test_a_variant_does_not_match_by_the_part_that_all_variants_share(tmp_path):
    def make_variant(seed):
        image = make_collage(0)
        image.paste(make_collage(seed, (600, 200)), (0, 300))
        return image

    def make_snapshot(seed):
        return make_scene(make_variant(seed), make_collage(99), np.random.default_rng(0))[0]

    files = {
        f"{seed}.png": encode_image(ImageOps.expand(make_variant(seed), 60, "white"))
        for seed in (1, 2)
    }
    with serupa.Collection(tmp_path / "collection") as collection:
        collection.index(write_files(tmp_path / "images", files), encoder="lbp")
        assert list_paths(collection.identify(make_snapshot(1))) == ["1.png"]
        assert collection.identify(make_snapshot(3)) == []
        two_copies = Image.new("RGB", (1300, 560), "gray")
        for left in (25, 675):
            two_copies.paste(make_variant(1), (left, 30))
        for query in (two_copies, files["1.png"]):
            assert list_paths(collection.identify(query)) == ["1.png"]


@pytest.mark.parametrize(
    "bands",
    [
        [("LEMON", "olive"), ("MELON", "olive"), ("GINGER", "olive")],
        [("TEA", "green"), ("TEA", "firebrick"), ("TEA", "navy")],
    ],
)
def test_variants_that_differ_in_one_word_or_one_color_are_distinguished(tmp_path, bands):
    variants = []
    for word, color in bands:
        variants.append(make_collage(0))
        draw = ImageDraw.Draw(variants[-1])
        draw.rectangle((0, 200, 600, 320), color)
        draw.text((40, 200), word, "white", font_size=110)
    files = {f"{index}.png": encode_image(variants[index]) for index in (0, 1)}
    with serupa.Collection(tmp_path / "collection") as collection:
        collection.index(write_files(tmp_path / "images", files), encoder="lbp")
        for variant, expected_paths in zip(variants, (["0.png"], ["1.png"], []), strict=True):
            query, _ = make_scene(variant, make_collage(99), np.random.default_rng(0))
            assert list_paths(collection.identify(query)) == expected_paths


@pytest.mark.parametrize(("shared_height", "is_match"), [(400, True), (300, True), (160, False)])
def test_coverage_is_the_shared_fraction_of_an_object(tmp_path, shared_height, is_match):
    width, height = COLLAGE_SIZE
    query = make_collage(0)
    query.paste(make_collage(1, (width, height - shared_height)), (0, shared_height))
    files = {"0.png": encode_image(ImageOps.expand(make_collage(0), 60, "white"))}
    with serupa.Collection(tmp_path / "collection") as collection:
        collection.index(write_files(tmp_path / "images", files), encoder="lbp")
        coverages = [match.evidence.coverage for match in collection.identify(query)]
    assert coverages == ([pytest.approx(shared_height / height, abs=0.1)] if is_match else [])


def test_candidate_count_is_bounded(tmp_path, monkeypatch):
    files = {f"{seed}.png": encode_image(make_collage(seed, (96, 96))) for seed in range(200)}
    compared_thumbnails, find_correspondences = [], Verifier.find_correspondences

    def record_and_find_correspondences(verifier, jpeg):
        compared_thumbnails.append(jpeg)
        return find_correspondences(verifier, jpeg)

    monkeypatch.setattr(Verifier, "find_correspondences", record_and_find_correspondences)
    with serupa.Collection(tmp_path / "collection") as collection:
        collection.index(write_files(tmp_path / "images", files), encoder="lbp")
        assert collection.identify(make_collage(999)) == []
    assert len(compared_thumbnails) == 112


def test_identical_copies_count_as_one_candidate_even_if_the_encoder_changes(tmp_path, monkeypatch):
    query = make_collage(1).crop((0, 0, 300, 300))
    distractor = encode_image(ImageOps.mirror(query))
    files = {f"{n}.png": distractor for n in range(130)}
    files["expected.png"] = encode_image(make_collage(1))
    with serupa.Collection(tmp_path / "collection") as collection:
        collection.index(write_files(tmp_path / "images", files), encoder="lbp")
        pending_encoders, retrieve_for_image = ["ltp"], CandidateRetriever.retrieve_for_image

        def reembed_and_retrieve(*args, **kwargs):
            if pending_encoders:
                collection.index(encoder=pending_encoders.pop(), reembed=True)
            return retrieve_for_image(*args, **kwargs)

        monkeypatch.setattr(CandidateRetriever, "retrieve_for_image", reembed_and_retrieve)
        assert list_paths(collection.identify(query)) == ["expected.png"]
        assert not pending_encoders


@pytest.mark.slow
def test_http_api_and_command_line_agree(collection_directory, tmp_path):
    query, _ = make_scene(make_collage(11), make_collage(99), np.random.default_rng(0))
    with start_server(collection_directory, public=True) as service:
        [match] = service.post("/identify", files={"file": BytesIO(query)}).json()["matches"]
        assert service.post("/identify?label=0", content=query).json() == {"matches": []}
        assert service.post("/identify?box=0,0,9999,1", content=query).status_code == 422
        assert service.post("/identify?group_by=cost", content=query).status_code == 403
        assert service.post("/identify", content=b"text").status_code == 415
    assert (match["path"], match["rank"], match["file_url"]) == ("2/11.jpg", 1, None)
    assert match["evidence"]["agreement"] > 0.9

    write_files(tmp_path, {"known.jpg": query, "unknown.png": 5})
    arguments = "identify", "known.jpg", "unknown.png"
    run_identify = partial(run_cli, *arguments, collection=collection_directory, cwd=tmp_path)
    known, unknown = map(json.loads, run_identify("--json").stdout.splitlines())
    assert [item["outline"] for item in known["matches"]] == [match["outline"]]
    assert unknown["matches"] == []
    output = run_identify("missing.png", expect_success=False).stdout
    assert "2/11.jpg" in output
    assert "unknown.png: no match" in output
