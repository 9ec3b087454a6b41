"""Every test here runs once for each release."""

import json
import tarfile

import pytest

from tests.release.support import ARCHIVE, RELEASES, programs_of


@pytest.fixture(scope="session", params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture(scope="session")
def stored(release, tmp_path_factory):
    """The folder of files that the release wrote."""
    folder = tmp_path_factory.mktemp("stored")
    with tarfile.open(release / ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def programs(release):
    return programs_of(release)


@pytest.fixture(scope="session")
def offered(release):
    return json.loads((release / "offered.json").read_text())
