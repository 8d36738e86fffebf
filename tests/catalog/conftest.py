import os
from pathlib import Path

import pytest

from opmatrix.project.settings import Settings
from opmatrix.project.workspace import Workspace


@pytest.fixture(scope="session")
def workspace():
    return Workspace(Settings(evidence="declared", cache_dir=Path(os.environ["OPMATRIX_CACHE_DIR"])))
