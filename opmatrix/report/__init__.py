"""Views of a matrix. They return text and write nothing."""
