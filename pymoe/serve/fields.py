"""What becomes of a field that a route does not read: it is refused if it would change the answer, and else ignored.

The tables cover OpenAI's, Anthropic's, llama.cpp's and vLLM's fields. A test holds them to the two SDKs' types.
"""

from collections.abc import Callable, Collection
from functools import cache
from typing import Any

from pydantic import AliasChoices

from pymoe.errors import InputError
from pymoe.serve.bodies import SAMPLING_FIELDS, GenerationBody

_SAMPLERS = ["penalties", "dry", "top_k", "top_p", "min_p", "temperature"]


def _is_off(value: Any) -> bool:
    return not value


def _is_false(value: Any) -> bool:
    return value is False


def _is_not_positive(value: Any) -> bool:
    return isinstance(value, int | float) and value <= 0


def _one_of(*values: Any) -> Callable[[Any], bool]:
    return values.__contains__


def _is_our_order(samplers: Any) -> bool:
    """Each of llama.cpp's other samplers is off unless a field of its own turns it on."""
    return isinstance(samplers, list) and [name for name in samplers if name in _SAMPLERS] == _SAMPLERS


#: Features that the server lacks, each with a test for the values that leave it off.
UNSUPPORTED: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(
        (
            # Sampling and stopping
            *("xtc_probability", "mirostat", "dynatemp_range", "use_beam_search", "watermarking"),
            *("stop_token_ids", "bad_words", "allowed_token_ids", "logits_processors", "min_tokens", "n_indent"),
            *("repetition_detection", "reasoning_budget_message", "reasoning_control"),
            *("reasoning_budget_start_tag", "reasoning_budget_end_tag", "reasoning_budget_end_tags"),
            # Grammars
            "structural_tag",
            # Other inputs
            *("chat_template", "documents", "prompt_embeds", "vllm_xargs", "extra_params"),
            *("kv_transfer_params", "ec_transfer_params", "spared_tokens", "preserved_tokens"),
            # Other outputs
            *("audio", "n_probs", "post_sampling_probs", "logprob_token_ids", "response_fields", "return_tokens"),
            *("return_token_ids", "return_tokens_as_token_ids", "return_prompt_text", "return_progress"),
            # Services, and state kept between requests
            *("web_search_options", "moderation", "mcp_servers", "container", "background"),
            *("previous_response_id", "conversation", "thread", "compaction"),
        ),
        _is_off,
    ),
    **dict.fromkeys(("top_n_sigma", "t_max_predict_ms", "truncate_prompt_tokens"), _is_not_positive),
    **dict.fromkeys(("best_of", "min_keep"), _one_of(0, 1)),
    "typical_p": _one_of(1),
    "adaptive_target": lambda value: _is_not_positive(value) and value < 0,
    "samplers": _is_our_order,
    "prompt_logprobs": _is_false,
    "modalities": _one_of([], ["text"]),
    "include_reasoning": _one_of(True),
    "reasoning_format": _one_of("auto", "deepseek"),
    "resumption": _one_of({"type": "disabled"}),
}

#: Fields that cannot change the answer.
HARMLESS = frozenset(
    (
        # Names, accounts and records
        *("user", "metadata", "client_metadata", "safety_identifier", "request_id", "session_id", "store"),
        *("access_programs", "billing_policy", "fallback_credit_token", "storage_routing", "inference_geo"),
        *("diagnostics", "verbose", "timings_per_token"),
        # Hints for speed, caching and delivery
        *("service_tier", "speed", "priority", "server_timeout_minutes", "prediction", "speculative", "id_slot"),
        *("cache_control", "prompt_cache_key", "prompt_cache_retention", "n_cache_reuse", "backend_sampling"),
        *("stream_interval", "sse_ping_interval"),
        # Settings of features that are off
        *("background_options", "max_tool_calls", "fallbacks", "image", "media_io_kwargs", "mm_processor_kwargs"),
        *("xtc_threshold", "dynatemp_exponent", "mirostat_tau", "mirostat_eta", "adaptive_decay", "length_penalty"),
        *("n_keep", "n_discard", "grammar_type", "grammar_lazy", "grammar_triggers"),
        *("truncation_side", "spaces_between_special_tokens"),
    )
)
# Each route requires one of these, so a body that has another too was written to suit several routes.
_INPUTS = ("prompt", "messages", "input")


def ignored_fields(body: GenerationBody, kinds: Collection[type[GenerationBody]]) -> list[str]:
    """The body's fields that are neither read nor known to be harmless. Raises for one that would change the answer.

    `kinds` are the bodies of all routes: a field that only another route reads must have its default value.
    """
    ignored = []
    for name, value in body.given.items():
        if name in read_fields(type(body)) or name in HARMLESS:
            continue
        defaults = [read_fields(kind)[name] for kind in kinds if name in read_fields(kind)]
        if name in UNSUPPORTED or "expert" in name:  # a misspelt routing field must not pass for the usual routing
            if not UNSUPPORTED.get(name, _is_false)(value):
                raise InputError(f"{name:.40} is {value!r:.40}; this server does not support that field")
        elif name in _INPUTS or not defaults:
            ignored.append(name)
        elif value not in (*defaults, "", [], {}):
            raise InputError(f"{name} is {value!r:.40}; this route does not take that field, though another does")
    return ignored


@cache
def read_fields(kind: type[GenerationBody]) -> dict[str, Any]:
    """The default of each field that a body reads, under every name that the field has."""
    defaults = dict.fromkeys(SAMPLING_FIELDS)
    for name, field in kind.model_fields.items():
        names = field.validation_alias.choices if isinstance(field.validation_alias, AliasChoices) else [name]
        defaults |= dict.fromkeys(map(str, names), field.default)
    return defaults
