"""Supervised examples and preference pairs as experiences."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from ding_llm._core.log import logger
from ding_llm.errors import InputError

from .chat.transcript import Transcriber, Transcript
from .chat.turns import Unusable
from .experience import Experience
from .layouts.examples import Sample, Turns


class OfflineDataset(list[list[Experience]]):
    """One group of experiences for each usable row. A pair's group is its chosen reply, then its rejected one.

    A reply is several rows if the template rewrites its earlier turns. All but the last are then `continued`.
    """

    dropped = 0
    truncated = 0
    held_out = 0
    samples: Sequence[Sample] = ()
    """What each group was made from."""
    tokenizer_id: str | None = None
    """That of the source which tokenised it, if that is known."""


def encode_samples(samples: Sequence[Sample], transcriber: Transcriber, all_tokens: bool = False) -> OfflineDataset:
    """Tokenise the samples, cut them to the limit, and drop those with nothing to train on.

    With `all_tokens`, the prompt is trained on too.
    """
    encoder = transcriber.encoder
    limit = min(filter(None, (encoder.data.max_tokens, encoder.context_tokens)), default=None)
    dataset = OfflineDataset()
    usable = []
    reasons: Counter[str] = Counter()
    first: dict[str, str] = {}  # For each reason, where it was first met.
    for sample in samples:
        try:
            replies = [_transcribe(sample, reply, transcriber, all_tokens) for reply in sample.replies]
            dataset.append(_group([_cut(sample, transcripts, limit) for transcripts in replies]))
        except Unusable as reason:
            reasons[str(reason)] += 1
            first.setdefault(str(reason), sample.problem.where)
            continue
        usable.append(sample)
        if limit is not None and any(len(transcript.tokens) > limit for reply in replies for transcript in reply):
            dataset.truncated += 1
    dataset.dropped = reasons.total()
    dataset.samples = usable
    why = "; ".join(f"{count} because {reason} (first: {first[reason]})" for reason, count in reasons.items())
    if not dataset:
        raise InputError(f"No row is left to train on. Dropped {why}.")
    if dataset.dropped:
        logger.warning("Dropped %d of %d rows: %s.", dataset.dropped, len(samples), why)
    if dataset.truncated:
        logger.warning("Cut %d of %d rows to %d tokens.", dataset.truncated, len(samples), limit)
    return dataset


def _transcribe(sample: Sample, reply: Turns, transcriber: Transcriber, all_tokens: bool) -> list[Transcript]:
    transcripts = transcriber(sample, reply)
    limit = transcriber.encoder.data.max_prompt_tokens
    if limit is not None and transcripts[0].mask.index(True) > limit:
        raise Unusable("the prompt is longer than data.max_prompt_tokens")
    if all_tokens:
        whole = transcripts[-1]
        mask = [index > 0 for index in range(len(whole.tokens))]
        for _, start, stop in whole.images:
            mask[start:stop] = [False] * (stop - start)
        return [Transcript(whole.tokens, mask, whole.images)]
    return transcripts


def _cut(sample: Sample, transcripts: list[Transcript], limit: int | None) -> list[Experience]:
    """The transcripts as experiences of at most `limit` tokens. A cut within an image moves to before it."""
    rows = []
    for transcript in transcripts:
        end = min(len(transcript.tokens), limit or len(transcript.tokens))
        end = next((span.start for span in transcript.images if span.start < end < span.stop), end)
        if any(transcript.mask[:end]):
            row = Experience(
                np.array(transcript.tokens[:end]),
                np.array(transcript.mask[:end]),
                group=sample.problem.index,
                finish_reason="stop" if end == len(transcript.tokens) else "length",
                problem=sample.problem,
                temperature=1.0,
                images=[span for span in transcript.images if span.stop <= end],
            )
            rows.append(row)
    if not rows:
        raise Unusable(f"the limit of {limit} tokens cuts off the whole reply: raise data.max_tokens if you can")
    return rows


def _group(replies: list[list[Experience]]) -> list[Experience]:
    """The rows of an example's one reply, or of a pair's two."""
    for rows in replies:
        for row in rows[:-1]:
            row.continued = True
    if len(replies) == 1:
        return replies[0]
    chosen, rejected = ([(row.tokens.tolist(), row.images) for row in rows] for rows in replies)
    if chosen == rejected:
        extent = " up to the limit" if replies[0][-1].truncated else ""
        raise Unusable(f"the chosen and the rejected reply are the same{extent}")
    return [row for rows in replies for row in rows]
