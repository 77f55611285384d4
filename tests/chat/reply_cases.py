"""Replies in each format, with what they mean. They are model-written."""

from pymoe.results import Reply, ToolCall


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [
    tool("tide", ["port"], port={"type": "string"}, days={"type": "integer"}, deep={"type": "boolean"}, extra={}),
    tool("tide-bell"),
]
TIDE, BELL = ToolCall("tide", {"port": "Oban", "days": 2}), ToolCall("tide-bell", {})
ARGUMENTS = '{"port": "Oban", "days": 2}'
OBJECT = f'{{"name": "tide", "arguments": {ARGUMENTS}}}'
BELL_OBJECT = '{"name": "tide-bell", "arguments": {}}'
NEXT = "<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
BEAM = " to=tide<|channel|>analysis <|constrain|>xml<|message|>"
BEAM_CALL = (
    BEAM + '<rfl:parameter name="port">\nOban\n</rfl:parameter>\n<rfl:parameter name="days">\n2\n</rfl:parameter>'
)
GEMMA_CALL = '<|tool_call>call:tide{days:2,port:<|"|>Oban<|"|>}<tool_call|>'
FUNCTION = "<function=tide>\n<parameter=port>\nOban\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>"
GLM_CALL = (
    "<tool_call>tide\n<arg_key>port</arg_key>\n<arg_value>Oban</arg_value>\n"
    "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>"
)
V31_CALL = f"<｜tool▁call▁begin｜>tide<｜tool▁sep｜>{ARGUMENTS}<｜tool▁call▁end｜>"
V3_CALL = f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>tide\n```json\n{ARGUMENTS}\n```<｜tool▁call▁end｜>"
DSML = (
    '<｜DSML｜function_calls>\n<｜DSML｜invoke name="tide">\n'
    '<｜DSML｜parameter name="port" string="true">Oban</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="days" string="false">2</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
    '<｜DSML｜invoke name="tide-bell">\n</｜DSML｜invoke>\n</｜DSML｜function_calls>'
)
LFM2 = "<|tool_call_start|>[%s]<|tool_call_end|>"
MINIMAX = (
    '<minimax:tool_call>\n<invoke name="tide">\n<parameter name="port">Oban</parameter>\n'
    '<parameter name="days">2</parameter>\n</invoke>\n<invoke name="tide-bell">\n</invoke>\n</minimax:tool_call>'
)


def m3(arguments):
    return f'@<tool_call>\n@<invoke name="tide">{arguments}@</invoke>\n@</tool_call>'.replace("@", "]<]minimax[>[")


def k3(text):
    return text.replace("(", "<|open|>").replace(")", "<|close|>").replace(";", "<|sep|>")


def case(format, text, content="", reasoning="", calls=(), prompt=""):
    return format, prompt, text, Reply(content, reasoning, list(calls))


def verbatim(format, text):
    return case(format, text, text)


def tide(**arguments):
    return [ToolCall("tide", arguments)]


