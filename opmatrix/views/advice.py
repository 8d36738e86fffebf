"""Advice as part of a page."""

from opmatrix.views.page import Code, Text


def with_code(sentences: str) -> Text:
    """The advice table marks code with backticks."""
    return tuple(Code(part, quoted=True) if index % 2 else part for index, part in enumerate(sentences.split("`")))
