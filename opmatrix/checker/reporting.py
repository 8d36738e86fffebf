"""What the reports of `check` and `diagnose` both can do: pass or fail, and show themselves."""

import sys
from collections.abc import Iterable

from opmatrix.checker.findings import Outcome
from opmatrix.system.terminal import Terminal
from opmatrix.system.text import json_text
from opmatrix.views.layout import page_html, page_markdown, page_text
from opmatrix.views.page import Page


class Reporting:
    __slots__ = ()

    def _outcomes(self) -> Iterable[Outcome]:
        raise NotImplementedError

    def _page(self) -> Page:
        raise NotImplementedError

    def passed(self, strict: bool = False) -> bool:
        """Whether nothing raises or is wrong; with `strict`, also whether nothing falls back."""
        allowed = ("works",) if strict else ("works", "fallback")
        return all(outcome in allowed for outcome in self._outcomes())

    def __bool__(self) -> bool:
        """`passed()`. A failing report also prints itself to stderr, since `assert` would not show it."""
        if not self.passed():
            print(self, file=sys.stderr)
        return self.passed()

    def to_json(self) -> str:
        return json_text(self)

    def to_markdown(self) -> str:
        return page_markdown(self._page())

    def __str__(self) -> str:
        return page_text(self._page(), Terminal()).rstrip("\n")

    def _repr_html_(self) -> str:
        return page_html(self._page())

    __repr__ = __str__
    _repr_markdown_ = to_markdown
