"""Other servers' fields that would change the prompt or the answer, and that gptserve does not implement.

The lists follow the `openai` package's types, vLLM's and llama.cpp's request fields, and transformers'
`GenerationConfig`. A field that only tunes one of these, such as `mirostat_tau`, is harmless on its own.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from gptserve.engine.errors import InvalidRequestError


class Unsupported(NamedTuple):
    """The values that turn a field off, and what to send in its place."""

    off: tuple[Any, ...]
    instead: str = ""


EMPTY: tuple[Any, ...] = (False, "", [], {})  # This covers 0 too, which equals False.


def _fields(names: str, off: tuple[Any, ...] = EMPTY, instead: str = "") -> dict[str, Unsupported]:
    return dict.fromkeys(names.split(), Unsupported(off, instead))


OPENAI = {
    **_fields("suffix audio moderation"),
    **_fields("functions", instead="tools"),
    **_fields("function_call", (*EMPTY, "none", "auto"), instead="tool_choice"),
    **_fields("modalities", ([], ["text"])),
    **_fields("verbosity", ("medium",)),
    **_fields("web_search_options", ()),
}
VLLM = {
    **_fields("use_beam_search watermarking repetition_detection logits_processors vllm_xargs prompt_embeds"),
    **_fields("chat_template structural_tag guided_grammar guided_whitespace_pattern"),
    **_fields("guided_json guided_regex guided_choice structured_outputs", instead="json_schema or regex"),
    **_fields("bad_words", instead="logit_bias"),
    **_fields("truncate_prompt_tokens", instead='on_context_full: "slide"'),
    **_fields("truncation_side", ("left",)),
    **_fields("prompt_logprobs", (), instead="echo with logprobs"),
    **_fields("logprob_token_ids return_tokens_as_token_ids return_token_ids return_prompt_text"),
    **_fields("thinking_token_budget", (-1,)),
    **_fields("include_reasoning", (True,)),
    **_fields("length_penalty", (*EMPTY, 1)),
}
LLAMA_CPP = {
    **_fields(
        "mirostat dry_multiplier xtc_probability dynatemp_range samplers lora n_indent n_keep n_discard"
    ),
    **_fields("grammar grammar_lazy grammar_triggers", instead="json_schema or regex"),
    **_fields("preserved_tokens", instead="skip_special_tokens"),
    **_fields("input_prefix input_suffix input_extra system_prompt image_data multimodal_data"),
    **_fields("return_tokens response_fields post_sampling_probs reasoning_control"),
    **_fields("n_probs", instead="logprobs"),
    **_fields("repeat_penalty", (*EMPTY, 1), instead="repetition_penalty"),
    **_fields("typical_p tfs_z min_keep", (*EMPTY, 1)),
    **_fields("top_n_sigma t_max_predict_ms", (0, -1)),
    **_fields("adaptive_target reasoning_budget_tokens thinking_budget_tokens", (-1,)),
    **_fields("reasoning_format", ("none", "auto")),
}
TRANSFORMERS = {
    **_fields("max_length", instead="max_tokens"),
    **_fields("min_length", instead="min_tokens"),
    **_fields("eos_token_id", ([],), instead="stop_token_ids"),
    **_fields("bad_words_ids suppress_tokens begin_suppress_tokens sequence_bias", instead="logit_bias"),
    **_fields("bos_token_id forced_bos_token_id forced_eos_token_id decoder_start_token_id", ()),
    **_fields("num_beams num_beam_groups guidance_scale encoder_repetition_penalty", (1,)),
    **_fields("max_time top_h epsilon_cutoff eta_cutoff penalty_alpha dola_layers diversity_penalty"),
    **_fields("no_repeat_ngram_size encoder_no_repeat_ngram_size exponential_decay_length_penalty"),
    **_fields("token_healing watermarking_config constraints force_words_ids assistant_ensemble_weight"),
}
MISPLACED = {
    **_fields(
        "extra_body generation_config generation_kwargs sampling_params parameters options",
        instead="its fields at the top level",
    ),
    **_fields("system instructions", instead="a system message"),
    **_fields("enable_thinking", (), instead="it inside chat_template_kwargs"),
    **_fields("reasoning thinking", instead="reasoning_effort"),
}
ON_BOTH_ROUTES = OPENAI | VLLM | LLAMA_CPP | TRANSFORMERS | MISPLACED

ON_COMPLETIONS = ON_BOTH_ROUTES | {
    **_fields("messages documents chat_template_kwargs tools", instead="the request to /v1/chat/completions"),
    **_fields("tool_choice", (*EMPTY, "none", "auto")),
    **_fields("top_logprobs", instead="logprobs"),
    **_fields("reasoning_effort", ("none",)),
}
ON_CHAT = ON_BOTH_ROUTES | _fields("prompt echo add_special_tokens add_special")
ON_CHAT |= _fields("reasoning_format", ("auto", "deepseek"))  # Reasoning always comes apart from the answer.
ON_EMBEDDINGS = {
    **_fields("stream messages truncate_prompt_tokens truncate"),
    **_fields("embed_dtype", ("float32",)),
    **_fields("endianness", ("little", "native")),
    **_fields("embd_normalize use_activation", (), instead="normalize"),
}
ON_TOKENIZE = {
    **_fields("return_token_strs with_pieces truncate_prompt_tokens"),
    **_fields("parse_special", (True,)),
}


def _on_chat_except(names: str) -> dict[str, Unsupported]:
    return {name: field for name, field in ON_CHAT.items() if name not in names.split()}


ON_RESPONSES = _on_chat_except("instructions reasoning") | {
    **_fields("previous_response_id conversation", instead="the whole conversation as input"),
    **_fields("background context_management"),
    **_fields("messages", instead="input"),
    **_fields("reasoning_effort thinking", instead="reasoning.effort"),
}
IN_AN_ITEM = _fields("namespace tool_calls tool_call_id reasoning_content")
IN_REASONING = _fields("mode", ("standard",)) | _fields("experimental")
IN_CACHE_OPTIONS = _fields("prewarm")

ON_MESSAGES = _on_chat_except("system thinking") | {
    **_fields("container mcp_servers context_management compaction thread resumption top_logprobs"),
    **_fields("logprobs", (), instead="the request to /v1/chat/completions"),
    **_fields("reasoning_effort reasoning", instead="thinking"),
    **_fields("max_output_tokens", instead="max_tokens"),
    **_fields("parallel_tool_calls", (True,), instead="tool_choice.disable_parallel_tool_use"),
}
IN_A_TURN = _fields("output_config tool_calls reasoning_content") | _fields("clear_at", ("never",))
IN_A_BLOCK = _fields("toolset_name") | _fields("status", ("completed", "failed"))
IN_OUTPUT_CONFIG = _fields("task_budget")

# Both APIs have these beside a function's name.
IN_A_FUNCTION = _fields("defer_loading async output_schema") | _fields("allowed_callers", (["direct"],))


def refuse_unsupported(
    values: Mapping[str, Any], fields: Mapping[str, Unsupported], inside: str | None = None
) -> None:
    """Raise for the first of `values` that is turned on. They may be `inside` another field."""
    for name, value in values.items():
        if name in fields and value is not None and value not in fields[name].off:
            advice = f"; send {fields[name].instead} instead" if fields[name].instead else ""
            subject = f"the field {name}" if inside else "this field"
            raise InvalidRequestError(inside or name, f"{subject} is not supported{advice}")
