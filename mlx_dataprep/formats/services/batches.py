"""The request and result files of a batch, from OpenAI, Anthropic or Gemini, joined by each request's id."""

from collections import Counter
from contextlib import suppress
from typing import Any

from mlx_dataprep.formats.fields import Fields, LeftOut, Unconvertible
from mlx_dataprep.formats.services.api_calls import exchange, leave_out, require_success
from mlx_dataprep.formats.services.values import dig, text_at
from mlx_dataprep.records import Json
from mlx_dataprep.sources.raw import RawRow

_REQUESTS, _RESULTS = ("body", "params", "request"), ("response", "result", "error")
_BOTH_FILES = "Name the file of requests and the file of results together, or a folder that holds just those."


def is_batch(fields: Fields) -> bool:
    row = fields.row
    has_id = "custom_id" in row or (
        "key" in row and (dig(row, "request", "contents") or dig(row, "response", "candidates"))
    )
    return bool(has_id) and any(isinstance(row.get(key), dict) for key in (*_REQUESTS, *_RESULTS))


def request_id(row: RawRow) -> tuple[str, Json]:
    if not (id := text_at(row.value, "custom_id") or text_at(row.value, "key")):
        raise Unconvertible("The row has no 'custom_id'.")
    return id, row.value


def with_results(rows: list[Json], omitted: Counter[str]) -> list[Json]:
    """One row of a request and its results, which are several if it was sent again."""
    requests = [request for row in rows if (request := _first(row, _REQUESTS))]
    if not requests:
        raise Unconvertible("No request has this result's id.", _BOTH_FILES)
    if any(request != requests[0] for request in requests):
        raise Unconvertible("Different requests have this id.", "Give each batch its own folder, and convert each.")
    results = [row for row in rows if _first(row, _RESULTS)]
    return [{"custom_id": rows[0].get("custom_id"), "request": requests[0], "results": results}]


def _first(row: Json, keys: tuple[str, ...]) -> Any:
    return next(filter(None, map(row.get, keys)), None)


def batch(fields: Fields) -> Json:
    """The request with its last whole answer."""
    request, results = fields.need("request"), fields.items("results")
    if not results:
        leave_out("request{s} without a result", "The request has no result.", _BOTH_FILES)
    for result in reversed(results[1:]):
        with suppress(LeftOut):
            return exchange(fields, request, _response(result))
    return exchange(fields, request, _response(results[0]))


def _response(row: Json) -> Any:
    if (code := text_at(row, "response", "status_code")) and not code.startswith("200"):
        leave_out("failed request{s}", f"The request has no answer (status {code[:3]}).")
    require_success("failed" if row.get("error") else text_at(row, "result", "type"))
    return dig(row, "response", "body") or dig(row, "result", "message") or row.get("response") or ""
