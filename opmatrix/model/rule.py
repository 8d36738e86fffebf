"""The cell rule: exemptions, then measurements, then declarations."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from opmatrix.model.causes import Cause
from opmatrix.model.declared import DeclaredRule
from opmatrix.model.exemptions import Exemption
from opmatrix.model.measured import measured_verdict
from opmatrix.model.names import Names
from opmatrix.model.records import Measurement, Measurements
from opmatrix.model.transforms import Transform
from opmatrix.model.verdict import Source, Support, Verdict, unknown

Evidence = Literal["declared", "measured", "both"]
_NEVER_EXEMPT = (Cause.WRONG_RESULT, Cause.CRASH)


class Cell(Struct, frozen=True):
    """A verdict with all that went into it. What `--evidence` drops is None."""

    verdict: Verdict
    unexempted: Verdict
    """The verdict under `--no-exemptions`."""
    exemption: Exemption | None
    measured: Verdict | None
    measurement: Measurement | None
    declared: Verdict | None

    @property
    def disagrees(self) -> bool:
        """Whether the declarations say Yes and the run No, or the other way round."""
        if self.measured is None or self.declared is None:
            return False
        return {self.measured.support, self.declared.support} == {Support.YES, Support.NO}

    @property
    def repro(self) -> str:
        return self.measurement.failure.repro if self.measurement and self.measurement.failure else ""


class CellRule(Struct, frozen=True):
    names: Names
    evidence: Evidence
    declarations: DeclaredRule
    measurements: Measurements
    exemptions: Mapping[tuple[str, str], Exemption]

    def cell(self, row: str, transform: Transform) -> Cell:
        measurement = None if self.evidence == "declared" else self.measurements.get(row, {}).get(transform.column)
        measured = measured_verdict(measurement) if measurement else None
        declared = None if self.evidence == "measured" else self.declarations.verdict(row, transform)
        unexempted = _first_decided(measured, declared) or self._undecided(row, measured, declared)
        exemption = self.exemptions.get((row, transform.column))
        verdict = unexempted
        if exemption and not (exemption.support is not Support.NO and unexempted.cause in _NEVER_EXEMPT):
            verdict = Verdict(exemption.support, Source.EXEMPTION, exemption.cause, exemption.reason)
        return Cell(verdict, unexempted, exemption, measured, measurement, declared)

    def _undecided(self, row: str, measured: Verdict | None, declared: Verdict | None) -> Verdict:
        if measured:
            return measured
        if declared and (self.evidence == "declared" or declared.cause is Cause.UNRESOLVED):
            return declared
        if self.names.opinfos(row):
            return unknown(Cause.UNTESTED, "The snapshot holds no measurement of it.")
        return unknown(Cause.NO_OPINFO, "PyTorch has no OpInfo for it, so there are no samples to run.")


def _first_decided(*verdicts: Verdict | None) -> Verdict | None:
    return next((each for each in verdicts if each and each.support is not Support.UNKNOWN), None)
