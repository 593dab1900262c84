"""Agent frameworks against a model that is trained for tools. `perf/clients/agents` runs this.

The clients run in their own environments, as `agents_python.py` and `agents_vercel.cjs`. Each of those programs takes
the gateway's URL as its argument and the tasks as JSON on standard input. It prints a JSON list of `Outcome`s.
"""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from perf.clients import agents_codex
from tests.support.server import running_server

_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_TIMEOUT_S = 1800
_NO_TELEMETRY = {
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
}


class Task(NamedTuple):
    """A question, and a tool with one string parameter that has the answer."""

    question: str
    tool: str
    description: str
    parameter: str
    argument: str
    """For any other argument, the tool returns "Not found."."""
    result: str
    secret: str
    """The part of the result that the final answer must contain."""


TASKS = (
    Task(
        question="What is the weather in Paris?",
        tool="get_weather",
        description="Get the current weather in a city.",
        parameter="city",
        argument="Paris",
        result="It is 23 degrees and foggy.",
        secret="23",
    ),
    Task(
        question="What is the status of order A1729?",
        tool="get_order_status",
        description="Look up the status of an order.",
        parameter="order_id",
        argument="A1729",
        result="Shipped, and now at the depot in Tromso.",
        secret="Tromso",
    ),
    Task(
        question="What is the phone extension of Maria?",
        tool="find_extension",
        description="Find the phone extension of an employee.",
        parameter="name",
        argument="Maria",
        result="4817",
        secret="4817",
    ),
)


class Outcome(NamedTuple):
    client: str
    tool: str
    arguments: list[str]
    """The argument of each call that reached the tool."""
    answer: str = ""
    error: str = ""


def run_clients(python: str, node_modules: str, url: str, tasks: Sequence[Task]) -> list[Outcome]:
    """All tasks run at once, so that the server batches them. That does not change its answers."""
    folder, tasks_json = Path(__file__).parent, json.dumps([task._asdict() for task in tasks])
    environment = os.environ | _NO_TELEMETRY | {"NODE_PATH": node_modules}

    def run(program: str, script: str) -> list[Outcome]:
        command = [program, str(folder / script), url]
        output = subprocess.check_output(command, input=tasks_json, env=environment, text=True, timeout=_TIMEOUT_S)
        return [Outcome(**fields) for fields in json.loads(output)]

    with ThreadPoolExecutor() as pool:
        from_python, from_node = pool.map(run, (python, "node"), ("agents_python.py", "agents_vercel.cjs"))
    return from_python + from_node


def report(outcomes: Sequence[Outcome], tasks: Sequence[Task]) -> bool:
    """Print a row for each outcome, and return whether all are right."""
    tasks_by_tool, num_right = {task.tool: task for task in tasks}, 0
    for outcome in outcomes:
        task = tasks_by_tool[outcome.tool]
        is_right = set(outcome.arguments) == {task.argument} and task.secret in outcome.answer
        num_right += is_right
        calls = f"{task.tool}{outcome.arguments}"
        print(f"{'ok' if is_right else 'WRONG':5} {outcome.client:35} {calls:26} {outcome.error or outcome.answer!r}")
    print(f"{num_right} of {len(outcomes)} tasks were finished.", flush=True)
    return num_right == len(outcomes)


def main(python: str, node_modules: str, model: str = _MODEL) -> int:
    with running_server(model) as server:
        outcomes = run_clients(python, node_modules, f"http://{server.gateway}", TASKS)
    all_finished = report(outcomes, TASKS)
    codex_finished = agents_codex.check(Path(node_modules, ".bin/codex"))
    return int(not (all_finished and codex_finished))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
