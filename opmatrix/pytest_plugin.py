"""`pytest --opmatrix-trace=FILE` records the operators that each test calls. Without it, this does nothing."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from opmatrix.system.errors import OpmatrixError
from opmatrix.tracer import LEVEL_HELP, LEVELS, SHAPES_HELP

if TYPE_CHECKING:
    from opmatrix.tracer.tracing import OpenTrace


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("opmatrix")
    group.addoption("--opmatrix-trace", metavar="FILE", help="Add each test's torch calls to this usage database.")
    group.addoption("--opmatrix-level", choices=LEVELS, default=LEVELS[0], help=LEVEL_HELP)
    group.addoption("--opmatrix-shapes", action="store_true", help=SHAPES_HELP)
    group.addoption("--opmatrix-no-forms", action="store_true", help="Do not record the form of each API call.")


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("opmatrix_trace"):
        config.pluginmanager.register(_Tracer(config), "opmatrix-tracer")


class _Tracer:
    """One trace for each process that runs tests, relabelled at each test, so that a fixture's threads stay in it."""

    def __init__(self, config: pytest.Config) -> None:
        from opmatrix.tracer.database import prepare

        self._config = config
        self._trace: OpenTrace | None = None
        self._notes: dict[str, None] = {}
        self._failed = False
        self._path = config.invocation_params.dir / Path(config.getoption("opmatrix_trace")).expanduser()
        try:
            prepare(self._path)  # without torch, which the controller of xdist has no use for
        except OpmatrixError as error:
            raise pytest.UsageError(str(error)) from None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> None:
        from opmatrix.tracer.tracing import OpenTrace, plan_trace

        label, file = item.nodeid, item.nodeid.partition("::")[0]
        if self._trace:
            self._trace.relabel(label, file)
        else:
            level, shapes = self._config.getoption("opmatrix_level"), self._config.getoption("opmatrix_shapes")
            forms = not self._config.getoption("opmatrix_no_forms")
            try:
                self._trace = OpenTrace(plan_trace(self._path, label, file, level, shapes, forms))
            except OpmatrixError as error:
                pytest.exit(str(error), pytest.ExitCode.USAGE_ERROR)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._trace:
            from opmatrix.tracer.saving import save_everything

            try:
                self._trace.close()
                save_everything()  # xdist does not wait for a worker's `atexit`
            except OpmatrixError as error:
                self._notes[f"error: {error}"] = None
                self._failed = True
            self._notes.update(self._trace.counter.notes)
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput["opmatrix"] = list(self._notes), self._failed
        if self._failed:
            session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """An xdist worker has finished."""
        notes, failed = getattr(node, "workeroutput", {}).get("opmatrix", ((), False))
        self._notes.update(dict.fromkeys(notes))
        self._failed |= failed

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.write_sep("-", f"opmatrix usage database: {self._path}")
        for note in self._notes:
            terminalreporter.write_line(note)
