"""A result's page, as a notebook shows it."""

from html import escape

from mlx_dataprep.checking.report import Report
from mlx_dataprep.commands.freeze import FreezeResult
from mlx_dataprep.commands.train_result import TrainResult
from mlx_dataprep.evaluation.results import Evaluation
from mlx_dataprep.reports.evaluation_page import evaluation_page
from mlx_dataprep.reports.page import page
from mlx_dataprep.reports.run import result_text
from mlx_dataprep.reports.shipment import shipment_text
from mlx_dataprep.shipping.shipment import Shipment


def notebook_html(result: object) -> str:
    match result:
        case Report():
            return _framed(page(result, {}))
        case FreezeResult(report=report) | TrainResult(kind="check-failed", report=report):
            return notebook_html(report)
        case TrainResult():
            return f"<pre>{escape(result_text(result))}</pre>"
        case Evaluation():
            return _framed(evaluation_page(result))
        case Shipment():
            return f"<pre>{escape(shipment_text(result, colour=False))}</pre>"
    raise TypeError(f"{type(result).__name__} has no page.")


def _framed(html: str) -> str:
    """A whole page in a frame, so that its styles stay out of the notebook."""
    return f'<iframe sandbox srcdoc="{escape(html)}" style="width: 100%; height: 36rem; border: 0"></iframe>'
