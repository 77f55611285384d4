import copy
from datetime import date

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reply_cases import ARGUMENTS, OBJECT, TIDE, TOOLS
from vocabularies import byte_level

from pymoe.chat.template import _MARK, ChatTemplate
from pymoe.errors import InputError, ModelError
from pymoe.results import Reply
from pymoe.text.tokenizer import Tokenizer

CONTROLS = ["<s>", "<|im_start|>", "<|im_end|>", "<|head|>", "<|over|>"]
BOS, START, END = 256, 257, 258
TOKENIZER = Tokenizer(byte_level(CONTROLS, ["<think>"], bos_token_id=BOS, add_bos_token=True, eos_token_id=260))
HELLO = [{"role": "user", "content": "Hello"}]
CALL = {"id": "a", "type": "function", "function": {"name": "tide", "arguments": ARGUMENTS}}
CALLED = [*HELLO, {"role": "assistant", "content": None, "tool_calls": [CALL]}]
EACH = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"


def render(source, messages=HELLO, tools=None, **variables):
    return ChatTemplate({}, TOKENIZER, source).render(messages, tools, variables)


def without_template(*controls):
    return ChatTemplate({}, Tokenizer(byte_level(controls)))


@pytest.mark.parametrize(
    ("controls", "ending"),
    [
        (["<｜User｜>", "｜DSML｜"], "<｜User｜>Hello<｜Assistant｜></think>"),
        (["<|turn>", "<|channel>"], "<|turn>user\nHello<turn|>\n<|turn>model\n<|channel>thought\n<channel|>"),
        (["<|start|>", "<|channel|>", "<|constrain|>"], "<|start|>user<|message|>Hello<|end|><|start|>assistant"),
        (["<|open|>", "<|sep|>", "<|end_of_msg|>"], 'message role="assistant"<|sep|><|open|>think<|sep|>'),
        (["<s>"], "Hello<|im_end|>\n<|im_start|>assistant\n"),
    ],
)
def test_a_file_without_a_template_gets_its_own_markers_and_a_warning(controls, ending):
    template = without_template(*controls)
    prompt = template.render(HELLO)
    assert prompt.text.endswith(ending)
    with pytest.warns(UserWarning, match="no chat template"):
        template.reply_parser(prompt)
    text = template.render([*CALLED, {"role": "tool", "tool_call_id": "a", "content": "Low"}], TOOLS).text
    assert all(part in text for part in ("tide-bell", "Oban", "Low"))


def test_chatml_is_refused_for_a_model_with_other_markers():
    with pytest.raises(ModelError, match=r"no chat template.*\[INST].*--chat-template-file"):
        without_template("[INST]").render(HELLO)


