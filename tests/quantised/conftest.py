import functools

import pytest

from tests.quantised import with_compressed_tensors


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Has compressed-tensors write each one once. A test that changes one must copy it first."""

    @functools.cache
    def written(family, preset, *ignored):
        folder = tmp_path_factory.mktemp(preset)
        return with_compressed_tensors.write(folder, family, preset, ignored)

    return written
