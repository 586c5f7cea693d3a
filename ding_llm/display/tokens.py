"""Each token of a rollout, with its mask and log-prob."""

from collections.abc import Mapping, Sequence
from functools import partial
from math import exp, isfinite
from typing import Any

from .markup import dim, escape, page
from .pictures import folded, image_spans

NO_TOKENIZER = "No tokenizer is at hand, so tokens are shown by their ids."
_LEGEND = "Faint tokens were given and the others sampled: the more orange, the less likely."
_UNDERLINED = "Underlined ones were trained on."
_HELD_OUT = "Nothing in an evaluation is trained on."
_NOT_RECORDED = "Whether they were trained on is not recorded."
_PARTLY_RECORDED = "Of some others, that is not recorded."
_POINT = "Point at one for its id and log-prob."


def tokens_html(rollout: Any, tokenizer: Any = None) -> str:
    """Each token of an `Experience` or a line of `rollouts.jsonl`. `tokenizer` has `decode`, as `Run.tokenizer` has."""
    record = rollout if isinstance(rollout, Mapping) else vars(rollout)
    return page(token_strip(record, tokenizer), legend([record], tokenizer))


def legend(records: Sequence[Mapping[str, Any]], tokenizer: Any) -> str:
    """How to read the tokens of these rows. It says of training only what they record."""
    recorded = [isinstance(record.get("trained"), bool) for record in records if "train_iter" not in record]
    if not recorded:
        training = _HELD_OUT
    elif not any(recorded):
        training = _NOT_RECORDED
    else:
        training = _UNDERLINED if all(recorded) else f"{_UNDERLINED} {_PARTLY_RECORDED}"
    text = f"{_LEGEND} {training} {_POINT}"
    return f"<div>{dim(text if tokenizer is not None else f'{text} {NO_TOKENIZER}')}</div>"


def token_texts(ids: Sequence[int], tokenizer: Any) -> list[str]:
    """What each token adds to the text. A character of several tokens goes to the last, and the others are empty."""

    def decode(start: int, end: int) -> str:
        return str(tokenizer.decode([int(token) for token in ids[start:end]], skip_special_tokens=False))

    if tokenizer is None:
        return [f"[{token}]" for token in ids]
    # A token is decoded after the one before it, as some tokenizers drop the space that a text begins with.
    texts = []
    start = done = 0
    for end in range(1, len(ids) + 1):
        before, text = decode(start, done), decode(start, end)
        if text.endswith("\ufffd") and end - done < 4 and end < len(ids):
            texts.append("")
            continue
        added = text[len(before) :] if text.startswith(before) else decode(done, end)
        texts.append(added or decode(done, end) or f"[{ids[end - 1]}]")  # A model may have more ids than its tokenizer.
        start, done = done, end
    return texts


def token_strip(record: Mapping[str, Any], tokenizer: Any) -> str:
    ids, mask, logprobs = (_listed(record.get(name)) for name in ("tokens", "action_mask", "logprobs"))
    if len(mask) != len(ids) or len(logprobs) not in (0, len(ids)):
        return dim("Its tokens, action_mask and logprobs differ in length.")
    draw = partial(_token, was_trained=record.get("trained") is True)
    cells = list(map(draw, ids, token_texts(ids, tokenizer), mask, logprobs or [None] * len(ids)))
    for _, start, stop in reversed(image_spans(record)):
        cells[start:stop] = [f'<span class="d-given d-flag">{folded(start, stop)}</span>']
    return f'<div class="d-tokens"><code>{"".join(cells)}</code></div>'


def _token(token: int, text: str, is_action: bool, logprob: float | None, was_trained: bool) -> str:
    title = f"id {token}, mask {int(is_action)}"
    shade = ""
    if is_action and logprob is not None and isfinite(logprob):
        probability = exp(min(logprob, 0.0))
        title += f", log-prob {logprob:.3f} ({probability:.1%})"
        shade = f' style="background:rgba(240,136,62,{0.55 * (1 - probability):.2f})"'
    shown = escape(text.replace("\n", "↵\n") or "·")
    kind = "d-given" if not is_action else "d-action d-trained" if was_trained else "d-action"
    return f'<span class="{kind}" title="{escape(title)}"{shade}>{shown}</span>'


def _listed(values: Any) -> list[Any]:
    """An array or a sequence as a list of Python's own numbers."""
    if values is None:
        return []
    return values.tolist() if hasattr(values, "tolist") else list(values)