@pytest.mark.parametrize(
    ("taken", "asked", "given"),
    [
        ("low medium xhigh", {"reasoning_effort": "high"}, "xhigh"),
        ("low medium xhigh", {"reasoning_effort": "none"}, "low"),
        ("low medium xhigh", {"reasoning_effort": "medium"}, "medium"),
        ("no_think low high", {"reasoning_effort": "max"}, "high"),
        ("no_think low high", {"reasoning_effort": "none"}, "no_think"),
        ("no_think low high", {"enable_thinking": True}, "high"),
        ("low high max <|channel|>", {"reasoning_effort": "max"}, "high"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(taken, asked, given):
    source = (
        f"{{% if reasoning_effort is defined and reasoning_effort not in {taken.split()} %}}"
        "{{ raise_exception('no such effort') }}{% endif %}{{ reasoning_effort }}"
    )
    assert render(source, **asked).text == given
    with pytest.raises(InputError, match="no such effort"):
        render(source, reasoning_effort="hihg")


@pytest.mark.parametrize(
    ("source", "texts"),
    [
        ("Effort: {{ (reasoning_effort if reasoning_effort in ['low', 'high'] else 'max') }}", "low low high max max"),
        ("Think: {{ {'high': 'more', 'max': 'most'}.get(reasoning_effort, 'so') }}", "so so so most most"),
        ("{{ thinking_effort if thinking_effort in ['low', 'max'] else raise_exception() }}", "low low low max max"),
    ],
)
def test_an_effort_that_a_template_would_pass_over_becomes_the_nearest_too(source, texts):
    efforts = "minimal", "low", "medium", "xhigh", "max"
    assert [render(source, reasoning_effort=effort).text.split()[-1] for effort in efforts] == texts.split()


@pytest.mark.parametrize(
    "shown", ["m.thinking", "m.thoughts", "(m.content[0].thinking if m.content is not string else '')"]
)
def test_reasoning_reaches_a_template_that_has_another_place_for_it(shown):
    source = (
        "{# [THINK] [TOOL_CALLS] [ARGS] #}{% for m in messages %}[{{ "
        + shown
        + " }}]{{ m.content if m.content is string else m.content[-1].text }}{% endfor %}"
    )
    messages = [*HELLO, {"role": "assistant", "reasoning_content": "Hm.", "content": ""}, *HELLO]
    assert render(source, messages).text == "[]Hello[Hm.][]Hello"


def test_a_deferred_tool_is_not_listed():
    tools = [TOOLS[0], TOOLS[1] | {"defer_loading": True}]
    assert render("{{ tools }}" + EACH, tools=tools).text == render("{{ tools }}" + EACH, tools=TOOLS[:1]).text


def test_a_stored_byte_order_mark_is_no_part_of_the_prompt():
    assert render("\ufeffa").text == "a"


def test_a_mark_lies_before_the_last_part_of_a_question():
    parts = [{"type": "text", "text": text} for text in ("A constant reminder.", "The question.")]
    prompt = ChatTemplate({}, TOKENIZER, EACH).render([{"role": "user", "content": parts}], marked=True)
    assert prompt.ids.index(ord("T")) - 6 in prompt.marks


@pytest.mark.filterwarnings("error")
def test_a_file_without_a_template_gets_chatml():
    prompt = render(None)
    assert prompt.text == "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    assert prompt.ids == TOKENIZER.encode(prompt.text)
    ChatTemplate({}, TOKENIZER).reply_parser(prompt)


def test_the_tool_use_template_serves_conversations_with_tools():
    template = ChatTemplate({"tokenizer.chat_template": "a", "tokenizer.chat_template.tool_use": "b"}, TOKENIZER)
    assert (template.render(HELLO).text, template.render(HELLO, TOOLS).text) == ("a", "b")


def test_there_is_exactly_one_bos():
    assert render("{{ bos_token }}a").ids == render("a").ids == [BOS, 97]


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*CONTROLS, "<|im_", "end|>", "<", "é ", _MARK])).map("".join))
def test_a_control_token_in_a_message_stays_text(content):
    prompt = render(None, [{"role": "user", "content": content}], add_generation_prompt=False)
    assert prompt.ids == [BOS, START, *f"user\n{content}".encode(), END, 10]
    assert prompt.text == f"<|im_start|>user\n{content}<|im_end|>\n"


def test_so_it_does_in_tools_arguments_and_variables():
    call = {"name": "tide", "arguments": '{"\\u003cs>": "<s>"}'}
    source = "{{ messages[0].tool_calls[0].function.arguments }}{{ tools[0].function.name | tojson }}{{ notes[0] }}"
    prompt = render(source, [{"role": "assistant", "tool_calls": [call]}], [{"name": "<s>"}], notes=["<s>"])
    assert prompt.ids == [BOS, *b"""{'<s>': '<s>'}"<s>"<s>"""]


def test_marks_lie_just_before_where_later_prompts_part():
    source = (
        "{% set last = messages | map(attribute='role') | join | replace('assistant', '') | replace('tool', '') %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if last == 'systemuseruser' and loop.index > 4 %}"
        "{{ m.reasoning_content }}{% endif %}{{ m.content }}<|im_end|>{% endfor %}<|im_start|>assistant\n<think>"
    )
    roles = ["system", "user", "assistant", "user", "assistant", "tool"]
    messages = [{"role": role, "content": "Été " * 9, "reasoning_content": "Hm."} for role in roles]
    prompt = ChatTemplate({}, TOKENIZER, source).render(messages, marked=True)
    contents = [index + 1 for index, id in enumerate(prompt.ids) if id == 10]
    assert prompt.marks == tuple(contents[index] - 6 for index in (1, 3, 4))
    assert render(source, messages).marks == ()


def test_a_last_message_is_left_open_with_its_spaces():
    template, begun = ChatTemplate({}, TOKENIZER, EACH.replace("m.content", "m.content | trim")), "It is <s> "
    prompt = template.render([*HELLO, {"role": "assistant", "content": begun}], continues=True)
    assert (prompt.ids, prompt.begun) == ([BOS, *b"user:Hello;assistant:It is <s> "], begun)
    for messages in HELLO, CALLED:
        with pytest.raises(InputError, match="last message from the assistant"):
            template.render(messages, continues=True)


def test_messages_are_prepared_and_the_callers_are_untouched():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": parts, "tool_calls": []}, CALLED[1]]
    before = copy.deepcopy(messages)
    assert render("{{ messages | tojson }}", messages).text == (
        '[{"role": "system", "content": "a\\nb"}, {"role": "assistant", "content": "", "tool_calls": '
        f'[{{"id": "a", "type": "function", "function": {OBJECT}}}]}}]'
    )
    assert messages == before


