import os

import pytest

from tests.support import lab
from tests.support.model_api import ModelApi


@pytest.fixture(scope="session", autouse=True)
def ordinary_user():
    if os.getuid() == 0:
        lab.missing(
            "root hides faults of ownership: use `make test`, or `tests/lab/lab run pytest`"
        )


@pytest.fixture(scope="session")
def image():
    return lab.image("debian")


@pytest.fixture
def model_api():
    with ModelApi(lab.bridge() if lab.has_engine() else "127.0.0.1") as api:
        yield api
