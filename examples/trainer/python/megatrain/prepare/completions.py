"""Turns the tokens that a model has generated into text."""

from collections.abc import Sequence

from .tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"
CONTEXT_TOKENS = 8
"""So many tokens before a completion are enough to tell how its first one is spaced."""


def decode_completion(
    tokenizer: Tokenizer | None, before: Sequence[int], ids: Sequence[int], keeps_markers: bool = True
) -> str:
    """Returns the text that `ids` add to the tokens `before` them.

    SentencePiece drops the space at the start of a text, so a completion that goes on with a text cannot be decoded
    alone. Without a tokenizer, the tokens are bytes. Without `keeps_markers`, special tokens are left out.
    """
    if tokenizer is None:
        return bytes(min(id_, 0xFF) for id_ in ids).decode(errors="replace")  # No character has the byte 0xFF.
    context = list(before[-CONTEXT_TOKENS:])
    while (known := tokenizer.decode(context, keeps_markers)).startswith(_REPLACEMENT):
        del context[0]  # The context began within a character.
    whole = tokenizer.decode([*context, *ids], keeps_markers)
    return whole[len(known) :] if whole.startswith(known) else tokenizer.decode(ids, keeps_markers)


def decode_answer(tokenizer: Tokenizer | None, ids: Sequence[int]) -> str:
    """Returns the text of an answer as it belongs into a chat's messages: what follows its last special token.

    Some models write their reasoning between such tokens, which their templates refuse in a message.
    """
    special = [at for at, id_ in enumerate(ids) if tokenizer and tokenizer.added.get(id_) in tokenizer.special]
    return decode_completion(tokenizer, [], ids[special[-1] + 1 :] if special else ids)
