"""Reads records that are tokenized already, in the layouts that the trainers of transformers, TRL and verl take.

The GPU waits for this code in `Trainer.step`, so the usual record passes through no loop of Python over its tokens.
"""

from bisect import bisect_left
from itertools import accumulate, compress, count, pairwise, repeat
from operator import and_, ne

from .report import RecordError, excerpt
from .schema import LOSS_MASKS, Match
from .tokenizer import Encoded

_IGNORED = -100


def _numbers(match: Match, name: str) -> list[int]:
    numbers = match.entries(name)
    if set(map(type, numbers)) <= {int}:
        return numbers
    if wrong := [number for number in numbers if not isinstance(number, int | float) or number % 1 != 0]:
        raise RecordError(f"`{match.key(name)}` must hold whole numbers, not {excerpt(wrong[0])}")
    return [int(number) for number in numbers]


def _per_token(match: Match, name: str, default: list[int]) -> list[int]:
    """Returns a field that has one number for each token, or `default` if it is absent. `default` has
    the right length.
    """
    if name not in match.values:
        return default
    numbers = _numbers(match, name)
    if len(numbers) != len(default):
        raise RecordError(
            f"`{match.key(name)}` has {len(numbers):,} entries, and `{match.key('input_ids')}` {len(default):,}"
        )
    return numbers


def read_tokens(match: Match, vocabulary: int) -> list[Encoded]:
    """Returns the record's sample, or all samples that are packed in it.

    Padding, which `attention_mask` hides, is removed.
    """
    ids = _numbers(match, "input_ids")
    if ids and not 0 <= min(ids) <= max(ids) < vocabulary:
        outside = next(id_ for id_ in ids if not 0 <= id_ < vocabulary)
        raise RecordError(f"its token {outside} is outside the tokenizer's vocabulary of {vocabulary:,}")
    if len(match.values) == 1 and len(ids) > 1:  # No other field masks or divides the tokens.
        return [Encoded(ids, [True] * len(ids))]
    trained = _trained(match, ids)
    attended = _per_token(match, "attention_mask", [1] * len(ids))
    kept = list(compress(count(), attended))
    ids, trained = list(compress(ids, attended)), list(compress(trained, attended))
    samples = [
        Encoded(ids[start:end], trained[start:end]) for start, end in pairwise(_boundaries(match, attended, kept))
    ]
    # Nothing comes before a sample's first token, so it is never a target.
    return [sample for sample in samples if any((sample.mask or [])[1:])] or [Encoded([], [])]


def read_prompt_tokens(match: Match, vocabulary: int) -> list[int]:
    """Returns all the record's tokens but its padding, as one prompt."""
    ids = _numbers(match, "input_ids")
    kept = [id_ for id_, flag in zip(ids, _per_token(match, "attention_mask", [1] * len(ids)), strict=True) if flag]
    if outside := [id_ for id_ in kept if not 0 <= id_ < vocabulary]:
        raise RecordError(f"its token {outside[0]} is outside the model's vocabulary of {vocabulary:,}")
    return kept


def _trained(match: Match, ids: list[int]) -> list[bool]:
    """Returns whether each token is trained on, which takes the consent of the labels and of every mask."""
    labels = _per_token(match, "labels", ids)
    trained = list(map(ne, labels, repeat(_IGNORED)))
    if labels != ids and list(compress(labels, trained)) != list(compress(ids, trained)):
        raise RecordError(
            f"each of its `{match.key('labels')}` must be the token at the same place, not shifted, or {_IGNORED}"
        )
    for name in (name for name in LOSS_MASKS if name in match.values):
        mask = _per_token(match, name, ids)
        if not set(mask) <= {0, 1}:
            raise RecordError(f"`{match.key(name)}` must hold only 0 and 1, since all targets weigh the same")
        trained = list(map(and_, trained, map(bool, mask)))
    return trained


def _boundaries(match: Match, attended: list[int], kept: list[int]) -> list[int]:
    """Returns where each sample begins among the `kept` tokens, and where the last one ends."""
    bounds = {0, len(kept)}
    # Axolotl and LLaMA-Factory number the samples in the attention mask.
    for numbers in (attended, _per_token(match, "sequence_ids", attended)):
        if len(set(numbers)) > 1:
            of_kept = list(compress(numbers, attended))
            bounds.update(compress(count(1), map(ne, of_kept, of_kept[1:])))

    for name in ("seq_lengths", "cu_seqlens"):
        if name not in match.values:
            continue
        numbers = _numbers(match, name)
        ends = list(accumulate(numbers)) if name == "seq_lengths" else numbers
        fits = sorted([0, *ends, len(attended)]) == [0, *ends, len(attended)]
        if not fits or (name == "seq_lengths" and sum(numbers) not in (len(kept), len(attended))):
            raise RecordError(f"its `{match.key(name)}` do not divide its {len(attended):,} tokens into samples")
        # Lengths that add up to the real tokens leave the padding out.
        counts_padding = max(ends, default=0) != len(kept)
        bounds.update(bisect_left(kept, end) if counts_padding else end for end in ends)

    if "position_ids" in match.values:
        given = _per_token(match, "position_ids", attended)
        positions = [given[at] for at in kept]
        bounds.update(index for index, position in enumerate(positions) if position == 0)
        if any(positions[start:end] != list(range(end - start)) for start, end in pairwise(sorted(bounds))):
            key = match.key("position_ids")
            raise RecordError(f"its `{key}` must count from 0 in each sample; --ignore-field {key} makes them do so")
    return sorted(bounds)