CASES = [
    case("plain", "  Été 🌊\n<|im_end|>", "  Été 🌊\n"),
    case("plain", "<think>\nHm.\n</think>\n\n  Yes.<|im_end|>\n", "  Yes.", "Hm."),
    case("plain", "Hm.</think>Yes.", "Yes.", "Hm.", prompt="<think>\n"),
    case("plain", "<think>\n \n</think>Yes.", "Yes."),
    case("plain", "<think>Cut </thi", "", "Cut </thi"),
    verbatim("plain", "Write <think> and <|im_end|> so. <|im_"),
    verbatim("plain", f"<tool_call>{OBJECT}</tool_call>"),
    case("harmony-xml", BEAM_CALL + NEXT + FINAL + "Ignored.<|return|>", calls=[TIDE]),
    case("harmony-xml", BEAM_CALL + "<|start|>assistant" + BEAM_CALL + NEXT + " to=moon<|call|>", calls=[TIDE, TIDE]),
    case("harmony-xml", BEAM_CALL),
    case("harmony-xml", "<|channel|>analysis<|message|>Hm." + NEXT + "<|channel|>fin", "", "Hm."),
    case("harmony-xml", "<|channel|>analysis<|message|>a<|constrain|>b<|end|>Oops", "Oops", "a<|constrain|>b"),
    case("harmony-xml", "<|channel|>final <|constrain|>json<|message|>{}<|return|>", "{}"),
    case("harmony-xml", BEAM + '<rfl:parameter name="days">\n2\n\n<|call|>', calls=tide(days=2)),
    verbatim("harmony-xml", BEAM + '<rfl:parameter name="port">\nOban<|call|>'),
    verbatim("harmony-xml", BEAM + '<rfl:parameter name="days">\nNaN\n</rfl:parameter><|call|>'),
    case("harmony-xml", BEAM + '<rfl:parameter name="days">\n 2\n</rfl:parameter><|call|>', calls=tide(days=2)),
    verbatim("harmony-xml", BEAM + '<rfl:parameter name="moon">\n2\n</rfl:parameter><|call|>'),
    case(
        "harmony-xml",
        BEAM.replace("tide", "tide-bell") + '<rfl:parameter name="any">\n2\n</rfl:parameter><|call|>',
        calls=[ToolCall("tide-bell", {"any": "2"})],
    ),
    case("harmony", f"<|channel|>analysis<|message|>Hm.{NEXT}{FINAL}Yes.<|return|>", "Yes.", "Hm."),
    case("harmony", f"<|channel|>commentary to=assistant{FINAL}Yes.<|return|>", "Yes."),
    case("harmony", f" to=functions.tide<|channel|>analysis json<|message|>{ARGUMENTS}<|call|>", calls=[TIDE]),
    case(
        "harmony",
        f"<|channel|>commentary<|message|>Wait.{NEXT}"
        f"<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{ARGUMENTS}<|call|>",
        "Wait.",
        calls=[TIDE],
    ),
    case("harmony", "<|channel|>analysis to=python code<|message|>print(1)<|call|>"),
    case("harmony", "<|channel|>commentary to=functions.tide<|message|>{oops<|call|>", "{oops"),
    case("harmony", "No header.<|return|>", "No header."),
    case("gemma4", "<|channel>thought\nHm.<channel|>Yes.<turn|>", "Yes.", "Hm."),
    case("gemma4", f"Hm.{GEMMA_CALL}{GEMMA_CALL}<|tool_response>", "", "Hm.", [TIDE] * 2, "<|channel>thought\n"),
    case("gemma4", "A<|channel>thought b<channel|>C<|channel>D<channel|>lost", "ACD", "b"),
    case(
        "gemma4",
        """<|tool_call>call:tide{ 'port': <|"|>a"\\n},<|"|>, """
        """<|"|>extra<|"|>:[-1.5e2,None,{"x":[],y:true}]}<tool_call|>""",
        calls=tide(port='a"\\n},', extra=[-150.0, None, {"x": [], "y": True}]),
    ),
    verbatim("gemma4", "<|tool_call>call:tide{days:two}<tool_call|>"),
    case(
        "hermes",
        f"<think>\nHm.\n</think>\n\nWait.\n<tool_call>\n{OBJECT}\n</tool_call>\n<tool_call>\n{BELL_OBJECT}\n</tool_call>",
        "Wait.",
        "Hm.",
        [TIDE, BELL],
    ),
    case(
        "hermes",
        r'<tool_call>{"arguments": "{\"port\": \"</tool_call>\\\\\"}", "name": "tide"}</tool_call><|im_end|>',
        calls=tide(port="</tool_call>\\"),
    ),
    case("hermes", f"<tool_call>{{</tool_call><tool_call>{OBJECT}", "<tool_call>{</tool_call>", calls=[TIDE]),
    verbatim("hermes", 'A\n<tool_call>\n{"name": "moon", "arguments": {}}\n</tool_call>'),
    verbatim("hermes", '<tool_call>{"name": "tide", "arguments": {"days": 1e999}}</tool_call>'),
    verbatim("hermes", r'<tool_call>{"name": "tide", "arguments": {"port": "\ud800"}}</tool_call>'),
    verbatim("hermes", '<tool_call>\n{"name": "ti'),
    case("qwen-xml", f"Hm.\n<tool_call>\n{FUNCTION}\n</tool_call>", "", "Hm.", [TIDE], "<think>\n"),
    case("qwen-xml", f"A\n\n\n{FUNCTION}\n</tool_call>\n{FUNCTION}<|im_end|>", "A\n", calls=[TIDE, TIDE]),
    case(
        "qwen-xml",
        "<function=tide>\n<parameter=port>\nTrue\n</parameter>\n<parameter=deep>\nTrue\n</parameter>\n</function>",
        calls=tide(port="True", deep=True),
    ),
    verbatim("qwen-xml", "#include <functional>\n<function=moon>"),
    case("glm", f"\n<think>Hm.</think>\nWait.\n{GLM_CALL}<|observation|>", "Wait.", "Hm.", [TIDE]),
    case(
        "glm",
        "Hm.</think>" + GLM_CALL.replace("\n", "") + "<tool_call>tide-bell</tool_call>",
        "",
        "Hm.",
        [TIDE, BELL],
        "<think>",
    ),
    case("glm", "\nYes.<|user|>", "Yes.", prompt="<think></think>"),
    verbatim("glm", GLM_CALL.replace("2", "two")),
    case(
        "deepseek",
        f"Hm.</think>Wait.<｜tool▁calls▁begin｜>{V3_CALL}\n{V31_CALL}<｜tool▁calls▁end｜><｜end▁of▁sentence｜>",
        "Wait.",
        "Hm.",
        [TIDE, TIDE],
        "<think>\n",
    ),
    verbatim("deepseek", "<｜tool▁calls▁begin｜>" + V31_CALL.replace("tide", "moon")),
    case("deepseek-dsml", f"Wait.\n\n{DSML}<｜end▁of▁sentence｜>", "Wait.", calls=[TIDE, BELL]),
    case("deepseek-dsml", "<think>Hm.\n\n" + DSML.replace("function_", "tool_"), "", "Hm.", [TIDE, BELL]),
    case("deepseek-dsml", DSML.replace("function_", "").replace("DSML｜", "DSML｜ "), calls=[TIDE, BELL]),
    case("granite", f"<|tool_call|>[{OBJECT}, {BELL_OBJECT}]<|end_of_text|>", calls=[TIDE, BELL]),
    case("granite", f"<tool_call> {OBJECT}", calls=[TIDE]),
    case("granite", "<think>Hm.</think><response>Yes.</response><|end_of_text|>", "Yes.", "Hm."),
    verbatim("granite", f"<response>[{OBJECT}]</response>"),
    verbatim("granite", f'<|tool_call|>[{OBJECT}, {{"name": "moon"}}]'),
    case(
        "llama",
        f'<|python_tag|>{{"type": "function", "name": "tide", "parameters": {ARGUMENTS}}}<|eom_id|>',
        calls=[TIDE],
    ),
    case("llama", f"<|python_start|>Wait.<|python_end|>{OBJECT}{BELL_OBJECT}<|eot|>", "Wait.", calls=[TIDE, BELL]),
    case("llama", "<|python_start|>[tide(port='Oban', days=2), tide-bell()]<|python_end|>", calls=[TIDE, BELL]),
    case("llama", r'[tide(port="\d)", extra=(None, -1))]', calls=tide(port="\\d)", extra=[None, -1])),
    verbatim("llama", "[tide(port=input())]"),
    verbatim("llama", "[tide('Oban')]"),
    verbatim("llama", '{"name": "tide", "age": 3}'),
    verbatim("llama", f"<think>Like {OBJECT}"),
    case("llama", '[\n  tide(\n    port="""a\n"b""" ,\n  ),\n]', calls=tide(port='a\n"b')),
    case(
        "lfm2",
        "<think>Hm.</think>Wait." + LFM2 % "tide(port='Oban', days=2), tide-bell()",
        "Wait.",
        "Hm.",
        [TIDE, BELL],
    ),
    case("lfm2", LFM2 % "tide(port='it's\n\\'so\\'', deep=true)", calls=tide(port="it's\n'so'", deep=True)),
    case("lfm2", LFM2 % r"tide(port='C:\users')", calls=tide(port=r"C:\users")),
    case("lfm2", LFM2 % OBJECT + "<|im_end|>", calls=[TIDE]),
    verbatim("lfm2", LFM2 % "tide(port='Oban'), moon()"),
    case("minimax", f"Hm.\n</think>\n\nWait.\n{MINIMAX}[e~[", "Wait.", "Hm.", [TIDE, BELL], "<think>\n"),
    case("minimax", MINIMAX.replace("Oban", "a </parameter> b"), calls=[*tide(port="a </parameter> b", days=2), BELL]),
    verbatim("minimax", MINIMAX[:70]),
    case(
        "minimax-m3",
        "<mm:think>Hm.</mm:think>Wait." + m3("@<port>Oban@</port>@<days>2@</days>"),
        "Wait.",
        "Hm.",
        [TIDE],
    ),
    case("minimax-m3", "</mm:think>Yes.[e~[", "Yes."),
    case(
        "minimax-m3",
        m3("@<port>1@</port>@<extra>@<a>@<item>1@</item>@<item>b@</item>@</a>@</extra>"),
        calls=tide(port="1", extra={"a": [1, "b"]}),
    ),
    verbatim("minimax-m3", m3("@<days>two@</days>")),
    case(
        "kimi-k3",
        k3('Hm.)think;(response;Wait.)response;(tools;(call tool="tide" index="1";')
        + k3('(argument key="port" type="string";Oban)argument;(argument key="days" type="number";2)argument;')
        + k3(")call;)tools;)message;<|end_of_msg|>"),
        "Wait.",
        "Hm.",
        [TIDE],
        k3("(think;"),
    ),
    case("kimi-k3", k3("Yes.)response;)message;<|end_of_msg|>"), "Yes.", prompt=k3("(response;")),
    case("solar", "<|think|>Hm.<|end|><|begin|>assistant<|content|>Yes.<|end|><|flush|>", "Yes.", "Hm."),
    case(
        "solar",
        "<|content|>Wait.<|end|><|begin|>assistant<|tool_calls|><|tool_call:begin|>a1<|tool_call:name|>tide"
        f"<|tool_call:args|>{ARGUMENTS}<|tool_call:end|><|calls|>",
        "Wait.",
        calls=[TIDE],
    ),
]
