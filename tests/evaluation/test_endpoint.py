"""`eval --endpoint`, against a small server on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from evaluating import TOPICS
from support import CALL, TOOLS, assistant, user

from mlx_dataprep.commands.eval import evaluate
from mlx_dataprep.errors import SourceError, UsageError
from mlx_dataprep.evaluation.endpoint import KEY_VARIABLE, Endpoint


def choice(message, finish_reason="stop"):
    return 200, {"choices": [{"message": message, "finish_reason": finish_reason}]}


@pytest.fixture
def server():
    """Its `reply` takes a request's body, and returns a status and content, or None to say nothing."""
    closing = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send(200, {"data": [{"id": name} for name in own.models]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            own.requests.append((self.path, self.headers["Authorization"], body))
            if reply := own.reply(body):
                self.send(*reply)
            else:
                closing.wait()

        def send(self, status, content):
            self.send_response(status)
            if status == 302:
                self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(content if isinstance(content, bytes) else json.dumps(content).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as own:
        own.url, own.models, own.requests = f"http://127.0.0.1:{own.server_port}", ["mine"], []
        threading.Thread(target=own.serve_forever, args=[0.01]).start()
        yield own
        closing.set()
        own.shutdown()


def test_a_server_gives_the_answers_of_given(labeller, server, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "key")
    server.reply = lambda body: choice({"content": dict(TOPICS)[body["messages"][-1]["content"].split()[-1]]})
    result = evaluate(labeller, endpoint=server.url, samples=9, max_tokens=4)
    assert result.ok and result.to_json()["given"]["metrics"]["accuracy"]["value"] == 1
    path, key, body = server.requests[0]
    assert (path, key, len(server.requests)) == ("/v1/chat/completions", "Bearer key", 9)
    assert (body["model"], body["temperature"], body["max_tokens"], len(body["messages"])) == ("mine", 0, 4, 1)

    server.reply = lambda body: choice({"content": "tide<|close|>\n"}, "length")
    result = evaluate(labeller, endpoint=server.url, samples=9, max_tokens=4, require="given.accuracy>0")
    assert not result.ok and result.scores["given"].stop_rate == 0
    assert any("end of their turn" in each for each in result.warnings)


def test_calls_go_both_ways_in_the_apis_form(server):
    server.reply = lambda body: choice({"content": None, "tool_calls": [CALL]}, "tool_calls")
    history = [user("a"), assistant("", tool_calls=[CALL], weight=1)]
    assert Endpoint(f"{server.url}/v1/chat/completions").ask(history, TOOLS, 9) == ("", True, [CALL])
    sent = server.requests[0][2]["messages"][1]
    assert "weight" not in sent and json.loads(sent["tool_calls"][0]["function"]["arguments"])["days"] == 2


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((500, {"error": {"message": "out of\nmemory"}}), "answered 500: out of memory"),
        ((404, {"error": "model 'x' not found"}), "model 'x' not found.*--endpoint-model"),
        ((401, b"no"), KEY_VARIABLE),
        ((302, b""), "points to /elsewhere"),
        ((200, b"<html>"), "other than a JSON object"),
        ((200, {"choices": []}), "without choices"),
        ((200, {"error": "busy"}), "busy"),
        (None, "no answer in 0.2 s"),
    ],
)
def test_a_servers_error_is_told(server, reply, message):
    server.reply = lambda body: reply
    with pytest.raises(SourceError, match=message):
        Endpoint(server.url, "mine", timeout=60 if reply else 0.2).ask([user("a")], None, 1)


def test_a_server_with_several_models_and_one_that_has_stopped(server):
    server.models = ["a", "b"]
    with pytest.raises(UsageError, match=r"a, b\. Name one with --endpoint-model"):
        Endpoint(server.url)
    server.shutdown()
    server.server_close()
    with pytest.raises(SourceError, match="Cannot reach"):
        Endpoint(server.url)
    with pytest.raises(UsageError, match="takes an address"):
        Endpoint("http://")
