"""Each token of a rollout, with its mask and log-prob."""

from collections.abc import Mapping, Sequence
from math import exp, isfinite
from typing import Any

from .markup import dim, escape, page
from .pictures import folded, image_spans

NO_TOKENIZER = "No tokenizer is at hand, so tokens are shown by their ids."
_LEGEND = (
    "Underlined tokens are sampled and trained on: the more orange, the less likely. Faint ones are masked. "
    "Point at one for its id and log-prob."
)


def tokens_html(rollout: Any, tokenizer: Any = None) -> str:
    """Each token of an `Experience` or a line of `rollouts.jsonl`. `tokenizer` has `decode`, as `Run.tokenizer` has."""
    return page(token_strip(rollout if isinstance(rollout, Mapping) else vars(rollout), tokenizer), legend(tokenizer))


def legend(tokenizer: Any) -> str:
    return f"<div>{dim(_LEGEND if tokenizer is not None else f'{_LEGEND} {NO_TOKENIZER}')}</div>"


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
    cells = list(map(_token, ids, token_texts(ids, tokenizer), mask, logprobs or [None] * len(ids)))
    for _, start, stop in reversed(image_spans(record)):
        cells[start:stop] = [f'<span class="d-given d-flag">{folded(start, stop)}</span>']
    return f'<div class="d-tokens"><code>{"".join(cells)}</code></div>'


def _token(token: int, text: str, trained: bool, logprob: float | None) -> str:
    title = f"id {token}, mask {int(trained)}"
    shade = ""
    if trained and logprob is not None and isfinite(logprob):
        probability = exp(min(logprob, 0.0))
        title += f", log-prob {logprob:.3f} ({probability:.1%})"
        shade = f' style="background:rgba(240,136,62,{0.55 * (1 - probability):.2f})"'
    shown = escape(text.replace("\n", "↵\n") or "·")
    return f'<span class="d-{"action" if trained else "given"}" title="{escape(title)}"{shade}>{shown}</span>'


def _listed(values: Any) -> list[Any]:
    """An array or a sequence as a list of Python's own numbers."""
    if values is None:
        return []
    return values.tolist() if hasattr(values, "tolist") else list(values)
