"""Fixtures for tests that compare a broken run with one that was left alone."""

import pytest

from tests.support.training import regression_dataset, resumable_task


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return regression_dataset(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, dataset):
    return resumable_task(tmp_path_factory.mktemp("unbroken"), dataset).run()


FIXTURES = dataset, unbroken
