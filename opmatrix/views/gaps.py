"""The gaps as a list of work: each fault with what it needs, where that goes in PyTorch, and its test."""

import json
from collections.abc import Sequence
from functools import cache

from msgspec import Struct

from opmatrix.analysis.gaps import Gap, Gaps, IssueGap, Missing
from opmatrix.analysis.history import Later
from opmatrix.analysis.kernels import CoveringTest
from opmatrix.model.faults import LACKING_IN_A_KERNEL, Fault, Kind
from opmatrix.model.matrix import Matrix
from opmatrix.system.package import DATA
from opmatrix.system.text import plural
from opmatrix.views.page import Bullets, Code, Column, NestedBullet, Page, Section, Table, lines
from opmatrix.views.summary import heading
from opmatrix.views.wording import (
    CAUSE_WORDS,
    KIND_HEADINGS,
    Phrase,
    advice_on_unknowns,
    describe_usage,
    fault_words,
    listed,
    repro_command,
    short_operator,
)

FAULTS_OF_A_KIND = 5
"""How many the text shows, unless `--limit` is given."""
_NAMES_IN_A_LINE = 4
_USUAL = (Kind.WRONG_VALUE, Kind.CRASH, Kind.NAN, Kind.FAILS, Kind.DECLARED, Kind.SLOW)
_UNUSUAL = "Corners, constant inputs and dtypes"


class _Entry(Struct, frozen=True):
    kind: Kind
    title: Phrase
    details: tuple[Phrase, ...]


class WordedGaps(Struct, frozen=True):
    """The gaps with their words. These are cached too, since they need the faults, which take long to find."""

    gaps: Gaps
    entries: tuple[_Entry, ...]


def worded(gaps: Gaps, faults: Sequence[Fault], matrix: Matrix) -> WordedGaps:
    """`faults` are those that `find_gaps` gives with the gaps."""
    every: list[Gap | IssueGap] = [*gaps.gaps, *gaps.known_issues]
    pairs = zip(every, faults, strict=True)
    return WordedGaps(gaps, tuple(_entry(gap, fault, matrix) for gap, fault in pairs))


def gaps_page(found: WordedGaps, matrix: Matrix) -> Page:
    gaps, count = found.gaps, len(found.entries)
    items: dict[str, list[NestedBullet]] = {
        title: [] for title in (*(KIND_HEADINGS[kind] for kind in _USUAL), _UNUSUAL)
    }
    for entry in sorted(found.entries, key=lambda entry: list(Kind).index(entry.kind)):
        items[KIND_HEADINGS[entry.kind] if entry.kind in _USUAL else _UNUSUAL].append(
            NestedBullet(entry.title, entry.details)
        )
    shares = matrix.shares() if gaps.no_opinfo else {}
    lacking = [
        [
            short_operator(row.operator),
            describe_usage(shares[row.operator]),
            "opmatrix's own" if row.own_samples else "none",
        ]
        for row in gaps.no_opinfo
    ]
    columns: list[Column | str] = [Column("operator", "code"), Column("usage", "number"), "samples"]
    opening = f"{plural(count, 'gap')} in torch {matrix.basis.build.release}, worst first." if count else "No gaps."
    return Page(
        "What to implement next",
        [
            lines(" ".join(filter(None, [opening, _left_out(gaps)]))),
            *(Section(title, [Bullets(bullets, cut=True)]) for title, bullets in items.items()),
            Section("Operators that need an OpInfo", [Table(columns, lacking)]),
            Section("", [heading(matrix), lines(*_explain_figures(gaps), *advice_on_unknowns(matrix))]),
        ],
    )


def _left_out(gaps: Gaps) -> str:
    parts = {
        f"{gaps.fixed_later:,} that a later release has fixed or removed (--include-fixed)": gaps.fixed_later,
        f"{plural(gaps.by_design, 'No cell')} by design": gaps.by_design,
    }
    left_out = " and ".join(words for words, count in parts.items() if count)
    return f"Left out: {left_out}." if left_out else ""


