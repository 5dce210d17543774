"""Asks an OpenAI-compatible server for answers: Ollama, LM Studio, llama-server, vLLM or mlx_lm.server."""

import http.client
import json
import os
import urllib.error
import urllib.request
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit, urlunsplit

from mlx_dataprep.errors import SourceError, UsageError, first_line
from mlx_dataprep.evaluation.answers import Reply
from mlx_dataprep.model.locate import function_of, with_function
from mlx_dataprep.records import Json, Message

KEY_VARIABLE = "MLX_DATAPREP_API_KEY"
_LARGEST_REPLY = 2**24
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_CHECK_ADDRESS = "Check that --endpoint is the server's base address, which usually ends in /v1."
_HINTS = {
    401: f"Put the server's key in {KEY_VARIABLE}.",
    403: f"Put the server's key in {KEY_VARIABLE}.",
    404: f"{_CHECK_ADDRESS} Check --endpoint-model too.",
    429: "Wait, or ask for fewer --samples.",
}


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Rows and the key go to the server that the user named, and to no other."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


class Endpoint:
    def __init__(
        self, url: str, model: str | None = None, timeout: float = 120, template_arguments: Json | None = None
    ) -> None:
        """Without `model`, the server is asked for its list, which must have exactly one."""
        self.url, self._timeout, self._template_arguments = _base_address(url), timeout, template_arguments
        proxies = urllib.request.ProxyHandler({} if urlsplit(self.url).hostname in _LOOPBACK else None)
        self._opener = urllib.request.build_opener(proxies, _NoRedirects)
        self.model = model or self._only_model()

    def ask(self, messages: list[Message], tools: list[Any] | None, max_tokens: int) -> Reply:
        """The server's greedy answer to a conversation."""
        body = {"messages": list(map(_as_sent, messages)), "tools": tools}
        choice = self._first_choice(
            "chat/completions", body | {"chat_template_kwargs": self._template_arguments}, max_tokens
        )
        match choice.get("message"):
            case dict(message) if isinstance(content := message.get("content") or "", str):
                calls = message.get("tool_calls")
                return Reply(content, choice.get("finish_reason") != "length", calls if isinstance(calls, list) else [])
        raise self._not_compatible("an answer without a message")

    def complete(self, text: str, max_tokens: int) -> Reply:
        """The server's greedy continuation of a text."""
        choice = self._first_choice("completions", {"prompt": text}, max_tokens)
        if not isinstance(choice.get("text"), str):
            raise self._not_compatible("an answer without a text")
        return Reply(choice["text"], choice.get("finish_reason") != "length")

    def _only_model(self) -> str:
        try:
            listed = self._request("models").get("data")
        except _Refused as error:
            if error.status not in (404, 405, 501):
                raise
            return "default"  # a server of one model may keep no list
        names = [str(each.get("id")) for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
        if len(names) != 1:
            found = f"has these models: {', '.join(names[:12])}" if names else "lists no model"
            raise UsageError(f"{self.url} {found}. Name one with --endpoint-model.")
        return names[0]

    def _first_choice(self, path: str, body: Json, max_tokens: int) -> Json:
        options = {"model": self.model, "max_tokens": max_tokens, "temperature": 0, "stream": False}
        match self._request(path, {name: value for name, value in body.items() if value} | options):
            case {"choices": [dict(choice), *_]}:
                return choice
            case {"error": error}:
                raise SourceError(f"{self.url} reports an error: {_message_of(error)}. See the server's log.")
        raise self._not_compatible("JSON without choices")

    def _request(self, path: str, body: Json | None = None) -> Json:
        url, headers = f"{self.url}/{path}", {"Content-Type": "application/json"}
        if key := os.environ.get(KEY_VARIABLE, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise UsageError(f"{KEY_VARIABLE} has a character that no key has. Set it again.")
            headers["Authorization"] = f"Bearer {key}"
        request = urllib.request.Request(url, json.dumps(body).encode() if body else None, headers)
        try:
            with self._opener.open(request, timeout=self._timeout) as response:
                data = response.read(_LARGEST_REPLY)
        except urllib.error.HTTPError as error:
            raise _Refused(url, error) from None
        except (OSError, http.client.HTTPException, ValueError) as error:
            cause = error.reason if isinstance(error, urllib.error.URLError) else error
            if isinstance(cause, TimeoutError):
                raise SourceError(f"{url} gave no answer in {self._timeout:g} s. Raise --endpoint-timeout.") from None
            reason = getattr(cause, "strerror", None) or first_line(error, 120)
            raise SourceError(f"Cannot reach {url}: {reason}. Start the server, or correct --endpoint.") from None
        with suppress(ValueError, RecursionError):
            if isinstance(content := json.loads(data), dict):
                return content
        raise self._not_compatible("something other than a JSON object")

    def _not_compatible(self, what: str) -> SourceError:
        return SourceError(f"{self.url} sent {what}. {_CHECK_ADDRESS}")


class _Refused(SourceError):
    """The server answered with an error status."""

    def __init__(self, url: str, error: urllib.error.HTTPError) -> None:
        self.status, said = error.code, error.reason
        with suppress(OSError, ValueError, RecursionError, http.client.HTTPException), error:
            said = error.read(2**16).decode(errors="replace") or said
            said = json.loads(said)
        hint = _HINTS.get(error.code, "See the server's log.")
        if moved := error.headers.get("Location"):
            hint = f"It points to {moved}. If you trust that, name it with --endpoint."
        super().__init__(f"{url} answered {error.code}: {_message_of(said)}. {hint}")


def _base_address(url: str) -> str:
    """The address to which /models is added. A bare host gets /v1."""
    with suppress(ValueError):
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        if parts.username or parts.query:
            raise UsageError(f"--endpoint takes no password or query. Put a key in {KEY_VARIABLE}.")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
            return urlunsplit((parts.scheme, parts.netloc, path, "", ""))
    raise UsageError(f"--endpoint takes an address such as http://localhost:11434/v1, not {url!r}.")


def _message_of(error: Any) -> str:
    while isinstance(error, dict) and (inner := error.get("error") or error.get("message") or error.get("detail")):
        error = inner
    return " ".join(str(error).split())[:300].rstrip(".")


def _as_sent(message: Message) -> Message:
    """A message as the API takes it: without a training weight, and with each call's arguments as a string."""

    def call_as_sent(call: Json) -> Json:
        arguments = function_of(call).get("arguments")
        return call if isinstance(arguments, str) else with_function(call, arguments=json.dumps(arguments or {}))

    sent = {name: value for name, value in message.items() if name != "weight"}
    return sent | {"tool_calls": list(map(call_as_sent, calls))} if (calls := message.get("tool_calls")) else sent
