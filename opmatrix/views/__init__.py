"""Documents laid out as text, Markdown, CSV or HTML. They return text and write nothing."""
