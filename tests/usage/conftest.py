import pytest


@pytest.fixture
def db(tmp_path):
    return tmp_path / "usage #1 %3F.db"
