"""Summaries, figures, tables and HTML pages that show a person what was found or done."""
