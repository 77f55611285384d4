"""A model's markup is learned from its template. These are model-written, and render published layouts."""

import re

import pytest
from round_trips import CALLS, QUESTION, TOOLS, check_reply, first_masked, with_calls
from vocabularies import byte_level

from pymoe.chat.format import HERMES
from pymoe.chat.grammars import Grammars
from pymoe.chat.template import ChatTemplate
from pymoe.results import Reply
from pymoe.text.tokenizer import Tokenizer

TOKENIZER = Tokenizer(byte_level(["</s>"]))
KEYED = "<arg_key>KEY</arg_key>%s<arg_value>VALUE</arg_value>%s"
OBJECT = '{"name": "NAME", "arguments": JSON}'
#: What comes before the calls, a call, an argument, what lies between two calls, and what comes after them.
LAYOUTS = {
    "GLM-4.6": ("\n", "<tool_call>NAME\nEACH</tool_call>", KEYED % ("\n", "\n"), "\n", ""),
    "GLM-4.7": ("", "<tool_call>NAMEEACH</tool_call>", KEYED % ("", ""), "", ""),
    "Ling 3": ("", "<tool_call>NAME\nEACH\n</tool_call>", KEYED % ("\n", ""), "\n", ""),
    "Hunyuan 3": ("<calls:x>\n",
        "<call:x>NAME<sep:x>\nEACH</call:x>\n", KEYED.replace(">", ":x>") % ("\n", "\n"), "", "</calls:x>",),
    "Hunyuan 4": ("<calls:x>", "<call:x>NAMEEACH</call:x>", KEYED.replace(">", ":x>") % ("", ""), "", "</calls:x>"),
    "Step 3.5": ("", "<tool_call>\n<function=NAME>\nEACH</function>\n</tool_call>",
        "<parameter=KEY>\nPYTHON\n</parameter>\n", "", "\n"),
    "MiMo": ("", "<tool_call><function=NAME>EACH</function></tool_call>", "<parameter=KEY>VALUE</parameter>", "", ""),
    "typed": ("<a>\n", '<b name="NAME">\nEACH</b>\n', '<c name="KEY" string="IS_TEXT">VALUE</c>\n', "", "</a>"),
    "ERNIE 4.5": ("", f"\n<tool_call>\n{OBJECT}\n</tool_call>\n", "", "", ""),
    "MiniMax-M1": ("<tool_calls>\n", OBJECT + "\n", "", "", "</tool_calls>"),
    "Nemotron 2": ("<TOOLCALL>[", OBJECT, "", ", ", "]</TOOLCALL>"),
    "with ids": ("<calls>[", OBJECT[:-1] + ', "id": "IDENTITY"}', "", ", ", "]</calls>"),
    "name, then JSON": ("", "[CALL]NAME[ID]IDENTITY[ARGS]JSON", "", "", ""),
    "numbered": ("<|a|>", "<|b|>functions.NAME:INDEX<|c|>JSON<|d|>", "", "", "<|e|>"),
    "opens as an answer ends": ("<|sep|>\ncall<|role|>", OBJECT, "", "<|sep|>\ncall<|role|>", ""),
}  # fmt: skip
FIELDS = {
    "NAME": "c.function.name",
    "JSON": "c.function.arguments | tojson",
    "IDENTITY": "c.id",
    "INDEX": "loop.index",
    "KEY": "k",
    "VALUE": "v if v is string else v | tojson",
    "PYTHON": "v",
    "IS_TEXT": "(v is string) | tojson",
}


def template_of(before, call, argument, between, after, answer="{{ m.content }}"):
    def jinja(text):
        return re.sub("|".join(FIELDS), lambda field: f"{{{{ {FIELDS[field[0]]} }}}}", text).replace(
            "\n", "{{ '\\n' }}"
        )

    each = f"{{% for k, v in c.function.arguments.items() %}}{jinja(argument)}{{% endfor %}}"
    return (
        f"{{{{ tools }}}}{{% for m in messages %}}[{{{{ m.role }}}}]{answer}{{% if m.tool_calls %}}{jinja(before)}"
        f"{{% for c in m.tool_calls %}}{{% if not loop.first %}}{jinja(between)}{{% endif %}}"
        f"{jinja(call).replace('EACH', each)}{{% endfor %}}{jinja(after)}{{% endif %}}<|sep|>{{% endfor %}}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )


@pytest.mark.parametrize("name", list(LAYOUTS)[:-1])
def test_the_calls_that_a_template_writes_pass_the_grammar_and_parse_back(name):
    source = template_of(*LAYOUTS[name])
    tags = set(re.findall(r"</?[\w:|]+>|\[[A-Z]+\]", source)) if len(name) % 2 else ()  # as tokens, or spelt out
    template = ChatTemplate({}, Tokenizer(byte_level(["</s>", *sorted(tags)])), source)
    text = template.render(with_calls(CALLS), TOOLS).text
    check_reply(template, text.split("[assistant]")[1].partition("<|sep|>")[0], CALLS)


def test_a_tag_that_also_ends_an_answer_opens_no_call():
    template = ChatTemplate({}, TOKENIZER, template_of(*LAYOUTS["opens as an answer ends"]))
    constraint = Grammars(TOKENIZER).optional_calls(template.render(QUESTION, TOOLS), TOOLS)
    assert first_masked(constraint, TOKENIZER.encode("Yes.<|sep|></s>")) is None
    check_reply(template, '<|sep|>\ncall<|role|>{"name": "read_all", "arguments": {}}', CALLS[1:2])


@pytest.mark.parametrize(
    "source",
    [
        "{{ tools }}{% for m in messages %}{{ m | tojson }}{% endfor %}",
        template_of("", ">>>NAME\nJSON", "", "", ""),
        template_of("", "<to>NAME</to><call>NAME JSON</call>", "", "", ""),
        template_of("", "<call>NAME EACH</call>", "KEY=VALUE ", "", ""),
    ],
    ids=["data", "no marker", "the name twice", "no tags"],
)
def test_what_cannot_be_read_back_is_not_learned(source):
    assert ChatTemplate({}, TOKENIZER, source).render(QUESTION, TOOLS).format.layouts == (HERMES,)


@pytest.mark.parametrize(
    ("text", "content"),
    [
        ("<hm:x>Hm.</hm:x>\n<response>\nYes.\n</response>\n</s>", "Yes."),
        ("<hm:x>Hm.</hm:x><response>End with </response> so.</response>", "End with </response> so."),
        ("<hm:x>Hm.</hm:x>Write <response>.", "Write <response>."),
    ],
)
def test_the_tags_of_reasoning_and_of_the_answer_are_learned(text, content):
    answer = "<hm:x>{{ m.reasoning_content }}</hm:x>{% if m.content %}<response> {{ m.content }} </response>{% endif %}"
    template = ChatTemplate({}, TOKENIZER, template_of(*LAYOUTS["ERNIE 4.5"], answer=answer))
    parser = template.reply_parser(prompt := template.render(QUESTION))
    for character in text:
        parser.push(character)
    parser.finish()
    assert parser.reply == Reply(content, "Hm.")
    reply = TOKENIZER.encode("<hm:x>Hm.</hm:x>\n<response>\n7\n</response>\n</s>")
    assert first_masked(Grammars(TOKENIZER).json({"type": "integer"}, prompt), reply) is None
