"""Fixtures and environment isolation for all tests."""

import os
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from harness.postgres import POSTGRES_BIN_DIRECTORIES, PostgresServer
from serupa.models.imaging.synthetic import write_sample_images
from tests.support.programs import require_program

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A developer's own settings must not reach the code under test.
for name in [name for name in os.environ if name.startswith("SERUPA_")]:
    if name not in ("SERUPA_TEST_DATA", "SERUPA_CACHE"):
        del os.environ[name]
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ |= dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull)
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# Without the bytecode cache, each of the many `serupa` processes would compile the source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@pytest.fixture(scope="session")
def data():
    """The directory of real images, which can't be redistributed; see docs/development.md."""
    directory = Path(os.environ.get("SERUPA_TEST_DATA", "/nowhere"))
    if not directory.is_dir():
        pytest.skip("SERUPA_TEST_DATA names no directory")
    return directory.resolve()


@pytest.fixture(scope="session")
def sample(tmp_path_factory):
    """A directory of 48 generated images with 6 labels. Tests share it, so none may change it."""
    directory = tmp_path_factory.mktemp("sample")
    write_sample_images(directory, variant_count=2, size=96)
    return directory


@pytest.fixture
def images(sample, tmp_path):
    """A copy of the sample that a test may change."""
    return Path(shutil.copytree(sample, tmp_path / "images"))


@pytest.fixture(scope="session")
def postgres():
    require_program("pg_ctl", *POSTGRES_BIN_DIRECTORIES)
    pytest.importorskip("psycopg")
    with PostgresServer.launch() as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.postgres)])
def database_url(request):
    return (
        request.getfixturevalue("postgres").create_database()
        if request.param == "postgresql"
        else None
    )


@pytest.fixture
def collection(tmp_path, database_url):
    """An empty collection, on each database in turn."""
    from serupa.collection import Collection

    with Collection(tmp_path / "collection", database_url=database_url) as empty_collection:
        yield empty_collection
