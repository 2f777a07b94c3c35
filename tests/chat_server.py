"""A chat server on loopback. It repeats each prompt, or gives its reply in `answers`, or fails as the prompt says."""

import json
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def completion(content, ending=None, **fields):
    return {"choices": [{"message": {"content": content, **fields}, "finish_reason": ending}]}


FAILURES = {
    "page": b"<html>",
    "torn": b'{"choices": [',
    "none": {"choices": []},
    "listed": [1],
    "no message": {"choices": [{"message": None}]},
    "no content": {"choices": [{"message": {}, "finish_reason": "stop"}]},
    "number": completion(7, "stop"),
    "odd parts": completion([{"text": None}]),
    "failed": completion(None, "error"),
    "overloaded": {"error": {"message": "overloaded"}},
    "thinking": completion(None, "length"),
    "out of tokens": completion(" ", "length"),
    "thinking aloud": completion("<think>Yes", "length"),
    "untagged": completion("Okay, the user wants to know whether", "length"),
    "unended": completion(""),
    "unended null": completion(None),
    "unended thought": completion("<think>Yes"),
    "short of room": {**completion("", "length"), "usage": {"completion_tokens": 10}},
}
_REPLIES = {
    **FAILURES,
    "null": completion(None, refusal="I cannot."),
    "silent": completion("", "stop"),
    "only thought": completion(None, "stop", reasoning_content="Hm"),
    "rambling": {**completion(None, "length", reasoning_content="Hm"), "usage": {"completion_tokens": 2048}},
    "cut": completion("A dog that is", "length"),
    "parts": completion([{"type": "text", "text": part} for part in ("a ", "dog")]),
}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, server = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server
        prompt, key = body["messages"][0]["content"][1]["text"], self.headers["Authorization"]
        server.requests.append((body, key))
        server.tries[prompt] += 1
        status, reply = 200, _REPLIES.get(prompt) or completion(server.answers.get(prompt, f" {prompt} "))
        if prompt.startswith("together"):
            server.pair.wait(10)
        elif prompt == "hang":
            server.is_hanging = True
            server.pair.wait(10)
            server.closing.wait(20)
            server.is_hanging = False
        elif prompt.isdecimal() and (prompt == "401" or server.tries[prompt] < 3):
            status, reply = int(prompt), {"error": {"message": f"not with {key}"}}
        elif prompt == "flaky" and server.tries[prompt] == 1:
            reply = FAILURES["out of tokens"]
        elif prompt == "filtered":
            status, reply = 400, {"error": {"code": "content_filter"}}
        elif prompt == "echo":
            reply = completion(key)
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", "text/html" if prompt == "page" else "application/json")
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@contextmanager
def serving(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.requests, server.tries, server.answers = [], Counter(), {}
        server.pair, server.closing = threading.Barrier(2), threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