def _explain_figures(gaps: Gaps) -> list[str]:
    over = "" if len(gaps.transforms) == 1 else f", as a mean over the {len(gaps.transforms)} columns"
    shares = (
        f"What a gap unlocks is a share of this usage{over}. It is an upper bound: a fix can uncover another fault."
    )
    counts = "Gaps are not the summary's faults one for one: some need several, and some are hidden behind a worse one."
    has_shares = any(gap.unlocks and gap.fault.kind in _USUAL for gap in gaps.gaps)
    return [shares if has_shares else "", counts if len(gaps.gaps) > 1 else ""]


def _entry(gap: Gap | IssueGap, fault: Fault, matrix: Matrix) -> _Entry:
    words = fault_words(fault)
    unlocks = gap.unlocks if isinstance(gap, Gap) and fault.kind in _USUAL else 0
    title = (
        *words.sentence,
        ".",
        *((" Also ", *listed(words.also, _NAMES_IN_A_LINE), ".") if words.also else ()),
        f" Unlocks {_fine_percent(unlocks)} of usage." if unlocks else "",
        *_describe_later(gap.later, fault),
    )
    # What a kernel lacks says it all. Any other fault has to be seen.
    is_plain = all(missing.kernel for missing in gap.missing)
    command = "" if is_plain else repro_command(fault, matrix.basis)
    details = [
        () if is_plain else (words.message,),
        *(_describe_work(missing, fault) for missing in gap.missing),
        _describe_polyfills(fault.example.polyfills),
        ("Script: ", Code(command)) if command else (),
        _describe_test(gap.test),
    ]
    return _Entry(fault.kind, title, tuple(dict.fromkeys(filter(None, details))))


def _describe_work(missing: Missing, fault: Fault) -> Phrase:
    """Such as "Add a batching rule for aten::histc in aten/src/ATen/functorch/BatchRules*.cpp"."""
    files = listed(missing.files)
    if missing.cause not in LACKING_IN_A_KERNEL or (fault.example.measured and not missing.kernel):
        kernel = fault.example.failure.kernel
        return ("Look first in ", *files, *((", at ", Code(kernel)) if kernel else ()), ".") if files else ()
    need = "Register the decomposition of " if missing.composite else f"Add a {CAUSE_WORDS[missing.cause].need} for "
    subject = Code(missing.kernel or short_operator(missing.operator or ""))
    return (need, subject, *((" in ", *files) if files else ()), ".")


def _describe_test(test: CoveringTest | None) -> Phrase:
    if test is None:
        return ("Test: no test over PyTorch's OpInfos covers it, so it needs its own.",)
    return ("Test: ", Code(f"pytest {test.arguments}"), ", once its OpInfo has this call." if test.needs_sample else "")


@cache
def _polyfill_sources() -> dict[str, str]:
    """The file that defines each rule. The rules themselves need torch, so they are read from a generated list."""
    return {rule["name"]: rule["source"] for rule in json.loads((DATA / "polyfills.json").read_bytes())}


def _describe_polyfills(rules: Sequence[str]) -> Phrase:
    files = list(dict.fromkeys(_polyfill_sources().get(name, name) for name in rules))
    return ("The polyfill does it in Python: ", *listed(files, _NAMES_IN_A_LINE), ".") if files else ()


def _describe_later(later: Sequence[Later], fault: Fault) -> Phrase:
    """Such as "Fixed in 2.15.0", or "Fixed in 2.15.0: det" when that is only one of the fault's operators."""
    groups: dict[str, list[str]] = {}
    for entry in later:
        groups.setdefault(f" {entry.status.capitalize()} in {entry.release}", []).append(short_operator(entry.operator))
    phrases = (
        (what, ".") if len(names) >= len(fault.operators) else (what, ": ", *listed(names, _NAMES_IN_A_LINE), ".")
        for what, names in groups.items()
    )
    return tuple(part for phrase in phrases for part in phrase)


def _fine_percent(share: float) -> str:
    """A share with three decimals, since most gaps are far below 0.1%."""
    if share < 1e-5:
        return "<0.001%"
    return f"{min(share, 0.99999):.3%}" if share < 1 else "100%"
