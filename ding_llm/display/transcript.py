"""The messages of a prompt or an episode, with whose each is."""

import json
from collections.abc import Mapping, Sequence
from itertools import count, takewhile
from math import isfinite
from numbers import Real
from typing import Any

from .conversations import Conversation, Record, conversations
from .markup import counted, details, dim, escape, number, pairs
from .pictures import picture
from .search import Search

_NOT_TOLD = "This log does not tell which of the assistant's messages the model wrote."


def reward_of(record: Record) -> float | None:
    """The reward of a row or a turn; None if it is unscored."""
    reward = record.get("reward")
    return float(reward) if isinstance(reward, Real) and isfinite(reward) else None


def opening_of(rows: Sequence[Record]) -> Sequence[Record]:
    """The messages before the model's first reply in an episode."""
    found = conversations(rows)
    return found[0].messages[: found[0].first_reply] if found else []


def prompt_html(messages: Sequence[Record], search: Search) -> str:
    """Messages of which the model wrote none."""
    return _messages(Conversation(messages, {}), range(len(messages)), {}, search)


def transcript(rows: Sequence[Record], opening: Sequence[Record], search: Search) -> str:
    """Every turn of an episode, without the `opening` that is shown above it. It is empty for a single reply."""
    parts: list[str] = []
    numbers = count(1)
    earlier = opening
    found = conversations(rows)
    for conversation in found:
        messages, first_reply = conversation.messages, conversation.first_reply
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(earlier, messages, strict=False))))
        start = shared if conversation.turns is None else min(shared, first_reply)
        if parts and start < len(earlier):
            kept = f"keeps its first {counted(start, 'message')}" if start else "starts anew"
            parts.append(_break(f"The history changes or branches here, and {kept}."))
            # An edited history may repeat much of the last. Only the message that the model answers is unfolded.
            asked = max(start, first_reply - 1) if conversation.turns else len(messages)
            if conversation.turns is not None and asked > start:
                repeated = _messages(conversation, range(start, asked), {}, search)
                parts.append(
                    details(f"{counted(asked - start, 'message')} of the new history", repeated, "<mark>" in repeated)
                )
                start = asked
        turn_numbers = {place: next(numbers) for place in sorted(conversation.turns or ())}
        parts.append(_messages(conversation, range(start, len(messages)), turn_numbers, search))
        earlier = messages
    if any(conversation.turns is None for conversation in found):
        parts.append(_unplaced_turns(rows, search))
    return "".join(parts)


def _messages(conversation: Conversation, places: range, turn_numbers: Mapping[int, int], search: Search) -> str:
    replies = conversation.replies
    lines: list[tuple[str, str]] = []
    for place in places:
        message = conversation.messages[place]
        speaker = message.get("role", "")
        body = _content(message, search, is_reply=place in replies)
        if conversation.turns is not None and place in replies:
            speaker = f"model, turn {turn_numbers[place]}"
            body = body if message.get("content") or message.get("tool_calls") else dim("(no text)")
            body = f'<div class="d-said">{body}{_turn_outcome(conversation.turns[place])}</div>'
        elif conversation.turns is not None and speaker == "assistant":
            speaker = "assistant, given"
        lines.append((speaker, body))
    return pairs(lines)


def _unplaced_turns(rows: Sequence[Record], search: Search) -> str:
    """What is known of turns that have no place among the messages: their outcomes, and each row's last reply."""
    lines: list[tuple[str, str]] = []
    for row in rows:
        turns = row.get("turns") or []
        for turn in turns:
            said = search.marked(row.get("completion", ""), is_reply=True) if turn is turns[-1] else ""
            lines.append((f"model, turn {len(lines) + 1}", said + _turn_outcome(turn)))
    return _break(_NOT_TOLD) + pairs(lines)


def _break(text: str) -> str:
    return f'<div class="d-break">{dim(text)}</div>'


def _turn_outcome(turn: Record) -> str:
    reward = reward_of(turn)
    outcome = "" if reward is None else f" &nbsp;{dim(f'reward {number(reward)}')}"
    if turn.get("finish_reason", "stop") != "stop":
        outcome += f' <span class="d-flag">{escape(turn["finish_reason"])}</span>'
    return outcome


def _content(message: Record, search: Search, is_reply: bool) -> str:
    """A message's text, images and tool calls, as HTML."""
    content: Any = message.get("content") or ""
    html, text = "", ""
    for part in content if isinstance(content, list) else [content]:
        if _is_image(part):
            html += (search.marked(text, is_reply) if text else "") + picture(part["image"])
            text = ""
        else:
            text += str(part.get("text", part) if isinstance(part, Mapping) else part)
    calls = [json.dumps(call, ensure_ascii=False, default=str) for call in message.get("tool_calls") or []]
    return html + search.marked("\n".join(filter(None, [text, *calls])), is_reply)


def _is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "image" and "image" in part
