"""Reads sampled ids as the message that an agent gets."""

from ding_llm.data.chat.reasoning import decode_reply, leading_reasoning, reasoning_opener, with_think_tags
from ding_llm.data.chat.turns import reasoning_in
from ding_llm.rollout.engine import Completion, Request
from ding_llm.rollout.episodes.rows import shown_ids

from .chat import ChatReply, ChatRequest, ToolCall
from .prompts import PromptWriter


def read_reply(
    writer: PromptWriter, chat: ChatRequest, request: Request, completion: Completion, forced: list[int]
) -> ChatReply:
    """`forced` is the start of a tool call, on which the request's prompt ends."""
    tokenizer = writer.encoder.tokenizer
    prompt = request.prompt[: len(request.prompt) - len(forced)]
    opener = reasoning_opener(tokenizer, prompt, chat.messages if chat.continues else None)
    ids = shown_ids(completion)
    text = decode_reply(tokenizer, forced + ids, opener).removesuffix(completion.past_stop or "")
    whole = chat.messages[-1]["content"] + text.removeprefix(opener) if chat.continues else text

    fields = None
    is_malformed = False
    if writer.reader and chat.tool_choice != "none":
        try:
            fields = writer.reader.read(prompt, forced + completion.tokens, text, chat.tools)
        except ValueError:  # The agent gets it as text, as it would from a server.
            is_malformed = completion.finish_reason != "length"

    stop_string = None
    if fields:
        text = fields["content"]
    elif completion.past_stop is not None:
        stop_string = max((stop for stop in chat.stop if stop and text.endswith(stop)), key=len, default=None)
        text = text.removesuffix(stop_string or "")

    reasoning = reasoning_in(fields or {})
    if chat.continues:
        text = text.removeprefix(opener)
    elif writer.reasoning_form and (split := leading_reasoning(with_think_tags(text), "<think>")):
        reasoning, text = split

    functions = fields["tool_calls"][: None if chat.parallel_calls else 1] if fields else []
    # An id may stand in later prompts, so it follows from the seed.
    calls = [
        ToolCall(f"call_{request.seed:016x}{number}", function["name"], function["arguments"])
        for number, function in enumerate(functions)
    ]
    logprobs = []
    if chat.wants_logprobs:
        logprobs = [(tokenizer.decode([token]), value) for token, value in zip(ids, completion.logprobs, strict=False)]
    reasoning_tokens = len(tokenizer.encode(reasoning, add_special_tokens=False, verbose=False)) if reasoning else 0
    return ChatReply(
        text,
        reasoning,
        calls,
        "tool_calls" if calls and completion.finish_reason == "stop" else completion.finish_reason,
        stop_string,
        len(completion.tokens),
        min(reasoning_tokens, len(completion.tokens)),
        logprobs,
        is_malformed,
        whole,
    )
