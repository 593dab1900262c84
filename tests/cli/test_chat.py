"""The `chat` and `generate` commands, each in a process of its own, on pipes and on a terminal."""

import contextlib
import os
import pty
import select
import signal
import socket
import subprocess
import sys

import pytest
from tokenizers import Tokenizer

from steadylm.cli.chat import generate
from steadylm_client import Client
from tests.support.waiting import is_idle, wait_until

STEADYLM = [sys.executable, "-m", "steadylm"]


def run(*arguments, stdin=b""):
    done = subprocess.run([*STEADYLM, *arguments], input=stdin, capture_output=True, timeout=60)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def answer(server, prompt, **options):
    with Client(server.grpc) as client:
        return client.generate(prompt, **options).text


def message(role, content):
    return {"role": role, "content": content}


class Terminal:
    def __init__(self, process, screen):
        self.process, self._screen, self._unread = process, screen, b""

    def type(self, keys):
        os.write(self._screen, keys)

    def read_until(self, text):
        while text not in self._unread:
            assert select.select([self._screen], [], [], 30)[0], f"no {text} in {self._unread}"
            self._unread += os.read(self._screen, 4096)
        before, _, self._unread = self._unread.partition(text)
        return before


@contextlib.contextmanager
def on_terminal(*arguments):
    screen, device = pty.openpty()
    with subprocess.Popen(
        [*STEADYLM, *arguments],
        stdin=device,
        stdout=device,
        stderr=device,
        env=os.environ | {"TERM": "dumb"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job starts with it ignored
    ) as process:
        try:
            yield Terminal(process, screen)
        finally:
            process.kill()
            os.close(screen)
            os.close(device)


def test_generate_prints_the_answer_with_the_sampling_flags(tiny_server):
    expected = answer(tiny_server, "the dog", max_tokens=9, temperature=0.8, top_k=20, seed=5)
    flags = ["--max-tokens=9", "--temperature=0.8", "--top_k=20", "--seed=5"]
    assert run("generate", "the dog", f"--url={tiny_server.grpc}", *flags) == (0, expected + "\n", "")


def test_generate_reads_a_message_from_stdin_over_http(tiny_server):
    expected = answer(tiny_server, [message("system", "Be brief."), message("user", "café\n你好")], max_tokens=9)
    flags = [f"--url=http://{tiny_server.http}", "--max-tokens=9", "--system=Be brief."]
    assert run("generate", "-", *flags, stdin="café\n你好".encode()) == (0, expected + "\n", "")


def test_piped_chat_answers_each_line_with_the_conversation_so_far(tiny_server):
    history = [message("system", "Be brief."), message("user", "the fox")]
    first = answer(tiny_server, history, max_tokens=6)
    second = answer(tiny_server, [*history, message("assistant", first), message("user", "the dog")], max_tokens=6)
    flags = [f"--url={tiny_server.grpc}", "--max-tokens=6", "--system=Be brief."]
    assert run("chat", *flags, stdin=b"the fox\n\nthe dog") == (0, f"{first}\n{second}\n", "")


def test_ctrl_c_cancels_an_answer_and_the_chat_goes_on_until_ctrl_d(server):
    with on_terminal("chat", f"--url={server.grpc}", "--ignore-eos") as terminal:
        for question, word in ((b"My name is Ada. What is the capital of France?", b"Paris"), (b"My name?", b"name")):
            terminal.read_until(b"\n> ")
            terminal.type(question + b"\n")
            terminal.read_until(question)
            terminal.read_until(word)
            terminal.process.send_signal(signal.SIGINT)
            wait_until(lambda: is_idle(server), timeout_s=3)
        terminal.read_until(b"\n> ")
        terminal.type(b"\x04")
        assert terminal.process.wait(10) == 0


def test_ctrl_c_ends_generate_and_its_request(server):
    with on_terminal("generate", "1, 2, 3,", f"--url=http://{server.http}", "--ignore-eos") as terminal:
        terminal.read_until(b"4")
        terminal.process.send_signal(signal.SIGINT)
        assert terminal.process.wait(10) == 130
        wait_until(lambda: is_idle(server), timeout_s=3)


@pytest.mark.parametrize(
    ("text", "shown"),
    [("\x1b[2J", rb"\x1b[2J"), ("a\r\x08\x07\t\x7f", b"a\\x0d\\x08\\x07\t\\x7f"), ("\x9bH", rb"\x9bH")],
)
def test_an_answer_cannot_control_the_terminal(tiny_server, tiny_model, text, shown):
    tokenizer = Tokenizer.from_file(str(tiny_model / "tokenizer.json"))
    ids = [tokenizer.token_to_id(f"<0x{byte:02X}>") for byte in text.encode()]
    # No flag can dictate an answer, hence the direct call. Each byte outweighs the next until it has been used.
    biases = [50 * (len(ids) - position) for position in range(len(ids))]
    dictation = {"logit_bias_ids": ids, "logit_bias_values": biases, "repetition_penalty": 100, "max_tokens": len(ids)}
    screen, device = pty.openpty()
    with open(screen, "rb"), open(device, "w") as terminal, contextlib.redirect_stdout(terminal):
        generate.callback([1], as_chat=False, url=tiny_server.grpc, system=None, model=None, **dictation)
        assert Terminal(None, screen).read_until(b"\r\n") == shown


@pytest.mark.parametrize(
    ("arguments", "stdin", "complaint"),
    [
        (["generate", "Hi", "--top-p=2"], b"", "top_p must be from 0 to 1, not 2"),
        (["chat", "--max-tokens=0"], b"Hi\n", "max_tokens must be at least 1, not 0"),
        (["generate", "-"], b"\xff", r"text_input must be a string of valid Unicode, not '\udcff'"),
    ],
)
def test_a_refusal_is_one_sentence(tiny_server, arguments, stdin, complaint):
    assert run(*arguments, f"--url={tiny_server.grpc}", stdin=stdin) == (1, "", f"steadylm: {complaint}.\n")


def test_an_unreachable_server_is_one_sentence():
    with socket.socket() as reserved:  # bound, so that the port is ours, but not listening
        reserved.bind(("127.0.0.1", 0))
        status, output, complaint = run("generate", "Hi", f"--url=127.0.0.1:{reserved.getsockname()[1]}")
    assert (status, output, complaint.count("\n")) == (1, "", 1)
    assert complaint.startswith("steadylm: cannot reach a server at grpc://127.0.0.1:")


def test_the_other_commands_load_no_transport():
    code = "import sys, steadylm.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"grpc", "aiohttp", "gevent"} & set(loaded)


def test_the_gateways_address_is_told_from_tritons(tiny_server):
    status, output, error = run("generate", "Hello", "--url", f"http://{tiny_server.gateway}")
    assert (status, output) == (1, "")
    assert error.startswith(f"steadylm: http://{tiny_server.gateway} is the OpenAI API's address, and not Triton's;")
