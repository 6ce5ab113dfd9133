"""The noise report: one self-contained HTML file about one sensor and one range of time."""

from sensord.export.report.render import render_report

__all__ = ["render_report"]
