"""Fail unless a fresh snapshot gives the verdicts of the one that ships for its torch release.

It also fails if the polyfill, as measured in the fresh snapshot, loses a Yes or makes a result wrong.
"""

import sys

from opmatrix.model.rule import measured_verdict
from opmatrix.model.snapshot import load_shipped, load_snapshot
from tests.polyfills.test_matrix import changes

fresh = load_snapshot(sys.argv[1])
shipped = load_shipped(fresh.catalog.build.release)
cells = [(row, transform) for row, measured in fresh.measurements.items() for transform in measured]
differing = 0
for row, transform in cells:
    now, then = (measured_verdict(each.measurements[row][transform]) for each in (fresh, shipped))
    if (now.support, now.cause, now.kernels) != (then.support, then.cause, then.kernels):
        differing += 1
        print(f"{row} under {transform}: {now.cause} here ({now.detail}), {then.cause} as shipped ({then.detail})")
print(f"{len(cells) - differing} of {len(cells)} cells are as shipped.")
won, lost = changes(fresh)
print(f"The polyfill turns {len(won)} cells to Yes, and makes {len(lost)} worse.", *lost, sep="\n")
if lost or not won:
    sys.exit("The polyfill must mend some cells, and harm none.")
if differing or not cells:
    sys.exit("If the probe changed, write the shipped snapshots again: see docs/probing.md.")
