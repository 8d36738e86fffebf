"""Fail unless a fresh snapshot gives the verdicts of the one that ships for its torch release."""

import sys

from opmatrix.model.rule import measured_verdict
from opmatrix.model.snapshot import load_shipped, load_snapshot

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
if differing or not cells:
    sys.exit("If the probe changed, write the shipped snapshots again: see docs/probing.md.")
