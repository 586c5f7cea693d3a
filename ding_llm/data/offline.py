"""Supervised examples and preference pairs as experiences."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from ding_llm._core.log import logger
from ding_llm.errors import InputError

from .chat.transcript import Transcriber, Transcript
from .chat.turns import Unusable
from .experience import Experience
from .layouts import Sample


class OfflineDataset(list[list[Experience]]):
    """One group of experiences for each usable row. A pair's group is its chosen row, then its rejected one."""

    dropped = 0
    truncated = 0
    held_out = 0
    samples: Sequence[Sample] = ()
    """What each group was made from."""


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
            transcripts = _transcribe(sample, transcriber, all_tokens)
            dataset.append(_cut(sample, transcripts, limit))
        except Unusable as reason:
            reasons[str(reason)] += 1
            first.setdefault(str(reason), sample.problem.where)
            continue
        usable.append(sample)
        if limit is not None and any(len(transcript.tokens) > limit for transcript in transcripts):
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


def _transcribe(sample: Sample, transcriber: Transcriber, all_tokens: bool) -> list[Transcript]:
    transcripts = [transcript for reply in sample.replies for transcript in transcriber(sample, reply)]
    if len(transcripts) > len(sample.replies) > 1:
        raise Unusable("the template rewrites earlier turns, so a reply is not one row: set data.train_on=last_reply")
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
    if len(rows) < len(sample.replies):
        raise Unusable(f"the limit of {limit} tokens cuts off the whole reply: raise data.max_tokens if you can")
    if len(sample.replies) > 1 and np.array_equal(rows[0].tokens, rows[1].tokens) and rows[0].images == rows[1].images:
        extent = " up to the limit" if rows[0].truncated else ""
        raise Unusable(f"the chosen and the rejected reply are the same{extent}")
    return rows
