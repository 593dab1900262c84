"""Every part of a chat reaches the prompt, or the chat is refused. Each template here has one family's habit."""

import contextlib
import itertools
import json
import re
from types import SimpleNamespace

import pytest

from steadylm.protocol.errors import RequestError
from steadylm.protocol.request import PromptInputs
from steadylm.text import chat_rendering
from steadylm.text.chat_template import ChatTemplate
from steadylm.text.sandbox import SandboxLimitError, SandboxUnavailableError
from steadylm.text.tool_parsers.output_format import OutputFormat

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
WRITES_TO_MESSAGES = each_message("{% if m.role == 'assistant' %}{% set m.role = 'bot' %}{% endif %}" + TURN)
TEMPLATES = {name: value for name, value in globals().items() if name.isupper() and "in messages" in str(value)}


def template_of(source, **output_format):
    tokenizer = SimpleNamespace(chat_template=source, special_tokens_map={}, get_chat_template=lambda tools: source)
    vocabulary = SimpleNamespace(added_tokens={END: 0}, special_tokens={END: 0})
    return ChatTemplate(tokenizer, vocabulary, OutputFormat(**output_format))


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
        (WRITES_TO_MESSAGES, "uau", "[user:u0][bot:a1][user:u2]"),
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


def for_json_answer(messages):
    return [each | {"answer_in_json": True} if each["role"] == "tool" else each for each in messages]


def test_a_result_in_plain_text_asks_for_json_if_the_answer_must_be_json():
    messages = chat("u") + calls("a")
    prompt = render(THREE_ROLES, for_json_answer(messages), TOOLS).text
    assert prompt == render(THREE_ROLES, messages, TOOLS).text.removesuffix("]") + " Write only the answer, as JSON.]"
    assert render(THREE_ROLES, for_json_answer(messages + calls("b")), TOOLS).text.startswith(prompt)


def test_a_template_that_writes_results_itself_is_not_told_that_the_answer_must_be_json():
    source, messages = with_calls(CALL, text="{{ m | tojson }}"), chat("u") + calls("a")
    assert render(source, for_json_answer(messages), TOOLS).text == render(source, messages, TOOLS).text


def test_tools_whose_schema_the_template_cannot_write_become_text():
    source = NATIVE.replace("t.function.name", "t.function.name + t.function.description")
    assert render(source, chat("u"), TOOLS).text.startswith('[user:You can call these functions:\n{"name": "get_tide"}')