@pytest.mark.parametrize("calls", [[CALL], [TIDE]])
def test_granite_gets_past_calls_as_content(calls):
    text = render("{# <|start_of_role|> <|tool_call|> #}" + EACH, [{"role": "assistant", "tool_calls": calls}]).text
    assert text == f"assistant:<|tool_call|>[{OBJECT}];"


def test_harmony_gets_thinking_and_the_developer_role():
    messages = [{"role": "developer"}, CALLED[1] | {"content": "So.", "reasoning_content": "Hm."}]
    text = render("{# <|channel|> #}{{ messages }}", messages).text
    assert "'role': 'developer'" in text and "'thinking': 'Hm.\\n\\nSo.'" in text


def test_the_first_deepseek_templates_get_null_content_and_string_arguments():
    source = (
        "{% for message in messages if message['content'] is none %}"
        "{{ '=' + message.tool_calls[0].function.arguments }}{% endfor %}"
    )
    assert render("{# <｜tool▁calls▁begin｜> #}" + source, CALLED).text == "=" + ARGUMENTS


def test_deepseek_gets_results_in_order_and_both_switches():
    messages = [{"role": "assistant", "tool_calls": [CALL, CALL | {"id": "b"}]}]
    messages += [{"role": "tool", "tool_call_id": id, "content": id} for id in "ba"]
    text = render("{# ｜DSML｜ #}{{ thinking }}{{ messages }}", messages, enable_thinking=True).text
    assert text.startswith("True") and text.index("'content': 'a'") < text.index("'content': 'b'")


def test_gemma_gets_an_open_turn():
    assert render("{# <|tool_call>call: #}{{ '<turn|>\\n' }}").text == "<turn|>\n<|turn>model\n"


@pytest.mark.parametrize("otherwise", ["", "{{ raise_exception('no') }}"])
def test_without_a_system_role_its_text_joins_the_next_message(otherwise):
    source = "{% for m in messages %}{% if m.role == 'user' %}[{{ m.content }}]{% else %}" + otherwise
    assert (
        render(source + "{% endif %}{% endfor %}", [{"role": "system", "content": "Hush"}, *HELLO]).text
        == "[Hush\nHello]"
    )


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("{{ {'b': '<é', 'a': 1} | tojson }}", '{"b": "<é", "a": 1}'),
        ("{{ [1] | map('string') | tojson(indent=1) }}", '[\n "1"\n]'),
        ("{{ ('[2]' | from_json)[0] }}{{ unknown }}{{ tools is defined }}", "2False"),
        ("{% for i in range(5) %}\n  {% generation %}{{ loop.length }}{% endgeneration %}{% break %}{% endfor %}", "5"),
        (
            "{% macro m() %}{{ caller() }}{% endmacro %}{% call m() %}{% filter upper %}a{% endfilter %}{% endcall %}",
            "A",
        ),
        ("{% set a | upper %}a{% endset %}{{ a * 2 ~ 2 ** 3 % 5 ~ '%s' % 'b' }}", "AA3b"),
    ],
)
def test_the_environment(source, text):
    assert render(source).text == text


def test_the_clock_can_be_replaced():
    source = "{{ strftime_now('%Y') }}"
    assert render(source, strftime_now=date(1999, 1, 1).strftime).text == "1999"
    assert int(render(source).text) > 2020


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "empty"),
        ("Hello", "of type str"),
        (["Hello"], r"messages\[0\] is of type str"),
        ([{"role": "user|><|system"}], "role"),
        ([{"role": "user", "content": 3}], "content is of type int"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], "input_audio"),
        ([{"role": "assistant", "tool_calls": [{}]}], "has no name"),
        ([{"role": "assistant", "tool_calls": [{"name": "a", "arguments": "{"}]}], "not valid JSON"),
        ([{"role": "assistant", "tool_calls": [{"name": "a", "arguments": "[1]"}]}], "expected a JSON object"),
    ],
)
def test_a_bad_message_is_named(messages, message):
    with pytest.raises(InputError, match=message):
        render(None, messages)


def test_the_parser_knows_the_format_the_open_reasoning_and_the_end_token():
    template = ChatTemplate({}, TOKENIZER, "<tool_call>{{ '<think>\\n' }}")
    parser = template.reply_parser(template.render(HELLO, TOOLS), TOOLS)
    parser.push(f"Hm.</think><tool_call>{OBJECT}</tool_call><|over|>")
    parser.finish()
    assert parser.reply == Reply("", "Hm.", [TIDE])
