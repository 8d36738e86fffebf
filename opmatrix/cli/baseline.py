"""`--baseline`: a file of accepted findings, so that a gate passes with those and still fails on new ones.

A line is `gate | operator | finding`, and may end in a `#` comment. One file can serve all gates.

A gate must not start to fail because opmatrix has new defaults. So a file without the line `# format 2`, as 0.2 wrote
it, goes on with the ranking and the columns of that time, unless options name others.
"""

import functools
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import click
from msgspec import Struct
from msgspec.structs import replace

from opmatrix.model.ranking import GITHUB
from opmatrix.project.settings import Settings
from opmatrix.system.errors import OpmatrixError, warn
from opmatrix.system.files import MEGABYTE, read_text, write_atomically
from opmatrix.system.text import first_few, one_line, plural

_SIZE_LIMIT = 16 * MEGABYTE
_FILE = click.Path(dir_okay=False, path_type=Path)
_GATES = ("audit", "diff", "summary")
_FORMAT = "# format 2"
_HEADER = f"# Findings that opmatrix's gates accept: gate | operator | finding  # your reason\n{_FORMAT}"
_COLUMNS_SINCE_FORMAT_2 = frozenset({"jacrev", "jacfwd", "hessian", "compile(vmap(grad))"})
_COMMENT = re.compile(r"(?:^|\s)#.*")

FindingKey = tuple[str, str]
"""An operator, and what was found in it. It holds nothing that drifts, such as a line number or a message."""


def baseline_options(gate: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Add `--baseline` and `--update-baseline` to a command, which receives them as `baseline`.

    It goes below `with_settings`, since an old baseline changes the settings.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @click.option("--baseline", type=_FILE, metavar="FILE", help="Findings that do not fail the gate.")
        @click.option("--update-baseline", is_flag=True, help="Write today's findings to the baseline.")
        @functools.wraps(function)
        def wrapper(settings: Settings, baseline: Path | None, update_baseline: bool, **values: Any) -> Any:
            accepted = Baseline(gate, baseline, update_baseline, settings.transforms)
            if accepted.is_format_1 and not settings.usage:
                settings = replace(settings, usage=(GITHUB,))
            return function(settings=settings, baseline=accepted, **values)

        return wrapper

    return decorate


class _BaselineLine(Struct, frozen=True):
    text: str
    key: FindingKey | None
    """The finding that the line accepts. It is None for a comment, and for a line of another gate."""


class Baseline:
    def __init__(self, gate: str, path: Path | None, update: bool = False, named: Iterable[str] = ()) -> None:
        """Reads the file at once, so that a bad one shows before any long work. `named` is what `--transforms` says."""
        if update and not path:
            raise OpmatrixError("--update-baseline needs the file to write. Add --baseline FILE.")
        if path and not (update or path.exists()):
            raise OpmatrixError(f"{path}: there is no such baseline. Add --update-baseline to write it.")
        self._gate, self.path, self._update = gate, path, update
        text = read_text(path, "baseline", _SIZE_LIMIT) if path and path.exists() else _HEADER
        self._lines = [self._parse(line, number) for number, line in enumerate(text.splitlines(), 1)]
        self.is_format_1 = all(one_line(line.text) != _FORMAT for line in self._lines)
        wanted = {name.lower().replace(" ", "") for name in named}
        wanted.update(_transform_of(line.key) for line in self._lines if line.key)
        self._ungated = _COLUMNS_SINCE_FORMAT_2 - wanted if self.is_format_1 else frozenset()

    def _parse(self, line: str, number: int) -> _BaselineLine:
        if not (content := _COMMENT.sub("", line).strip()):
            return _BaselineLine(line, None)
        gate, *key = map(one_line, content.split("|", 2))
        if gate not in _GATES or len(key) != 2 or not all(key):
            raise OpmatrixError(
                f"{self.path}:{number}: not a line of a baseline. "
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

        `operators` and `transforms` are those that this run looked at, and lines about others are left alone. Give
        `transforms` only where each finding begins with its transform, as `jvp: raises` does.
        """
        if not self.path:
            return set()
        written = {finding: (_field(finding[0]), _field(finding[1])) for finding in findings}
        found = {key for key in written.values() if _transform_of(key) not in self._ungated}
        listed = {line.key for line in self._lines if line.key}
        gone = {key for key in listed - found if operators is None or key[0] in operators}
        gone = {key for key in gone if transforms is None or _transform_of(key) in transforms}
        if self._update:
            lines = [line.text for line in self._lines if line.key not in gone]
            lines += [" | ".join([self._gate, *key]) for key in sorted(found - listed)]
            write_atomically(self.path, "".join(f"{line}\n" for line in lines).encode())
            click.echo(f"{self.path}: {plural(len(found - listed), 'finding')} added, {len(gone)} removed.", err=True)
            return set(written)
        if gone:
            named = first_few([" ".join(key) for key in sorted(gone)], 3)
            warn(f"{self.path} accepts what this run did not find: {named}. --update-baseline removes such lines.")
        return {finding for finding, key in written.items() if key in listed or key not in found}


def _transform_of(key: FindingKey) -> str:
    return key[1].partition(":")[0]


def _field(text: str) -> str:
    return one_line(re.sub("[|#]", " ", text)) or "-"
