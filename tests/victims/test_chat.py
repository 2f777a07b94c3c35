"""`ChatVictim` on loopback: against transformers' server, and a small one that fails as each prompt tells it to."""

import base64
import io
import json
import os
import socket
import subprocess
import sys
import threading
import traceback
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

from paattack_plugin.evaluation.victims import ChatVictim, make_victim
from tests import tiny, tiny_vlms

pytest.importorskip("openai")
IMAGES = [tiny.pillow(photo) for photo in tiny.images(4, (20, 30))]
KEY = "sk-made-up-for-this-test"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt, key = body["messages"][0]["content"][1]["text"], self.headers["Authorization"]
        self.server.requests.append((body, key))
        self.server.tries[prompt] += 1
        status, reply = 200, {"choices": [{"message": {"content": f" {prompt} "}}]}
        if prompt.startswith("together"):
            self.server.pair.wait(10)
        elif prompt.isdecimal() and (prompt == "401" or self.server.tries[prompt] < 3):
            status, reply = int(prompt), {"error": {"message": f"not with {key}"}}
        elif prompt == "null":
            reply = {"choices": [{"message": {"content": None, "refusal": "I cannot."}}]}
        elif prompt == "none":
            reply = {"choices": []}
        elif prompt == "failed":
            reply = {"choices": [{"message": {"content": None}, "finish_reason": "error"}]}
        elif prompt == "overloaded":
            reply = {"error": {"message": "overloaded"}}
        elif prompt == "thinking":
            reply = {"choices": [{"message": {"content": None}, "finish_reason": "length"}]}
        elif prompt == "parts":
            reply = {"choices": [{"message": {"content": [{"type": "text", "text": part} for part in ("a ", "dog")]}}]}
        elif prompt == "filtered":
            status, reply = 400, {"error": {"code": "content_filter"}}
        elif prompt == "echo":
            reply = {"choices": [{"message": {"content": key}}]}
        self.send_response(status)
        self.send_header("Content-Type", "text/html" if prompt == "page" else "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(b"<html>" if prompt in ("page", "torn") else json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.tries, server.pair = [], Counter(), threading.Barrier(2)
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_exact_pixels_go_out_together_and_answers_return_in_order(server):
    prompts = [f"together {index}" for index in range(4)]
    assert make_victim("openai:org/tiny:v1", base_url=server.url)(IMAGES, prompts, max_new_tokens=7) == prompts
    for body, _ in server.requests:
        picture, text = body["messages"][0]["content"]
        sent = Image.open(io.BytesIO(base64.b64decode(picture["image_url"]["url"].partition(",")[2])))
        assert (sent.format, sent.tobytes()) == ("PNG", IMAGES[prompts.index(text["text"])].tobytes())
        assert (body["model"], body["temperature"], body["max_tokens"]) == ("org/tiny:v1", 0, 7)


def test_busy_and_failing_servers_are_tried_again(server):
    assert ChatVictim("tiny", server.url)(IMAGES[:2], ["429", "503"]) == ["429", "503"]
    with pytest.raises(OSError, match=r"tiny at http.*500"):
        ChatVictim("tiny", server.url, retries=1)(IMAGES[:1], ["500"])


def test_no_answer_is_an_empty_one(server):
    assert ChatVictim("tiny", server.url)(IMAGES[:3], ["null", "filtered", "parts"]) == ["", "", "a dog"]


@pytest.mark.parametrize("prompt", ["page", "torn", "none", "failed", "overloaded", "thinking"])
def test_a_reply_that_is_no_completion_is_an_error(server, prompt):
    with pytest.raises(OSError, match="gave no answer"):
        ChatVictim("tiny", server.url)(IMAGES[:1], [prompt])


def test_the_key_goes_to_the_server_and_nowhere_else(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\n")
    victim = ChatVictim("tiny", server.url)
    with pytest.raises(OSError, match="401") as caught:
        victim(IMAGES[:1], ["401"])
    assert [key for _, key in server.requests] == [f"Bearer {KEY}"]
    shown = [*traceback.format_exception(caught.value), repr(victim), victim.identity(), victim(IMAGES[:1], ["echo"])]
    assert KEY not in str(shown)


def test_there_is_no_default_address_and_no_password_in_one(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    with pytest.raises(ValueError, match="--base-url"):
        make_victim("openai:tiny")
    with pytest.raises(ValueError, match="no password") as caught:
        ChatVictim("tiny", server.url.replace("//", f"//me:{KEY}@"))
    assert KEY not in str(caught.value) and not server.requests


def test_transformers_own_server_gives_the_local_answers(tmp_path, monkeypatch):
    pytest.importorskip("fastapi"), pytest.importorskip("uvicorn")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    tiny_vlms.save("llava_next", tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["transformers.cli.transformers", "serve", "--host=127.0.0.1", f"--port={port}", "--device=cpu"]
    offline = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    prompts = ["is there a dog ?", "what ?", "red cat", "two"]
    with subprocess.Popen([sys.executable, "-m", *command], env=offline, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("running on" in line for line in process.stderr)
            served = ChatVictim(str(tmp_path), f"http://127.0.0.1:{port}/v1", api_key="none")(IMAGES, prompts, 5)
        finally:
            process.kill()
    assert served == make_victim(*tiny_vlms.llava_next())(IMAGES, prompts, 5)
