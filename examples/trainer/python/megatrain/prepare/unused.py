"""What becomes of the fields that a record's kind does not read.

A field that is only a note, such as an id or a score, is named in a warning. One that another trainer would act on is
refused, since training without it would give another result than the data's author meant.
"""

from collections.abc import Mapping
from typing import Any

from .report import Note, RecordError, excerpt
from .schema import LOSS_MASKS, PACKING, Match, fold
from .values import parsed

_MEDIA = {
    "image": "images belong in the `images` of a record that has a question, or in the parts of a message's content",
    "image_url": "nothing is fetched, and `images` must give paths",
    "rejected_image": "the two sides of a pair must have the same images",
    **dict.fromkeys(("video", "video_url", "rejected_video"), "video is not supported"),
    **dict.fromkeys(("audio", "audio_url", "rejected_audio"), "audio is not supported"),
}
_WEIGHTS = ("weight", "sample_weight", "loss_weight", "loss_scale", "loss_mask")
_PROMPT_PARTS = ("instruction", "question", "query", "prompt", "input", "context")
_CHAT_PARTS = ("history", "system", "system_prompt", "tools", "functions")
_TOKEN_FIELDS = {*LOSS_MASKS, *(name for names in PACKING.values() for name in names)}
_NOT_SUPPORTED = {
    "shift_labels": "labels that are shifted are not read",
    **dict.fromkeys(("ref_chosen_logps", "ref_rejected_logps"), "the reference is always the starting model"),
    **dict.fromkeys(("rejected_tools", "rejected_system"), "the two sides of a pair must have one prompt"),
    **dict.fromkeys(("positive_messages", "negative_messages"), "embeddings and rerankers are not trained"),
}
_NOT_SUPPORTED_IN_MESSAGES = {
    **dict.fromkeys(
        ("train_detail", "train_details", "training_detail", "training_details", "reasoning_train_detail"),
        "an answer is trained on whole or not at all",
    ),
    "tool_responses": "each result must be a message of the role `tool`",
}


class NothingToLearn(Exception):  # noqa: N818
    """Raised for a valid record that has no target. The record is dropped and counted."""


def _refusal(key: str, cause: str) -> RecordError:
    return RecordError(f"it has {key!r}, but {cause}; --ignore-field {key} reads the record without it")


def refuse_media(fields: Mapping[str, Any]) -> None:
    """Refuses video and audio, and images that stand where they are not read.

    An answer about something that the model is not shown would teach it to make things up.
    """
    for key, value in fields.items():
        if (cause := _MEDIA.get(fold(key).removesuffix("s"))) and value not in (None, "", []):
            raise _refusal(key, cause)


def refuse_in_message(keys: Mapping[str, Any]) -> None:
    """Raises for a key of a message that bears on the result and cannot be followed."""
    refuse_media(keys)
    for key, value in keys.items():
        if key in _NOT_SUPPORTED_IN_MESSAGES and value not in ("", []):
            raise _refusal(key, _NOT_SUPPORTED_IN_MESSAGES[key])
    if fold(keys.get("channel")) == "analysis":
        raise _refusal("channel", "reasoning must be the `thinking` of the answer that it leads to")


def account_for_unused(match: Match, note: Note) -> None:
    """Refuses the record if one of its unused fields bears on the result, and otherwise names them in a warning."""
    if match.kind != "text":
        refuse_media(match.unused)
    notes = []
    for key, value in match.unused.items():
        if _asks_for_nothing(match.kind, key, value):
            continue
        if cause := _why_refused(match, fold(key), value):
            raise _refusal(key, cause)
        notes.append(key)
    if notes:
        note(f"fields that are not used: {', '.join(map(excerpt, sorted(notes)[:12]))}")


def _asks_for_nothing(kind: str, key: str, value: Any) -> bool:
    """Whether a field says to train on the record as usual. Raises if it says not to train on it at all."""
    name = fold(key)
    is_verdict = kind != "text" and name in ("label", "kto_tag")
    if not is_verdict and name not in _WEIGHTS:
        return False
    spelling = fold(value)
    if not is_verdict:
        if spelling in ("0", "0.0", "false"):
            raise NothingToLearn(f"its `{key}` is 0; --ignore-field {key} trains on it")
        return spelling in ("1", "1.0", "true")
    # KTO's data marks each answer as good or bad.
    if spelling == "false":
        raise NothingToLearn(f"its `{key}` marks a rejected answer; --ignore-field {key} trains on it")
    # Beside an instruction, a number is a class, whose name is the answer.
    if spelling in ("0", "0.0") and kind not in ("alpaca", "question-answer"):
        raise RecordError(
            f"its `{key}` is 0, which may mark a rejected answer or a class; write false for the first, "
            f"or pass --ignore-field {key}"
        )
    return spelling == "true"


def _why_refused(match: Match, name: str, value: Any) -> str | None:
    """Returns why an unused field makes the record unusable, or None if the field is only a note."""
    if name in _NOT_SUPPORTED:
        return _NOT_SUPPORTED[name]
    if name == "margin" and match.kind == "preference" and fold(value) not in ("0", "0.0"):
        return "DPO takes no margin"
    if name in _TOKEN_FIELDS and isinstance(parsed(value), list):
        if match.kind == "tokens":
            return "another of its fields means the same"
        # Where --kind passes over the tokens, it passes over what describes them.
        return None if "input_ids" in map(fold, match.unused) else "that is read only beside `input_ids`"
    if name in _WEIGHTS:
        return "all samples weigh the same"
    if match.kind == "tokens":
        return "a token's label belongs in `labels`" if name == "label" and isinstance(value, list) else None
    if match.kind == "text":
        return None
    # Beside a whole chat, a question or an instruction is what the chat was made of.
    is_chat = match.kind in ("messages", "sharegpt")
    if (name in _CHAT_PARTS or (name in _PROMPT_PARTS and not is_chat)) and not _is_copy(match, name, value):
        return f"a {match.kind} record has no place for it beside {', '.join(map(repr, match.keys.values()))}"
    return None


def _is_copy(match: Match, name: str, value: Any) -> bool:
    """Whether a field says nothing that the fields in use do not."""
    if value in match.values.values() or value == "[]":
        return True
    if not isinstance(value, str):
        return False
    question = match.values.get("instruction")
    if name == "prompt" and isinstance(question, str) and question.strip() in value:
        return True  # It is the question in some trainer's format.
    return any(value.strip() in text for text in _texts(list(match.values.values())))


def _texts(value: Any) -> list[str]:
    """Returns all strings within a JSON value."""
    if isinstance(value, dict | list):
        return [text for item in (value.values() if isinstance(value, dict) else value) for text in _texts(item)]
    return [value] if isinstance(value, str) else []