@pytest.mark.parametrize(
    ("message", "turn"),
    [
        (said("user", [{"type": "text", "text": text} for text in ("12", "34")]), "[user:12\n34]"),
        (said("user", None), "[user:]"),
        (said("assistant", None, refusal="No."), "[assistant:No.]"),
        (said("assistant", "Well", refusal="No."), "[assistant:Well\nNo.]"),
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
    template, runs, run = template_of(NATIVE), [], chat_rendering.run_template
    render(template, chat("suau"), TOOLS)
    monkeypatch.setattr(chat_rendering, "run_template", lambda *arguments: runs.append(1) or run(*arguments))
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
    monkeypatch.setattr(chat_rendering, "run_template", None)
    try:
        assert render(template, chat("du"), chat_template=THREE_ROLES).text == "[system:d0][user:u1]"
        monkeypatch.setattr(chat_rendering, "_REQUEST_CPU_LIMIT_S", 0)
        with pytest.raises(SandboxLimitError, match="processor time for a request"):
            render(template, chat("du"), chat_template=PARTS)
    finally:
        template._sandbox.close()


def test_even_the_shortest_run_of_a_clients_template_counts_toward_the_limit():
    with contextlib.closing(chat_rendering.create_template_sandbox()) as sandbox:
        job = json.dumps(["a", {"messages": []}])
        assert all(json.loads(sandbox.run(job, "chat_template"))[2] > 0 for _ in range(20))


def test_fitting_stops_at_its_limit_on_time_and_a_chat_that_fits_at_once_never_meets_it(monkeypatch):
    monkeypatch.setattr("steadylm.text.chat_fitting._MAX_FITTING_CPU_S", -1)
    assert render(ALTERNATING, chat("uau")).text == "[user:u0][assistant:a1][user:u2]"
    with pytest.raises(RequestError, match=r"could not be fitted .* refused by the chat template"):
        render(ALTERNATING, chat("uu"))


def test_a_template_whose_probes_exceed_the_limit_is_not_run_again(monkeypatch):
    template, runs = template_of(ANY_ROLE), []

    def run_for_two_seconds(job, field):
        runs.append(job)
        return json.dumps(["text", "", 2.0])

    monkeypatch.setattr(template._sandbox, "run", run_for_two_seconds)
    for roles in ("u", "su", "uau"):
        with pytest.raises(SandboxLimitError, match=r"^chat_template is too complex"):
            render(template, chat(roles), chat_template=ANY_ROLE)
    assert len(runs) == 2


def test_a_sandbox_that_was_unavailable_does_not_count_against_a_template(monkeypatch):
    template = template_of(ANY_ROLE)

    def fail(job, field):
        raise SandboxUnavailableError("killed")

    monkeypatch.setattr(template._sandbox, "run", fail)
    with pytest.raises(SandboxUnavailableError):
        render(template, chat("u"), chat_template=THREE_ROLES)
    monkeypatch.setattr(template._sandbox, "run", lambda job, field: chat_rendering._client_template_job("")(job))
    assert render(template, chat("u"), chat_template=THREE_ROLES).text == "[user:u0]"


CHANNELS = each_message(
    "{% if m.tool_calls %}"
    + refuse_if("m.content and m.thinking")
    + "{% set is_answered = messages[loop.index:] | selectattr('role', '==', 'assistant') | rejectattr('tool_calls')"
    " | list %}{{ '[analysis:' ~ (m.content or m.thinking) ~ ']' if (m.content or m.thinking) and not is_answered }}"
    "{% set f = m.tool_calls[0].function %}"
    "<|start|>assistant to=functions.{{ f.name }} {{ f.arguments.values() | join }}"
    "{% else %}" + TURN + "{% endif %}"
)
"""In Harmony's manner: the text beside a call is taken for reasoning, which is dropped once an answer follows."""


def preamble(text):
    return f"<|start|>assistant<|channel|>commentary<|message|>{text}<|end|>"


def harmony_call(name):
    return f"<|start|>assistant to=functions.f_{name} v_{name}[tool:r_{name}]"


def test_harmony_keeps_the_text_of_an_earlier_call_in_that_turn():
    messages = [*chat("u"), *calls("a", "b", text=f"So{END}"), *calls("c"), *chat("au")]
    rendered = render(template_of(CHANNELS, tool_format="harmony"), messages)
    turn = preamble(f"So{END}") + "".join(map(harmony_call, "abc"))
    assert rendered.text == f"[user:u0]{turn}[assistant:a0][user:u1]"
    start = rendered.text.index(END)
    assert rendered.literals == [range(start, start + len(END))]


def test_harmony_keeps_both_reasoning_and_text_within_a_tool_loop():
    messages = [*chat("u"), *calls("a"), *calls("b", text="So")]
    messages[1]["reasoning_content"], messages[3]["reasoning_content"] = "First", "Second"
    expected = f"[user:u0][analysis:First]{harmony_call('a')}[analysis:Second]{preamble('So')}{harmony_call('b')}"
    assert render(template_of(CHANNELS, tool_format="harmony"), messages).text == expected


REASONING_KEYS = ["reasoning_content", "reasoning", "thinking"]


@pytest.mark.parametrize("sent", REASONING_KEYS)
@pytest.mark.parametrize("read", REASONING_KEYS)
def test_reasoning_reaches_the_template_under_any_of_its_names(sent, read):
    source = with_calls(CALL, text="{{ m." + read + " }}/{{ m.content }}")
    messages = chat("u") + calls("a")
    messages[1] |= dict.fromkeys(REASONING_KEYS, "") | {sent: "Hm"}
    assert "[assistant:Hm/(a f_a" in render(source, messages).text


def test_reasoning_becomes_a_part_only_for_a_template_that_reads_such_parts():
    parts = "{% for part in m.content %}{{ '{' ~ part.thinking ~ '}' if part.thinking else part.text }}{% endfor %}"
    source = each_message("[{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}]")
    messages = [*chat("u"), said("assistant", "A", reasoning_content="Hm")]
    assert render(source, messages).text == "[u0][{Hm}A]"
    assert render(ESCAPING, messages).text == '[user:"u0"][assistant:"A"]'


def test_merged_turns_keep_all_reasoning_and_no_wrong_name():
    source = ALTERNATING.replace("{{ m.role }}:", "{{ m.name or m.role }}:{{ m.reasoning_content }}/")
    messages = [said("user", "1", name="Ann"), said("user", "2", name="Bo")]
    messages += [said("assistant", text, name="Bot", reasoning=f"r{text}") for text in "34"]
    assert render(source, messages).text == "[user:/1\n\n2][Bot:r3\n\nr4/3\n\n4]"


def test_keys_that_a_template_does_not_read_leave_the_prompt_as_it_is():
    messages = chat("u") + calls("a") + chat("a")
    extras = {"name": "agent", "reasoning": "Hm", "annotations": [], "images": [], "audio": None}
    assert render(NATIVE, [each | extras for each in messages]) == render(NATIVE, messages)


@pytest.mark.parametrize("key", ["audio", "images"])
def test_media_beside_the_content_is_refused_by_name(key):
    with pytest.raises(RequestError, match=rf"^messages\[0\]\.{key} cannot be used"):
        render(ANY_ROLE, [said("user", "See", **{key: ["data"]})])


SHOWS_DOCUMENTS = "{% for d in documents or [] %}<{{ d.text }}>{% endfor %}" + ALTERNATING
DOCUMENTS_NEED_TOOL_LIST = "{{ tools | length if documents }}" + SHOWS_DOCUMENTS
AS_TEXT = "[user:You can use these documents to answer:\n{}\n\nu0\n\nu1]"


@pytest.mark.parametrize(
    ("source", "document", "prompt"),
    [
        (SHOWS_DOCUMENTS, {"title": "T", "text": "Tides"}, "<Tides>[user:u0\n\nu1]"),
        (SHOWS_DOCUMENTS, {"text": "T", "body": "Tides"}, AS_TEXT.format('{"text": "T", "body": "Tides"}')),
        (SHOWS_DOCUMENTS, {"height": 3}, AS_TEXT.format('{"height": 3}')),
        (DOCUMENTS_NEED_TOOL_LIST, {"text": "Tides"}, "0<Tides>[user:u0\n\nu1]"),
        (ALTERNATING, {"text": "Tides"}, AS_TEXT.format('{"text": "Tides"}')),
    ],
)
def test_documents_that_the_template_does_not_show_become_text(source, document, prompt):
    assert render(source, chat("uu"), chat_template_kwargs=json.dumps({"documents": [document]})).text == prompt


def test_documents_that_are_no_objects_are_refused_by_name():
    with pytest.raises(RequestError, match=r"^documents must be a list of objects"):
        render(ANY_ROLE, chat("u"), chat_template_kwargs='{"documents": ["Tides"]}')
