"""Every part of a chat reaches the prompt, or the chat is refused. Each template here has one family's habit."""

import itertools
import json
import re
from types import SimpleNamespace

import pytest

from steadylm.protocol.errors import RequestError
from steadylm.protocol.request import PromptInputs
from steadylm.text import chat_template
from steadylm.text.chat_template import ChatTemplate
from steadylm.text.sandbox import SandboxLimitError
from steadylm.text.tool_parsers.detection import OutputFormat

END = "<|end|>"
TOOLS = [{"type": "function", "function": {"name": "get_tide"}}]


def each_message(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


def refuse_if(condition):
    return "{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}"


def with_calls(call, calls="m.tool_calls", text="{{ m.content }}"):
    """A template that knows tools. `call` writes the call `c`."""
    written = "{% for c in (" + calls + " if m.tool_calls else []) %}(" + call + "){% endfor %}"
    result = "{{ '#' ~ m.tool_call_id if m.tool_call_id }}"
    return "{% for t in tools or [] %}<{{ t.function.name }}>{% endfor %}" + each_message(
        "[{{ m.role }}" + result + ":" + text + written + "]"
    )


TURN = "[{{ m.role }}:{{ m.content }}]"
CALL = "{{ c.id }} {{ c.function.name }} {{ c.function.arguments | tojson }}"
ANY_ROLE = each_message(TURN) + "{{ '[assistant:' if add_generation_prompt }}"
THREE_ROLES = "{# for the developer: no tools or tool_calls | tojson #}" + each_message(
    "{% if m.role in ['system', 'user', 'assistant'] %}" + TURN + "{% endif %}"
)
FIRST_SYSTEM_ONLY = each_message(
    "{% if m.role != 'developer' and (m.role != 'system' or loop.first) %}" + TURN + "{% endif %}"
)
ONE_DEVELOPER = each_message(
    "{% if m.role in ['system', 'developer'] %}{{ '[rules:' ~ m.content ~ ']' if loop.first }}{% else %}"
    + TURN
    + "{% endif %}"
)
OWN_DEVELOPER = each_message("{% if m.role == 'developer' %}[rules:{{ m.content }}]{% else %}" + TURN + "{% endif %}")
ALTERNATING = each_message(refuse_if("m.role != loop.cycle('user', 'assistant')") + TURN)
PARTS = each_message("[{{ m.role }}:{% for part in m.content %}{{ part.text }}{% endfor %}]")
PARTS_BUT_SYSTEM = each_message("[{{ m.role }}:{{ m.content if m.role == 'system' else m.content[0].text }}]")
ESCAPING = each_message("[{{ m.role }}:{{ m.content | tojson }}]")
NATIVE = with_calls(CALL)
NINE_CHARACTER_IDS = with_calls(refuse_if("c.id | length != 9") + CALL)
ID_FOR_NAME = with_calls("{{ c.id }} {{ c.function.arguments | tojson }}")
JOINS_ARGUMENTS = with_calls("{{ c.function.name + ' ' + c.function.arguments }}")
PRINTS_ARGUMENTS = with_calls("{{ c.function.name }} {{ c.function.arguments }}")
FIRST_CALL_ONLY = with_calls(CALL, calls="m.tool_calls[:1]")
CALL_HIDES_TEXT = with_calls(CALL, text="{{ m.content if not m.tool_calls }}")
NEEDS_TOOL_LIST = NATIVE.replace("tools or []", "tools")
TEMPLATES = {name: value for name, value in globals().items() if name.isupper() and "in messages" in str(value)}


def template_of(source):
    tokenizer = SimpleNamespace(chat_template=source, special_tokens_map={}, get_chat_template=lambda tools: source)
    return ChatTemplate(tokenizer, SimpleNamespace(added_tokens={END: 0}, special_tokens={END: 0}), OutputFormat())


def render(template, messages, tools=None, **inputs):
    template = template_of(template) if isinstance(template, str) else template
    return template.render(PromptInputs(messages=json.dumps(messages), tools=tools and json.dumps(tools), **inputs))


def said(role, content, **rest):
    return {"role": role, "content": content, **rest}


def chat(roles):
    """`chat("su")` is a system message "s0" and a user's "u1"."""
    names = {name[0]: name for name in ("system", "developer", "user", "assistant", "tool")}
    return [said(names[letter], f"{letter}{index}") for index, letter in enumerate(roles)]


def calls(*ids, text=None):
    """A message with a call for each id, and the results in the opposite order."""
    made = [
        {"id": each, "function": {"name": f"f_{each}", "arguments": json.dumps({"k": f"v_{each}"})}} for each in ids
    ]
    results = [said("tool", f"r_{each}", tool_call_id=each) for each in reversed(ids)]
    return [said("assistant", text, tool_calls=made), *results]


@pytest.mark.parametrize("source", TEMPLATES.values(), ids=TEMPLATES)
def test_no_order_of_roles_loses_or_repeats_a_text(source):
    template = template_of(source)
    for roles in itertools.product("sduatc", repeat=3):
        messages = []
        for index, message in enumerate(chat("".join(roles).replace("c", "a"))):
            is_call = roles[index] == "c"
            messages += calls(f"x{index}", f"y{index}", text=message["content"]) if is_call else [message]
        prompt = render(template, messages, TOOLS).text
        texts = [each["content"] for each in messages] + re.findall(r"v_\w+", json.dumps(messages)) + ["get_tide"]
        assert [prompt.count(text) for text in texts] == [1] * len(texts), prompt
        assert all(name in prompt for name in re.findall(r"f_\w+", json.dumps(messages))), prompt


@pytest.mark.parametrize(
    ("source", "roles", "prompt"),
    [
        (ANY_ROLE, "suusa", "[system:s0][user:u1][user:u2][system:s3][assistant:a4][assistant:"),
        (ANY_ROLE, "du", "[system:d0][user:u1][assistant:"),
        (THREE_ROLES, "du", "[system:d0][user:u1]"),
        (OWN_DEVELOPER, "sdu", "[system:s0][rules:d1][user:u2]"),
        (ONE_DEVELOPER, "sdu", "[rules:s0\n\nd1][user:u2]"),
        (FIRST_SYSTEM_ONLY, "sdu", "[system:s0\n\nd1][user:u2]"),
        (FIRST_SYSTEM_ONLY, "suasu", "[system:s0][user:u1][assistant:a2][user:s3\n\nu4]"),
        (ALTERNATING, "suu", "[user:s0\n\nu1\n\nu2]"),
        (ALTERNATING, "au", "[user:][assistant:a0][user:u1]"),
        (PARTS, "sua", "[system:s0][user:u1][assistant:a2]"),
        (PARTS_BUT_SYSTEM, "sua", "[system:s0][user:u1][assistant:a2]"),
        (NEEDS_TOOL_LIST, "u", "[user:u0]"),
    ],
)
def test_turns_change_no_more_than_the_template_needs(source, roles, prompt):
    assert render(source, chat(roles)).text == prompt


@pytest.mark.parametrize(
    ("source", "turns"),
    [
        (NATIVE, '[assistant:So(a f_a {"k": "v_a"})(b f_b {"k": "v_b"})][tool#b:r_b][tool#a:r_a]'),
        (JOINS_ARGUMENTS, '[assistant:So(f_a {"k": "v_a"})(f_b {"k": "v_b"})][tool#b:r_b][tool#a:r_a]'),
        (PRINTS_ARGUMENTS, '[assistant:So(f_a {"k": "v_a"})(f_b {"k": "v_b"})][tool#b:r_b][tool#a:r_a]'),
        (
            FIRST_CALL_ONLY,
            '[assistant:So(a f_a {"k": "v_a"})][tool#a:r_a][assistant:(b f_b {"k": "v_b"})][tool#b:r_b]',
        ),
        (
            CALL_HIDES_TEXT,
            '[assistant:So][assistant:(a f_a {"k": "v_a"})][tool#a:r_a][assistant:(b f_b {"k": "v_b"})][tool#b:r_b]',
        ),
        (
            ID_FOR_NAME,
            '[assistant:So(functions.f_a:0 {"k": "v_a"})(functions.f_b:1 {"k": "v_b"})]'
            "[tool#functions.f_b:1:r_b][tool#functions.f_a:0:r_a]",
        ),
    ],
    ids=["native", "joins", "prints", "first only", "hides text", "id for name"],
)
def test_calls_keep_the_templates_own_syntax(source, turns):
    assert render(source, chat("u") + calls("a", "b", text="So"), TOOLS).text == "<get_tide>[user:u0]" + turns


def test_foreign_ids_become_nine_characters_and_stay_the_same_in_the_next_turn():
    messages = chat("u") + calls("call_1", "call_2", "abcDEF123")
    prompt = render(NINE_CHARACTER_IDS, messages).text
    made = {name: call_id for call_id, name in re.findall(r"\(([A-Za-z0-9]{9}) f_(\w+)", prompt)}
    assert made == {name: call_id for call_id, name in re.findall(r"\[tool#(\w+):r_(\w+)", prompt)}
    assert (len(set(made.values())), made["abcDEF123"]) == (3, "abcDEF123")
    assert render(NINE_CHARACTER_IDS, messages + calls("call_3")).text.startswith(prompt)


def test_a_result_in_plain_text_asks_for_an_answer():
    prompt = render(THREE_ROLES, chat("u") + calls("a"), TOOLS).text
    assert re.search(r"\[user:<tool_response>\nr_a\n</tool_response>\n\n[^<]*[Aa]nswer[^<]*\]$", prompt)


def test_tools_whose_schema_the_template_cannot_write_become_text():
    source = NATIVE.replace("t.function.name", "t.function.name + t.function.description")
    assert render(source, chat("u"), TOOLS).text.startswith('[user:You can call these functions:\n{"name": "get_tide"}')


@pytest.mark.parametrize(
    ("message", "turn"),
    [
        (said("user", [{"type": "text", "text": text} for text in ("12", "34")]), "[user:12\n34]"),
        (said("user", None), "[user:]"),
        (said("assistant", None, refusal="No."), "[assistant:No.]"),
        (said("assistant", None, function_call={"name": "f", "arguments": "{}"}), "[assistant:( f {})]"),
    ],
)
def test_each_form_of_a_message_is_shown(message, turn):
    assert render(NATIVE, [message]).text == turn


@pytest.mark.parametrize(
    ("source", "messages", "start"),
    [
        (THREE_ROLES, [*chat("u"), said("critic", "u0")], "messages[1], with the role 'critic', would not reach"),
        (ANY_ROLE.replace("in messages", "in messages[-5:]"), chat("uauaua"), "messages[0], with the role 'user',"),
        (refuse_if("true"), chat("u"), "messages were refused by the chat template: 'no'"),
    ],
)
def test_what_no_reshaping_can_show_is_refused(source, messages, start):
    template = template_of(source)
    for _ in range(2):  # the second time from the cache
        with pytest.raises(RequestError, match="^" + re.escape(start)):
            render(template, messages)


def test_a_marker_that_ends_every_turn_does_not_cut_an_answer():
    source = each_message("{{ m.content }}</think>")
    assert render(source, [said("assistant", "a</think>b")]).text == "a</think>b</think>"


def test_an_escaped_text_is_not_taken_for_a_lost_one():
    messages = [each | {"content": 'a "b"\nc'} for each in chat("uauauau")]
    assert render(ESCAPING, messages).text.count(r'"a \"b\"\nc"') == 7


def test_a_dialogue_of_any_length_is_rendered_once(monkeypatch):
    template, runs, run = template_of(NATIVE), [], chat_template.run_template
    render(template, chat("suau"), TOOLS)
    monkeypatch.setattr(chat_template, "run_template", lambda *arguments: runs.append(1) or run(*arguments))
    for length in range(1, 11):
        render(template, [each | {"content": f"{END} {length} "} for each in chat("su" + "au" * length)], TOOLS)
    assert len(runs) == 10


@pytest.mark.parametrize("source", TEMPLATES.values(), ids=TEMPLATES)
def test_no_reshaping_lets_a_text_spell_a_marker(source):
    halves = [{"type": "text", "text": text} for text in (END, END[:3], END[3:])]
    messages = [said(role, halves) for role in ("system", "developer", "user", "user", "system")]
    messages += [*calls(END, "b", text=END), said("user", END[:3]), said("user", END[3:])]
    rendered = render(source, messages, [{"function": {"name": END}}], continue_final_message=True)
    spelt = [range(*match.span()) for match in re.finditer(re.escape(END), rendered.text)]
    assert spelt == rendered.literals
    assert len(spelt) >= 10


@pytest.mark.parametrize(
    ("source", "text", "prompt"),
    [
        (ANY_ROLE, "1. ", "[user:u0][assistant:1. "),
        (ANY_ROLE, "", "[user:u0][assistant:"),
        (ANY_ROLE, "u0", "[user:u0][assistant:u0"),
        (ANY_ROLE.replace("m.content", "m.content | trim"), "1. ", "[user:u0][assistant:1."),
        (PARTS, "1.", "[user:u0][assistant:1."),
    ],
)
def test_the_last_message_is_left_open(source, text, prompt):
    assert render(source, [*chat("u"), said("assistant", text)], continue_final_message=True).text == prompt


@pytest.mark.parametrize(
    ("source", "messages", "inputs", "problem"),
    [
        (ANY_ROLE, chat("ua"), {"add_generation_prompt": True}, "cannot both be true"),
        (NATIVE, calls("a")[:1], {}, "has tool_calls"),
        ("{{ messages[0].content }}", chat("ua"), {}, "leaves out or alters the last message"),
    ],
)
def test_a_message_that_cannot_be_continued_is_refused(source, messages, inputs, problem):
    with pytest.raises(RequestError, match=f"^continue_final_message .*{problem}"):
        render(source, messages, continue_final_message=True, **inputs)


def test_a_clients_template_is_probed_only_in_the_sandbox_and_within_one_limit(monkeypatch):
    template = template_of(ANY_ROLE)
    monkeypatch.setattr(chat_template, "run_template", None)
    try:
        assert render(template, chat("du"), chat_template=THREE_ROLES).text == "[system:d0][user:u1]"
        monkeypatch.setattr(chat_template, "_REQUEST_CPU_LIMIT_S", 0)
        with pytest.raises(SandboxLimitError, match="processor time for a request"):
            render(template, chat("du"), chat_template=PARTS)
    finally:
        template._sandbox.close()


def test_fitting_stops_at_its_limit_on_time_and_a_chat_that_fits_at_once_never_meets_it(monkeypatch):
    monkeypatch.setattr("steadylm.text.chat_fitting._MAX_FITTING_CPU_S", -1)
    assert render(ALTERNATING, chat("uau")).text == "[user:u0][assistant:a1][user:u2]"
    with pytest.raises(RequestError, match=r"could not be fitted .* refused by the chat template"):
        render(ALTERNATING, chat("uu"))
