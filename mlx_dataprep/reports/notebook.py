"""A result's page, as a notebook shows it."""

from html import escape

from mlx_dataprep.checking.report import Report
from mlx_dataprep.commands.freeze import FreezeResult
from mlx_dataprep.reports.page import page


def notebook_html(result: object) -> str:
    if isinstance(result, FreezeResult):
        result = result.report
    assert isinstance(result, Report)
    return _framed(page(result, {}))


def _framed(html: str) -> str:
    """A whole page in a frame, so that its styles stay out of the notebook."""
    return f'<iframe sandbox srcdoc="{escape(html)}" style="width: 100%; height: 36rem; border: 0"></iframe>'
