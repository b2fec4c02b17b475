"""A report as text, as Markdown and as a page."""
