"""`--baseline`: a file of accepted findings, with which a gate goes green and still stops new ones.

A line is `gate | operator | finding`, and may end in a `#` comment. One file can serve all gates.
"""

import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import click

from opmatrix.system.errors import OpmatrixError, warn
from opmatrix.system.files import MEGABYTE, read_text, write_atomically
from opmatrix.system.text import first_few, one_line, plural

_SIZE_LIMIT = 16 * MEGABYTE
_GATES = ("audit", "diff", "summary")
_HEADER = "# Findings that opmatrix's gates accept: gate | operator | finding  # your reason"
_COMMENT = re.compile(r"(?:^|\s)#.*")

FindingKey = tuple[str, str]
"""An operator, and what was found in it. It holds nothing that drifts, such as a line number or a message."""


def baseline_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Passes `baseline` and `update_baseline`."""
    update = click.option("--update-baseline", is_flag=True, help="Write today's findings to the baseline.")
    path = click.Path(dir_okay=False, path_type=Path)
    read = click.option("--baseline", type=path, metavar="FILE", help="Findings that do not fail the gate.")
    return read(update(function))


class _BaselineLine(NamedTuple):
    text: str
    key: FindingKey | None
    """None for comments and for other gates' lines."""


class Baseline:
    def __init__(self, gate: str, path: Path | None, update: bool = False) -> None:
        """Reads the file at once, so that a bad one shows before any long work."""
        if update and not path:
            raise OpmatrixError("--update-baseline needs the file to write. Add --baseline FILE.")
        if path and not (update or path.exists()):
            raise OpmatrixError(f"{path}: there is no such baseline. Add --update-baseline to write it.")
        self._gate, self._path, self._update = gate, path, update
        text = read_text(path, "baseline", _SIZE_LIMIT) if path and path.exists() else _HEADER
        self._lines = [self._parse(line, number) for number, line in enumerate(text.splitlines(), 1)]

    def _parse(self, line: str, number: int) -> _BaselineLine:
        if not (content := _COMMENT.sub("", line).strip()):
            return _BaselineLine(line, None)
        gate, *key = map(one_line, content.split("|", 2))
        if gate not in _GATES or len(key) != 2 or not all(key):
            raise OpmatrixError(
                f"{self._path}:{number}: not a line of a baseline. "
                f"Write `gate | operator | finding`, where the gate is one of {', '.join(_GATES)}."
            )
        return _BaselineLine(line, (key[0], key[1]) if gate == self._gate else None)

    def accept(
        self,
        findings: Iterable[FindingKey],
        operators: Collection[str] | None = None,
        transforms: Collection[str] | None = None,
    ) -> set[FindingKey]:
        """The findings that the baseline holds, after it was updated if that was asked for.

        `operators` are those that this run looked at, and `transforms` too if findings begin as `jvp: ...` does.
        Lines about others are left alone.
        """
        if not self._path:
            return set()
        written = {finding: (_field(finding[0]), _field(finding[1])) for finding in findings}
        found, listed = set(written.values()), {line.key for line in self._lines if line.key}
        gone = {key for key in listed - found if operators is None or key[0] in operators}
        gone = {key for key in gone if transforms is None or key[1].partition(":")[0] in transforms}
        if self._update:
            lines = [line.text for line in self._lines if line.key not in gone]
            lines += [" | ".join([self._gate, *key]) for key in sorted(found - listed)]
            write_atomically(self._path, "".join(f"{line}\n" for line in lines).encode())
            click.echo(f"{self._path}: {plural(len(found - listed), 'finding')} added, {len(gone)} removed.", err=True)
            return set(written)
        if gone:
            named = first_few([" ".join(key) for key in sorted(gone)], 3)
            warn(f"{self._path} accepts what this run did not find: {named}. --update-baseline removes such lines.")
        return {finding for finding, key in written.items() if key in listed}


def _field(text: str) -> str:
    return one_line(re.sub("[|#]", " ", text)) or "-"
