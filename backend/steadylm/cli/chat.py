"""`steadylm chat` and `steadylm generate`: a running server's answers in the terminal."""

import contextlib
import io
import re
import sys
from collections.abc import Iterator
from typing import TextIO, Unpack

import click

from steadylm.cli.options import option, option_group
from steadylm_client import Client, ClientError, Message, Options, Prompt, Status  # it loads grpc only when used

_CTRL_C_STATUS = 130
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline

_request_options = option_group(
    option(
        "--url",
        default="grpc://127.0.0.1:8001",
        show_default=True,
        envvar="STEADYLM_URL",
        help="Triton's address: grpc://HOST:PORT or http://HOST:PORT.",
    ),
    option(
        "--model", help="The name that the model was given with --name or --named-model.  [default: the unnamed one]"
    ),
    option("--adapter", help="The name of one of the server's LoRA adapters.  [default: the base model]"),
    option("--system", help="A system message."),
    option("--max-tokens", type=int, help="Maximum tokens in an answer.  [default: until the context is full]"),
    option("--temperature", type=float, help="0 is greedy.  [default: 0, or 1 with --top-k, --top-p or --min-p]"),
    option("--top-k", type=int, help="Sample from the k most likely tokens."),
    option("--top-p", type=float, help="Sample from the most likely tokens whose probabilities add up to this."),
    option("--min-p", type=float, help="Drop tokens below this fraction of the top token's probability."),
    option("--repetition-penalty", type=float, help="Values above 1 discourage repetition."),
    option("--presence-penalty", type=float, help="Subtracted from the logit of each token already generated."),
    option("--frequency-penalty", type=float, help="Subtracted from a token's logit for each time it was generated."),
    option("--seed", type=int, help="The seed for sampling.  [default: a random seed]"),
    option("--stop", "stop_words", multiple=True, help="End the answer at this text. May be repeated."),
    option("--ignore-eos", is_flag=True, help="Keep generating past the model's EOS tokens."),
)


@click.command()
@click.argument("prompt")
@option("--chat", "as_chat", is_flag=True, help="Send PROMPT as a user's message, as --system also does.")
@_request_options
def generate(
    prompt: str, as_chat: bool, url: str, system: str | None, model: str | None, **options: Unpack[Options]
) -> None:
    """Stream a running server's continuation of PROMPT. With - for PROMPT, read it from stdin."""
    with _connect(url) as client:
        text = sys.stdin.read() if prompt == "-" else prompt
        messages = [*_system_messages(system), Message(role="user", content=text)]
        _stream_answer(client, model, messages if as_chat or system is not None else text, options, pieces=[])


@click.command()
@_request_options
def chat(url: str, system: str | None, model: str | None, **options: Unpack[Options]) -> None:
    """Chat with a running server, one message a line. Ctrl-C stops an answer and Ctrl-D exits."""
    history: list[Message] = []
    with _connect(url) as client:
        for line in filter(str.strip, _prompt_for_lines() if sys.stdin.isatty() else sys.stdin):
            question = Message(role="user", content=line.rstrip("\r\n"))
            pieces: list[str] = []
            try:
                with contextlib.suppress(KeyboardInterrupt):  # what was shown stays in the conversation
                    _stream_answer(client, model, [*_system_messages(system), *history, question], options, pieces)
            except ClientError as error:
                # Whoever is typing can try again, and would lose the conversation if we exited.
                if not (history and sys.stdin.isatty()):
                    raise
                click.echo(_error_line(error), err=True)
            else:
                history += [question, Message(role="assistant", content="".join(pieces))]


def _system_messages(system: str | None) -> list[Message]:
    return [] if system is None else [Message(role="system", content=system)]


def _prompt_for_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing and history)

    click.echo("Ctrl-C stops an answer and Ctrl-D exits.", err=True)
    while True:
        try:
            yield input("> " if sys.stdout.isatty() else "")
        except KeyboardInterrupt:  # drops the line, as in a shell
            click.echo(err=True)
        except EOFError:
            click.echo(err=True)
            return


def _stream_answer(client: Client, model: str | None, prompt: Prompt, options: Options, pieces: list[str]) -> None:
    """Print the answer and append its text to `pieces`, where the caller finds it even after Ctrl-C."""
    with client.stream(prompt, model=model, **options) as stream:
        try:
            for output in stream:
                pieces.append(output.text)
                print(_escape_for_terminal(output.text, sys.stdout), end="", flush=True)
                if output.finish_reason in ("cancelled", "timeout"):  # not by us: Ctrl-C leaves the loop
                    raise ClientError(Status.CANCELLED, f"the server cut the answer short ({output.finish_reason})")
        finally:
            if pieces:
                print(flush=True)


@contextlib.contextmanager
def _connect(url: str) -> Iterator[Client]:
    for stream, errors in ((sys.stdin, "surrogateescape"), (sys.stdout, "replace")):
        if isinstance(stream, io.TextIOWrapper):  # so that invalid input or output raises no UnicodeError
            stream.reconfigure(errors=errors)
    try:
        client = Client(url)
    except ValueError as error:
        sys.exit(f"steadylm: {error}.")
    try:
        with client:
            yield client
    except ClientError as error:
        sys.exit(_error_line(error))
    except KeyboardInterrupt:
        sys.exit(_CTRL_C_STATUS)


def _error_line(error: ClientError) -> str:
    prefix = "the server failed: " if error.status is Status.INTERNAL else ""
    return _escape_for_terminal(f"steadylm: {prefix}{error.message.rstrip('.')}.", sys.stderr)


def _escape_for_terminal(text: str, destination: TextIO) -> str:
    """Escape each control character, so that an escape sequence split over two chunks cannot get through."""
    if not destination.isatty():
        return text
    return _CONTROL_CHARACTER.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
