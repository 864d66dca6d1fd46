"""report.html: one file with no script, which fetches nothing."""

from injflood.reports.html.page import render_html

__all__ = ["render_html"]
