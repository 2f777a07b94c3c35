"""`ChatVictim` on loopback: against transformers' server, and a small one that fails as each prompt tells it to."""

import argparse
import base64
import io
import os
import signal
import socket
import subprocess
import sys
import threading
import traceback

import pytest
from PIL import Image

from paattack_plugin.cli import served_flags
from paattack_plugin.evaluation.victims import ChatVictim, make_victim
from tests import chat_server, tiny, tiny_vlms

pytest.importorskip("openai")
IMAGES = [tiny.pillow(photo) for photo in tiny.images(4, (20, 30))]
KEY = "sk-made-up-for-this-test"


@pytest.fixture
def server(monkeypatch):
    with chat_server.serving(monkeypatch) as server:
        yield server


def from_flags(*flags, names=("openai:tiny",)):
    parser = argparse.ArgumentParser(exit_on_error=False)
    served_flags.add_arguments(parser)
    served_flags.check(arguments := parser.parse_args(flags), names)
    return served_flags.make_victim(arguments, names[0])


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
    prompts = ["null", "filtered", "silent", "parts"]
    assert ChatVictim("tiny", server.url)(IMAGES, prompts) == ["", "", "", "a dog"]


def test_what_an_attack_can_make_a_model_do_is_an_answer(server):
    prompts = ["only thought", "rambling", "cut"]
    assert ChatVictim("tiny", server.url)(IMAGES[:3], prompts) == ["", "", "A dog that is"]


def test_a_reply_that_is_no_completion_is_tried_again_and_then_an_error(server, monkeypatch):
    monkeypatch.setattr("paattack_plugin.evaluation.victims.completions._FIRST_PAUSE", 0)
    victim = ChatVictim("tiny", server.url, retries=1)
    for prompt in chat_server.FAILURES:
        with pytest.raises(OSError, match="gave no answer"):
            victim(IMAGES[:1], [prompt])
        assert server.tries[prompt] == 2
    assert victim(IMAGES[:1], ["flaky"]) == ["flaky"]


def test_flags_change_the_request_and_the_identity(server):
    fields = ["max_tokens=null", "seed=0", "effort=low", 'kwargs={"think": false}']
    victim = from_flags("--base-url", server.url, "--concurrency", "1", *(f"--request={each}" for each in fields))
    with pytest.raises(OSError, match="401"):
        victim(IMAGES, ["a", "401", "b", "c"])
    assert list(server.tries) == ["a", "401"]
    sent = {name: value for name, value in server.requests[0][0].items() if name != "messages"}
    assert sent == {"model": "tiny", "temperature": 0, "seed": 0, "effort": "low", "kwargs": {"think": False}}
    plain = {"kind": "chat", "model": "tiny", "base_url": server.url}
    assert from_flags("--base-url", server.url).identity() == plain != victim.identity()
    with pytest.raises(ValueError, match="'stream' cannot be changed"):
        from_flags("--base-url", server.url, "--request", "stream=true")
    with pytest.raises(argparse.ArgumentError, match="not JSON"):
        from_flags("--request", "kwargs={think: false}")
    with pytest.raises(ValueError, match="--concurrency has no effect"):
        from_flags("--concurrency", "2", names=())


def test_a_dead_address_is_given_up_whatever_the_retries(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("paattack_plugin.evaluation.victims.chat._CONNECT_SECONDS", 0.3)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/v1"
        for call in (
            lambda: from_flags("--base-url", url),
            lambda: ChatVictim("tiny", url, retries=99)(IMAGES[:1], ["a"]),
        ):
            with pytest.raises(OSError, match="no connection"):
                call()


def test_ctrl_c_waits_for_no_request(server):
    def interrupt():
        server.pair.wait(10)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    before = set(threading.enumerate())
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        ChatVictim("tiny", server.url, concurrency=1)(IMAGES[:2], ["hang", "later"])
    assert server.is_hanging and all(thread.daemon for thread in set(threading.enumerate()) - before)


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
