"""The formats that need no reader of their own. A template that writes calls has the last word on their layout."""

from dataclasses import replace
from itertools import count

from pymoe.chat.format import HERMES, Format
from pymoe.chat.layouts import ID, NUMBER, JsonObjects, Layout, TaggedArguments
from pymoe.chat.messages import Message


class DeepSeek(Format):
    def adapt(self, messages: list[Message]) -> None:
        for message in messages:  # the first templates know a turn with calls by its content
            if "tool_calls" in message and "message['content'] is none" in self.template:
                message["content"] = message["content"] or None


class Dsml(Format):
    def adapt(self, messages: list[Message]) -> None:
        """Puts the results that follow each assistant's turn in the order of its calls."""
        for index, message in enumerate(messages):
            if "tool_calls" not in message:
                continue
            ranks = {str(call["id"]): rank for rank, call in enumerate(message["tool_calls"]) if "id" in call}
            end = index + 1
            while end < len(messages) and messages[end]["role"] == "tool" and "tool_calls" not in messages[end]:
                end += 1
            results = messages[index + 1 : end]
            messages[index + 1 : end] = sorted(results, key=lambda m: ranks.get(str(m.get("tool_call_id")), len(ranks)))


class Kimi(Format):
    def adapt(self, messages: list[Message]) -> None:
        """A call's id, `functions.name:number`, is all that names its tool."""
        numbers, renamed = count(), {}
        for message in messages:
            for call in message.get("tool_calls", ()):
                old, call["id"] = str(call.get("id")), f"functions.{call['function']['name']}:{next(numbers)}"
                renamed[old] = call["id"]
            if "tool_call_id" in message:
                message["tool_call_id"] = renamed.get(str(message["tool_call_id"]), message["tool_call_id"])


def _dsml(prefix: str, section: str, sign: str) -> Layout:
    return TaggedArguments(
        opening=f"<{prefix}{section}>\n",
        before_call=f'<{prefix}invoke name="',
        after_name='">',
        before_key=f'\n<{prefix}parameter name="',
        after_key='" string="true">',
        after_typed_key=('" string="false">',),
        after_value=f"</{prefix}parameter>",
        after_call=f"\n</{prefix}invoke>\n",
        closing=f"</{prefix}{section}>",
        sign=sign,
    )


_QWEN = TaggedArguments(
    before_call="<tool_call>\n<function=",
    after_name=">\n",
    before_key="<parameter=",
    after_key=">\n",
    after_value="\n</parameter>\n",
    after_call="</function>\n</tool_call>",
    separator="\n",
)
_GLM = TaggedArguments(
    before_call="<tool_call>",
    before_key="\n<arg_key>",
    after_key="</arg_key>\n<arg_value>",
    after_value="</arg_value>",
    after_call="\n</tool_call>",
    separator="\n",
)
_MINIMAX = TaggedArguments(
    opening="<minimax:tool_call>\n",
    before_call='<invoke name="',
    after_name='">\n',
    before_key='<parameter name="',
    after_key='">',
    after_value="</parameter>\n",
    after_call="</invoke>\n",
    closing="</minimax:tool_call>",
)
_DEEPSEEK = Layout(
    opening="<｜tool▁calls▁begin｜>",
    before_call="<｜tool▁call▁begin｜>",
    after_name="<｜tool▁sep｜>",
    after_call="<｜tool▁call▁end｜>",
    closing="<｜tool▁calls▁end｜>",
)
_DEEPSEEK_V3 = replace(
    _DEEPSEEK,
    before_call="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    after_name="\n```json\n",
    after_call="\n```<｜tool▁call▁end｜>",
    sign="```json",
)
_KIMI = Layout(
    opening="<|tool_calls_section_begin|>",
    before_call="<|tool_call_begin|>functions.",
    after_name=f":{NUMBER}<|tool_call_argument_begin|>",
    after_call="<|tool_call_end|>",
    closing="<|tool_calls_section_end|>",
)
_KIMI_K3 = TaggedArguments(
    opening="<|open|>tools<|sep|>",
    before_call='<|open|>call tool="',
    after_name=f'" index="{NUMBER}"<|sep|>',
    before_key='<|open|>argument key="',
    after_key='" type="string"<|sep|>',
    after_typed_key=tuple(f'" type="{kind}"<|sep|>' for kind in ("number", "boolean", "null", "array", "object")),
    after_value="<|close|>argument<|sep|>",
    after_call="<|close|>call<|sep|>",
    closing="<|close|>tools<|sep|>",
)
_SOLAR = Layout(
    opening="<|tool_calls|>",
    before_call=f"<|tool_call:begin|>{ID}<|tool_call:name|>",
    after_name="<|tool_call:args|>",
    after_call="<|tool_call:end|>",
)

