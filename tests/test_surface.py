"""Programs written against a release keep working: nothing in tests/fixtures/surface/ may go away."""

from pathlib import Path

import pytest

from tests.surface import AREAS

RELEASES = sorted((Path(__file__).parent / "fixtures" / "surface").glob("*.txt"))


@pytest.mark.parametrize("area", AREAS)
def test_nothing_that_was_released_is_gone(area):
    lines = [line for release in RELEASES for line in release.read_text(encoding="utf-8").splitlines()]
    released = {line.removeprefix(f"{area}: ") for line in lines if line.startswith(f"{area}: ")}
    assert released
    gone = sorted(released - set(AREAS[area]()))
    assert not gone, "\n".join(gone)
