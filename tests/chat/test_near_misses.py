"""Calls as models really write them. A slip never costs a call whose meaning is plain, and never changes a value."""

import pytest
from golden_models import model_path

import pymoe
from pymoe.chat.formats import FORMATS, detect_format

TEXT = {"type": "string"}
PROPERTIES = {"port": TEXT, "days": {"type": "integer"}, "tags": {"type": "array", "items": TEXT}}
TOOLS = [{"name": "tide", "parameters": {"type": "object", "properties": PROPERTIES}}]
PORT, DAYS, BOTH = {"port": "Oban"}, {"days": 2}, {"port": "Oban", "days": 2}
XML_DAYS, GLM_DAYS = "<parameter=days>\n2\n</parameter>\n", "<arg_key>days</arg_key><arg_value>2</arg_value>"
HERMES = '<tool_call>{"name": "tide", "arguments": {"days": 2}}'
DEEPSEEK = '<｜tool▁call▁begin｜>tide<｜tool▁sep｜>{"days": 2}'
KIMI = '<|tool_call_begin|>%s<|tool_call_argument_begin|>{"days": 2}'
DSML = '<｜DSML｜parameter name="%s" string="%s">%s'


def xml(body):
    return f"<tool_call>\n<function=tide>\n{body}</function>\n</tool_call>"


CASES = [
    ("qwen-xml", xml("<parameter=port>\nOban\n" + XML_DAYS), [BOTH]),
    ("qwen-xml", xml("<parameter=port>Oban</parameter>\n" + XML_DAYS), [BOTH]),
    ("qwen-xml", xml(XML_DAYS + "<parameter=port>\nOban</parameter>\n"), [BOTH]),
    ("qwen-xml", xml(XML_DAYS + "<parameter=port>\nOban\n"), [BOTH]),
    ("qwen-xml", xml("<parameter=port>\nOban\n") + "\n" + xml(XML_DAYS), [PORT, DAYS]),
    ("qwen-xml", f"<tool_call>\n<function=tide>\n{XML_DAYS}</tool_call>", [DAYS]),
    (
        "qwen-xml",
        xml("<parameter=port>\na </parameter> b\n</function>\n</parameter>\n"),
        [{"port": "a </parameter> b\n</function>"}],
    ),
    (
        "qwen-xml",
        xml("<parameter=tags>\n['a', \"b\nc\",]\n\n</parameter>\n".replace("\nc", "\\nc")),
        [{"tags": ["a", "b\nc"]}],
    ),
    ("qwen-xml", xml("<parameter=days>\n 2 \n</parameter>\n"), [DAYS]),
    ("qwen-xml", xml("<parameter=days>\n1,000\n</parameter>\n"), []),
    ("qwen-xml", "<tool_call>\n<function=tide>\n<parameter=port>\nOb", []),
    ("glm", f"<tool_call>tide<arg_key>port</arg_key><arg_value>Oban{GLM_DAYS}</tool_call>", [BOTH]),
    (
        "glm",
        f"<tool_call>tide{GLM_DAYS}<tool_call>tide<arg_key>port</arg_key><arg_value>Oban</tool_call>",
        [DAYS, PORT],
    ),
    ("hermes", HERMES + "\n" + HERMES + "</tool_call>", [DAYS, DAYS]),
    (
        "hermes",
        "<tool_call>{'name': 'functions.tide', 'arguments': {'port': 'a}<', 'x': true,}}</tool_call>",
        [{"port": "a}<", "x": True}],
    ),
    ("hermes", '<tool_call>{"name": "tide", "arguments": {"port": "a\nb"}}</tool_call>', [{"port": "a\nb"}]),
    ("granite", "<|tool_call|>[{'name': 'tide', 'arguments': {'days': 2}}]", [DAYS]),
    ("llama", "{'name': 'tide', 'parameters': {'days': 2}}", [DAYS]),
    ("deepseek", DEEPSEEK + DEEPSEEK + "<｜tool▁calls▁end｜>", [DAYS, DAYS]),
    (
        "deepseek-dsml",
        '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="tide">\n'
        f"{DSML % ('port', 'true', 'Oban')}\n{DSML % ('days', 'false', 2)}\n</｜DSML｜invoke>",
        [BOTH],
    ),
    ("gemma4", "<|tool_call>tide{port=\"Oban\",days:2}<|tool_call>call:tide{port:'Oban'}<tool_call|>", [BOTH, PORT]),
    ("harmony", "<|channel|>commentary to=tide json<|message|>{'days': 2}<|call|>", [DAYS]),
    (
        "kimi",
        f"<|tool_calls_section_begin|>{KIMI % 'functions.tide:0'}<|tool_call_end|><|tool_calls_section_end|>",
        [DAYS],
    ),
    ("kimi", KIMI % "tide:1" + KIMI % "functions.tide", [DAYS, DAYS]),
    (
        "mistral",
        '[THINK]Hm.[/THINK][TOOL_CALLS] [{"name": "tide", "arguments": {"days": 2}, "id": "abcdefghi"}]',
        [DAYS],
    ),
    (
        "mistral",
        '[TOOL_CALLS]tide[ARGS]{"days": 2}[TOOL_CALLS]tide[CALL_ID]abcdefghi[ARGS]{"port": "Oban"}',
        [DAYS, PORT],
    ),
    ("mistral", '[TOOL_CALLS]tide{"days": 2}', [DAYS]),
]


def streamed(text, format, **options):
    parser = FORMATS[format].parser(TOOLS, **options)
    for character in text:
        parser.push(character)
    parser.finish()
    return parser.reply


@pytest.mark.parametrize(("format", "text", "wanted"), CASES)
def test_a_slip(format, text, wanted):
    reply = pymoe.parse_reply(text, format, TOOLS)
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("tide", each) for each in wanted]
    assert reply.content == ("" if wanted else text) and streamed(text, format) == reply


@pytest.mark.parametrize(
    ("format", "call"),
    [("hermes", HERMES + "</tool_call>"), ("glm", f"<tool_call>tide{GLM_DAYS}</tool_call>"), ("deepseek", DEEPSEEK)],
)
def test_a_call_in_open_reasoning_counts_if_the_reply_ends_with_it(format, call):
    assert streamed(f"Look.{call}", format, in_reasoning=True) == pymoe.Reply(
        "", "Look.", [pymoe.ToolCall("tide", DAYS)]
    )
    assert streamed(f"{call} or</think>No.", format, in_reasoning=True) == pymoe.Reply("No.", f"{call} or")
    assert streamed(f"{call} or perh", format, in_reasoning=True) == pymoe.Reply("", f"{call} or perh")


@pytest.mark.parametrize(
    ("source", "format"),
    [("[TOOL_CALLS]", "mistral"), ("[TOOL_CALLS][ARGS][CALL_ID]", "mistral"), ("<|tool_calls_section_begin|>", "kimi")],
)
def test_required_calls_are_read_back(source, format):
    assert detect_format(source) == format
    model = pymoe.load(model_path("qwen3moe"), threads=1, chat_template=source + "{{ tools }}{{ messages }}")
    tools = [{"name": "tide", "parameters": {"properties": {"days": {"const": 2}}, "required": ["days"]}}]
    reply = model.chat([{"role": "user", "content": "?"}], tools, tool_choice="required", parallel_tool_calls=False)
    assert reply.tool_calls == [pymoe.ToolCall("tide", DAYS)]
