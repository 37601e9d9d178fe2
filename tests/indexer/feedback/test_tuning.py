"""Tuning a collection by its feedback, and searching with the result."""

import numpy as np
import pytest

from serupa import Collection, InvalidValueError
from tests.support.feedback import (
    PRODUCT_COUNT,
    index_catalogue,
    make_photograph,
    search_unseen_photographs,
    write_photographs,
    write_pixel_model,
)

QUERY = make_photograph(7, 50)


@pytest.fixture
def shop(collection, tmp_path):
    return index_catalogue(collection, tmp_path)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A tuned collection, which no test may change."""
    directory = tmp_path_factory.mktemp("tuned")
    with Collection(directory / "collection") as collection:
        index_catalogue(collection, directory)
        collection.add_feedback_directory(write_photographs(directory / "feedback", range(5)))
        assert collection.tune_ranking().active
        yield collection


def test_tuning_improves_unseen_photographs_until_it_is_reset(shop, tmp_path):
    untuned_hits, (before, _) = shop.search(QUERY), search_unseen_photographs(shop)
    assert shop.add_feedback_directory(write_photographs(tmp_path / "feedback", range(4))) == 160
    assert shop.search(QUERY) == untuned_hits

    report = shop.tune_ranking()
    after, _ = search_unseen_photographs(shop)
    assert (report.confirmations, report.active, report.calibrated) == (160, True, True)
    assert after.mean() > before.mean() + 0.2
    assert report.accuracy.before == pytest.approx(before.mean(), abs=0.12)
    assert report.accuracy.after == pytest.approx(after.mean(), abs=0.12)

    with Collection(tmp_path / "copy") as copy:
        shop.copy_to(copy)
        assert copy.search(QUERY) == shop.search(QUERY)
        assert copy.list_feedback() == shop.list_feedback()
    shop.tune_ranking(reset=True)
    assert shop.search(QUERY) == untuned_hits
    assert untuned_hits[0].confidence is None


def test_confidence_predicts_accuracy_and_falls_for_an_absent_product(tuned):
    is_right, confidences = search_unseen_photographs(tuned, count=6)
    assert confidences.mean() == pytest.approx(is_right.mean(), abs=0.08)
    assert is_right[confidences >= 0.9].mean() > 0.93
    assert confidences[~is_right].mean() < confidences[is_right].mean() - 0.2
    _, absent_confidences = search_unseen_photographs(tuned, range(100, 140), count=1)
    assert absent_confidences.mean() < confidences.mean() - 0.25


def test_a_filter_does_not_make_a_wrong_product_confident(tuned):
    right, wrong = (
        [
            tuned.search(make_photograph(product, 60), label=str(product + step))[0].confidence
            for product in range(PRODUCT_COUNT - 1)
        ]
        for step in (0, 1)
    )
    assert np.mean(wrong) < 0.2 < 0.6 < np.mean(right)


def test_feedback_on_one_product_does_not_tune(shop, tmp_path):
    shop.add_feedback_directory(write_photographs(tmp_path / "feedback", range(60), [0]))
    report = shop.tune_ranking()
    assert (report.active, report.calibrated, report.confirmations_needed) == (False, False, 2)


def test_an_indexed_file_finds_itself_first(tuned):
    for product in range(PRODUCT_COUNT):
        [hit] = tuned.search(make_photograph(product), k=1)
        assert (hit.label, hit.distance, hit.confidence) == (str(product), 0, 1)


def test_pages_partition_one_ranking_with_descending_confidences(tuned):
    hits = tuned.search(QUERY, k=PRODUCT_COUNT)
    pages = [tuned.search(QUERY, k=7, offset=offset) for offset in range(0, PRODUCT_COUNT, 7)]
    assert [hit for page in pages for hit in page] == hits
    assert hits == sorted(hits, key=lambda hit: hit.distance)
    assert hits == sorted(hits, key=lambda hit: -hit.confidence)
    plain_hits = tuned.search(QUERY, k=PRODUCT_COUNT, ranking="plain")
    assert {hit.id: hit.plain_distance for hit in hits} == {
        hit.id: hit.distance for hit in plain_hits
    }
    assert tuned.search(QUERY, min_confidence=hits[2].confidence) == hits[:3]
    assert tuned.search(QUERY, min_confidence=hits[2].confidence, offset=2) == hits[2:3]
    assert [hit.label for hit in tuned.search(QUERY, label="3")] == ["3"]


@pytest.mark.parametrize(
    "arguments",
    [{"picture": QUERY, "ranking": "plain"}, {"like": 1}, {"picture": QUERY, "unlike": 1}],
)
def test_other_queries_have_no_confidence(tuned, arguments):
    assert {hit.confidence for hit in tuned.search(**arguments)} == {None}
    with pytest.raises(InvalidValueError, match="image alone"):
        tuned.search(**arguments, min_confidence=0.5)


@pytest.mark.parametrize("count", [0, 1, 12])
def test_too_little_feedback_gives_no_confidence(shop, count):
    for product in range(count):
        shop.add_feedback(make_photograph(product, 0), label=str(product))
    report = shop.tune_ranking()
    assert (report.calibrated, report.confirmations_needed) == (False, 50 - count)
    assert (report.accuracy is None) == (count < 10)
    assert shop.search(QUERY)[0].confidence is None
    with pytest.raises(InvalidValueError, match="tune_ranking"):
        shop.search(QUERY, min_confidence=0.5)


@pytest.mark.slow
def test_products_without_feedback_are_not_harmed(tmp_path):
    with Collection(tmp_path / "collection") as shop:
        before, _ = search_unseen_photographs(index_catalogue(shop, tmp_path), range(20, 40))
        shop.add_feedback_directory(write_photographs(tmp_path / "feedback", range(8), range(20)))
        assert shop.tune_ranking().active
        assert search_unseen_photographs(shop, range(20, 40))[0].mean() >= before.mean()


@pytest.mark.slow
@pytest.mark.parametrize(("wrong_fraction", "is_active"), [(0.1, True), (1, False)])
def test_wrong_confirmations(tmp_path, wrong_fraction, is_active):
    rng = np.random.default_rng(0)
    with Collection(tmp_path / "collection") as shop:
        before, _ = search_unseen_photographs(index_catalogue(shop, tmp_path))
        for seed, product in np.ndindex(4, PRODUCT_COUNT):
            answer = rng.integers(PRODUCT_COUNT) if rng.random() < wrong_fraction else product
            shop.add_feedback(make_photograph(product, seed), label=str(answer))
        assert shop.tune_ranking().active == is_active
        gain = search_unseen_photographs(shop)[0].mean() - before.mean()
        assert gain > 0.15 if is_active else gain == 0


@pytest.mark.slow
def test_feedback_outlives_reembedding(shop, tmp_path, caplog):
    shop.add_feedback_directory(write_photographs(tmp_path / "feedback", range(4)))
    for product in range(100, 110):
        shop.add_feedback(make_photograph(product, 0))
    first_report = shop.tune_ranking()
    model_path = write_pixel_model(tmp_path / "other.onnx", "other")
    shop.index(encoder=model_path, reembed=True, ranking="context")
    assert "tune_ranking" in caplog.text
    assert shop.search(QUERY)[0].confidence is None
    report = shop.tune_ranking()
    assert (report.encoder, report.confirmations, report.absent) == ("other", 160, 10)
    assert report.accuracy.after == pytest.approx(first_report.accuracy.after, abs=0.08)


def test_indexed_files_as_feedback_teach_nothing(shop, tmp_path):
    shop.add_feedback_directory(tmp_path / "catalogue")
    report = shop.tune_ranking()
    assert (report.confirmations, report.accuracy, report.active) == (PRODUCT_COUNT, None, False)
    assert report.confirmations_needed == 50
