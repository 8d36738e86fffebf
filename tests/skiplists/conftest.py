import pytest

from opmatrix.skiplists.reader import read_skip_lists
from tests.builders import write_snapshot
from tests.skiplists.support import FLAGS, brief, source


@pytest.fixture
def read(tmp_path):
    def read_text(text, flags=FLAGS):
        path = tmp_path / "test_ops.py"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_skip_lists([path], flags)

    return read_text


@pytest.fixture
def entries(read):
    return lambda *arguments, **parts: sorted(map(brief, read(source(*arguments, **parts)).entries))


@pytest.fixture
def small(tmp_path):
    """The options that stand a made-up torch 2.99 in for the installed one."""
    return ["--snapshot", write_snapshot(tmp_path / "small.json", {"add": {}, "mul": {}})]