#: The first wins whose signs are in the template.
LAID_OUT = (
    Dsml(
        name="deepseek-dsml",
        signs=(("｜DSML｜",),),
        layouts=(
            _dsml("｜DSML｜", "function_calls", "function_calls"),  # V3.2
            _dsml("｜DSML｜ ", "calls", " invoke name="),  # V4.1
            _dsml("｜DSML｜", "tool_calls", ""),  # V4
        ),
        calls_close_reasoning=True,
    ),
    Format(name="minimax", signs=((_MINIMAX.marker,),), layouts=(_MINIMAX,)),
    Format(
        name="qwen-xml",
        signs=(("<tool_call>", "<function=", "<parameter="),),
        # Qwen3-Coder sometimes leaves the outer tag out.
        layouts=(_QWEN, replace(_QWEN, before_call="<function=")),
        other_openings=(("<function=", _QWEN.before_call),),
        calls_close_reasoning=True,
        newlines_before_call=2,
    ),
    Format(
        name="glm",
        signs=(("<arg_key>", "<arg_value>"),),
        layouts=(_GLM,),
        opens_with_newline=True,
        end_markers=("<|user|>", "<|observation|>"),
    ),
    DeepSeek(name="deepseek", signs=((_DEEPSEEK.marker,),), layouts=(_DEEPSEEK_V3, _DEEPSEEK)),
    Kimi(name="kimi", signs=((_KIMI.marker,),), layouts=(_KIMI,), calls_close_reasoning=True),
    Format(
        name="kimi-k3",
        signs=(("<|open|>", "<|close|>", "<|sep|>"),),
        layouts=(_KIMI_K3,),
        thinking=("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
        answer_tags=("<|open|>response<|sep|>", "<|close|>response<|sep|>"),
        ending="<|close|>message<|sep|>",
        end_markers=("<|end_of_msg|>",),
        calls_close_reasoning=True,
        learns=False,
    ),
    Format(
        name="solar",
        signs=((_SOLAR.call_marker,),),
        layouts=(_SOLAR,),
        thinking=("<|think|>", "<|end|><|begin|>assistant"),
        answer_tags=("<|content|>", "<|end|><|begin|>assistant"),
        ending="<|end|>",
        end_markers=("<|calls|>", "<|flush|>"),
        learns=False,
    ),
    Format(
        name="mistral",
        signs=(("[TOOL_CALLS]",),),
        layouts=(
            Layout("[TOOL_CALLS]", f"[CALL_ID]{ID}[ARGS]", sign="[CALL_ID]"),
            Layout("[TOOL_CALLS]", "[ARGS]", sign="[ARGS]"),
            JsonObjects("[TOOL_CALLS]", is_list=True, may_have_id=True),
        ),
        thinking=("[THINK]", "[/THINK]"),
    ),
    # Any other layout that a template writes is learned as a change to this one.
    Format(name="hermes", signs=(("<tool_call>",), ("<function=", "</function>")), layouts=(HERMES,)),
    Format(
        name="granite",
        signs=(("<|start_of_role|>", "<|tool_call|>"),),
        layouts=(JsonObjects("<|tool_call|>", is_list=True), JsonObjects("<tool_call>", closing="</tool_call>")),
        other_openings=(("<tool_call>", "<|tool_call|>"),),
        answer_tags=("<response>", "</response>"),
        wraps_only_after_reasoning=True,
    ),
)
