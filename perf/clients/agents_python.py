"""Runs in the clients' own environment. `agents_check.py` describes the input and the output.

Each client is used as in its quick start, with temperature 0, a limit on tokens, and no retries.
"""

# mypy's environment lacks most of these clients.
# mypy: disable-error-code="import-not-found"

import asyncio
import contextlib
import inspect
import json
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import agents
import anthropic
import litellm
import openai
import pydantic
import pydantic_ai
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

_MODEL, _KEY = "local", "unused"
_INSTRUCTIONS = "You are a helpful assistant."
"""For the clients whose quick start has a system prompt."""
_MAX_TOKENS = 128
_MAX_REQUESTS = 4
"""For one task. It ends the run of a model that keeps calling."""

Tool = Callable[..., str]
Client = Callable[[str, str, Tool], str]
"""Takes the gateway's URL, a question and a tool, and returns the final answer."""


class Reply(pydantic.BaseModel):
    answer: str


def _openai_client(url: str) -> openai.AsyncOpenAI:
    return openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=_KEY, max_retries=0)


def run_agents_sdk(model_class: Any, output_type: type[Reply] | None, url: str, question: str, tool: Tool) -> str:
    agent = agents.Agent(
        name="Assistant",
        instructions=_INSTRUCTIONS,
        model=model_class(_MODEL, _openai_client(url)),
        model_settings=agents.ModelSettings(temperature=0, max_tokens=_MAX_TOKENS),
        tools=[agents.function_tool(tool)],
        output_type=output_type,
    )
    output = asyncio.run(agents.Runner.run(agent, question, max_turns=_MAX_REQUESTS)).final_output
    return str(output.answer if output_type else output)


def run_pydantic_ai(url: str, question: str, tool: Tool) -> str:
    model = OpenAIChatModel(_MODEL, provider=OpenAIProvider(openai_client=_openai_client(url)))
    settings = {"temperature": 0, "max_tokens": _MAX_TOKENS}
    agent = pydantic_ai.Agent(model, instructions=_INSTRUCTIONS, tools=[tool], model_settings=settings, retries=0)
    limits = pydantic_ai.UsageLimits(request_limit=_MAX_REQUESTS)
    return str(asyncio.run(agent.run(question, usage_limits=limits)).output)


def run_langchain(url: str, question: str, tool: Tool) -> str:
    model = ChatOpenAI(
        model=_MODEL, base_url=f"{url}/v1", api_key=_KEY, temperature=0, max_tokens=_MAX_TOKENS, max_retries=0
    )
    inputs = {"messages": [{"role": "user", "content": question}]}
    agent = create_agent(model, tools=[tool], system_prompt=_INSTRUCTIONS)
    state = agent.invoke(inputs, {"recursion_limit": 2 * _MAX_REQUESTS})
    return str(state["messages"][-1].text)


def run_litellm(url: str, question: str, tool: Tool) -> str:
    """LiteLLM leaves the schema and the loop to its user."""
    names = list(inspect.signature(tool).parameters)
    parameters = {"type": "object", "properties": {name: {"type": "string"} for name in names}, "required": names}
    function = {"name": tool.__name__, "description": tool.__doc__, "parameters": parameters}
    messages = [{"role": "user", "content": question}]
    for _ in range(_MAX_REQUESTS):
        response = litellm.completion(
            model=f"openai/{_MODEL}",
            api_base=f"{url}/v1",
            api_key=_KEY,
            messages=messages,
            tools=[{"type": "function", "function": function}],
            temperature=0,
            max_tokens=_MAX_TOKENS,
            max_retries=0,
        )
        message = response.choices[0].message
        if not message.tool_calls:
            return str(message.content)
        messages.append(message)
        for call in message.tool_calls:
            result = tool(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "name": call.function.name, "content": result})
    raise RuntimeError(f"no answer after {_MAX_REQUESTS} requests")


def run_anthropic(url: str, question: str, tool: Tool) -> str:
    runner = anthropic.Anthropic(base_url=url, api_key=_KEY, max_retries=0).beta.messages.tool_runner(
        model=_MODEL,
        messages=[{"role": "user", "content": question}],
        tools=[anthropic.beta_tool(tool)],
        max_tokens=_MAX_TOKENS,
        max_iterations=_MAX_REQUESTS,
        extra_body={"temperature": 0},  # the SDK has no parameter for it
    )
    message = runner.until_done()
    if message.stop_reason == "tool_use":
        raise RuntimeError(f"no answer after {_MAX_REQUESTS} requests")
    return "".join(block.text for block in message.content if block.type == "text")


_CLIENTS: dict[str, Client] = {
    "Agents SDK, chat": partial(run_agents_sdk, agents.OpenAIChatCompletionsModel, None),
    "Agents SDK, chat, output_type": partial(run_agents_sdk, agents.OpenAIChatCompletionsModel, Reply),
    "Agents SDK, Responses": partial(run_agents_sdk, agents.OpenAIResponsesModel, None),
    "Agents SDK, Responses, output_type": partial(run_agents_sdk, agents.OpenAIResponsesModel, Reply),
    "pydantic-ai": run_pydantic_ai,
    "LangChain": run_langchain,
    "LiteLLM": run_litellm,
    "anthropic": run_anthropic,
}


def _create_tool(task: dict[str, str], arguments: list[str]) -> Tool:
    """Return what looks like `def get_weather(city: str) -> str`. It appends each call's argument to `arguments`."""
    parameter = inspect.Parameter(task["parameter"], inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=str)
    signature = inspect.Signature([parameter], return_annotation=str)

    def tool(*args: str, **kwargs: str) -> str:
        (argument,) = signature.bind(*args, **kwargs).args
        arguments.append(argument)
        return task["result"] if argument == task["argument"] else "Not found."

    tool.__name__, tool.__doc__ = task["tool"], task["description"]
    tool.__annotations__ = {parameter.name: str, "return": str}
    tool.__signature__ = signature  # type: ignore[attr-defined]
    return tool


def _outcome(url: str, client: str, task: dict[str, str]) -> dict[str, Any]:
    arguments: list[str] = []
    outcome = {"client": client, "tool": task["tool"], "arguments": arguments}
    try:
        return outcome | {"answer": _CLIENTS[client](url, task["question"], _create_tool(task, arguments))}
    except Exception as error:
        return outcome | {"error": f"{type(error).__name__}: {error}"}


def main(url: str) -> None:
    tasks = json.load(sys.stdin)
    # LiteLLM prints advice when a request fails.
    with contextlib.redirect_stdout(sys.stderr), ThreadPoolExecutor(len(_CLIENTS) * len(tasks)) as pool:
        futures = [pool.submit(_outcome, url, client, task) for client in _CLIENTS for task in tasks]
    json.dump([future.result() for future in futures], sys.stdout)


if __name__ == "__main__":
    main(sys.argv[1])
