"""The names that records use for their fields, and the kinds of record that those fields make."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .report import RecordError
from .values import as_list, as_text, parsed

_HINT = (
    "Records need `text`, `prompt` and `completion`, `instruction` and `output`, `conversations` or `messages`; "
    "name other fields with --field, as in --field text=body"
)
_PROMPT_HINT = (
    "Records need a `prompt`, `messages`, `input_ids`, an `instruction` or a `question`; "
    "name another field with --field, as in --field prompt=body"
)


@dataclass(frozen=True)
class Kind:
    """One layout of records. It maps each field to the names that the field goes by, with the preferred name first."""

    name: str
    required: Mapping[str, tuple[str, ...]]
    optional: Mapping[str, tuple[str, ...]] = field(default_factory=dict)


CALLS = ("tool_call", "tool_calls", "function_call", "tool_use")
"""The names for a tool call, whether as a role or as the type of a part."""
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai", *CALLS), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "observations", "ipython"), "tool"),
    **dict.fromkeys(("tool_response", "tool_result", "tool_output", "function_response"), "tool"),
}
TEMPLATE_ARGUMENTS = ("enable_thinking", "reasoning_effort")
"""These arguments of a template may be fields of their own, as in verl's data, outside `chat_template_kwargs`."""
LOSS_MASKS = (
    *("completion_mask", "assistant_masks", "assistant_mask", "assistant_tokens_mask", "response_mask"),
    *("loss_mask", "loss_masks", "label_mask", "labels_mask", "target_mask", "train_mask", "action_mask"),
    *("loss_weight", "loss_weights", "loss_scale"),
)
PACKING = {
    "seq_lengths": ("seq_lengths", "seq_lens", "sequence_lengths"),
    "cu_seqlens": ("cu_seqlens", "cu_seq_lens", "seq_start_id"),
    "sequence_ids": ("sequence_ids", "document_ids", "segment_ids", "seq_idx"),
    "position_ids": ("position_ids",),
}
"""The fields that tell where each sample of a packed record begins."""

_CHAT = {
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "chat_template_kwargs": ("chat_template_kwargs", "template_kwargs"),
    **{name: (name,) for name in TEMPLATE_ARGUMENTS},
}
_ANSWER = ("output", "response", "answer", "completion")
_MESSAGES = ("messages", "conversations", "conversation")
_PAIR_PROMPT = {
    "messages": _MESSAGES,
    "prompt": ("prompt", "instruction", "question", "query", "input"),
    "input": ("input", "context"),
    "history": ("history",),
    **_CHAT,
}
_CHOSEN = ("chosen", "chosen_response", "chosen_messages", "preferred_output")
_REJECTED = ("rejected_messages", "rejected_response", "non_preferred_output")

# The first layout that fits wins. Many data sets carry a flattened `text` beside the fields that it was made of, and
# tokens beside both.
_LAYOUTS = (
    # ms-swift adds the rejected side to an ordinary record, whose own answer is the chosen one.
    Kind("preference", {"chosen": (*_CHOSEN, *_MESSAGES, *_ANSWER), "rejected": _REJECTED}, _PAIR_PROMPT),
    Kind(
        "tokens",
        {"input_ids": ("input_ids",)},
        {"labels": ("labels", "label_ids"), **{name: (name,) for name in ("attention_mask", *LOSS_MASKS)}, **PACKING},
    ),
    Kind("messages", {"messages": ("messages",)}, _CHAT),
    Kind("sharegpt", {"conversations": ("conversations", "conversation")}, _CHAT),
    Kind(
        "alpaca",
        {"instruction": ("instruction",), "output": _ANSWER},
        {"input": ("input", "context"), "history": ("history",), **_CHAT},
    ),
    Kind("prompt-completion", {"prompt": ("prompt",), "completion": ("completion",)}, _CHAT),
    Kind(
        "question-answer",
        {"instruction": ("question", "query", "prompt", "input"), "output": _ANSWER},
        {"input": ("context", "input"), "history": ("history",), **_CHAT},
    ),
    Kind("preference", {"chosen": _CHOSEN, "rejected": ("rejected",)}, _PAIR_PROMPT),
    Kind("text", {"text": ("text",)}),
)
_QUESTION_PARTS = {"input": ("input", "context"), "history": ("history",), **_CHAT}
# These are the same kinds without their answers, for generating.
_PROMPT_LAYOUTS = (
    Kind("tokens", {"input_ids": ("input_ids",)}, {"attention_mask": ("attention_mask",)}),
    Kind("messages", {"messages": ("messages",)}, _CHAT),
    Kind("sharegpt", {"conversations": ("conversations", "conversation")}, _CHAT),
    Kind("prompt-completion", {"prompt": ("prompt",)}, _CHAT),
    Kind("alpaca", {"instruction": ("instruction",)}, _QUESTION_PARTS),
    Kind("question-answer", {"instruction": ("question", "query", "problem", "input")}, _QUESTION_PARTS),
    Kind("text", {"text": ("text",)}),
)
KINDS = tuple({kind.name: kind for kind in _LAYOUTS}.values())
_FIELDS_OF_ANY_KIND = {"label", "images"}
FIELDS = sorted({name for kind in KINDS for name in (*kind.required, *kind.optional)} | _FIELDS_OF_ANY_KIND)


def fold(name: object) -> str:
    """Returns the one spelling that `System Prompt`, `system-prompt` and `system_prompt` share."""
    return "_".join(str(name).casefold().replace("-", " ").split())


def role_of(message: Mapping[str, Any]) -> str | None:
    """Returns "system", "user", "assistant" or "tool", or None if the message names no known role."""
    given = (value for key, value in message.items() if fold(key) in ("role", "from") and value is not None)
    return ROLES.get(fold(next(given, None)))


def is_conversation(value: Any) -> bool:
    """Whether a value is a bare list of messages."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and any(fold(key) in ("role", "from") for key in first)


@dataclass(frozen=True)
class Match:
    """A record, with its fields under the names that its kind gives them."""

    kind: str
    values: dict[str, Any]
    keys: dict[str, str]
    """What the file calls each of the values. Messages to the user name these."""
    aliases: dict[str, str]
    """Which of its known names each value came under, after --field has renamed it."""
    unused: dict[str, Any]
    ignored: set[str]
    """The names that --ignore-field gives. They are not read in the record's messages either."""

    def key(self, name: str) -> str:
        return self.keys.get(name, name)

    def text(self, name: str) -> str:
        return as_text(self.values.get(name, ""), self.key(name))

    def entries(self, name: str) -> list[Any]:
        return as_list(self.values.get(name, []), self.key(name))


class Schema:
    """Recognises records by the names of their fields, as --kind, --field and --ignore-field direct it."""

    def __init__(
        self,
        kind: str | None = None,
        fields: Mapping[str, str] | None = None,
        ignored: Iterable[str] = (),
        reads_prompts: bool = False,
    ) -> None:
        """`fields` maps a field to the name that the data gives it. Only kinds that have them all are tried."""
        layouts = _PROMPT_LAYOUTS if reads_prompts else _LAYOUTS
        self.hint = _PROMPT_HINT if reads_prompts else _HINT
        """Tells the user which fields a record needs."""
        self._kind = kind
        self._fields = fields = fields or {}
        self._names = {
            name for each in layouts for names in {**each.required, **each.optional}.values() for name in names
        }
        self._renames = {fold(name): target for target, name in fields.items()}
        self._ignored = set(map(fold, ignored))
        self._kinds = [
            candidate
            for candidate in layouts
            if kind in (None, candidate.name)
            and set(fields) <= {*candidate.required, *candidate.optional, *_FIELDS_OF_ANY_KIND}
        ]

    def for_prompts(self) -> "Schema":
        """Returns the schema that reads the same records without their answers, which they need not have."""
        known = {name for kind in _PROMPT_LAYOUTS for name in (*kind.required, *kind.optional, "images")}
        fields = {target: name for target, name in self._fields.items() if target in known}
        kind = self._kind if any(kind.name == self._kind for kind in _PROMPT_LAYOUTS) else None
        return Schema(kind, fields, self._ignored, reads_prompts=True)

    def _canonical(self, key: object) -> str:
        """Returns the name under which a key is read, or an empty one if the key is not to be read."""
        name = fold(key)
        if name in self._renames:
            return self._renames[name]
        return "" if name in self._renames.values() or name in self._ignored else name

    def is_known(self, key: str) -> bool:
        return self._canonical(key) in self._names

    def is_label(self, key: str) -> bool:
        """Whether a key says if the record's answer is desirable. LLaMA-Factory calls it `kto_tag`."""
        return self._canonical(key) in ("label", "kto_tag")

    def is_images(self, key: str) -> bool:
        return self._canonical(key) in ("images", "image")

    def count_known(self, keys: Iterable[str]) -> int:
        """Returns how many of the keys would be read, or 0 if they make no kind of record."""
        names = {self._canonical(key) for key in keys}
        return next((len(chosen) for kind in self._kinds if (chosen := _choose(kind, names))), 0)

    def match(self, record: Mapping[str, Any]) -> Match:
        """Recognises a record by the first layout that fits.

        A null counts as absent, since tables give every record every column.
        """
        keys: dict[str, str] = {}
        for key, value in record.items():
            name = self._canonical(key)
            if value is not None and name in self._names and keys.setdefault(name, key) != key:
                raise RecordError(f"the fields {keys[name]!r} and {key!r} mean the same; remove one")
        for kind in self._kinds:
            if chosen := _choose(kind, keys):
                used = {target: keys[name] for target, name in chosen.items()}
                if {"chosen", "rejected"} <= set(keys) and _is_only_prompt(kind, record, used):
                    continue
                # A field that --field has displaced is left out on purpose.
                unused = {
                    key: value
                    for key, value in record.items()
                    if key not in used.values() and value not in (None, "", []) and self._canonical(key)
                }
                values = {target: record[key] for target, key in used.items()}
                return Match(kind.name, values, used, chosen, unused, self._ignored)
        sides = {"chosen", "rejected"} - set(keys)
        tried = {kind.name for kind in self._kinds}
        if sides and (tried == {"preference"} or ("preference" in tried and len(sides) == 1)):
            raise RecordError(f"it has no `{min(sides)}`, and a pair needs both `chosen` and `rejected`")
        found = [f"{key!r}{' (null)' if value is None else ''}" for key, value in record.items()]
        raise RecordError(f"no known kind of record has the fields {', '.join(found[:12]) or '(none)'}. {self.hint}")


def _is_only_prompt(kind: Kind, record: Mapping[str, Any], used: dict[str, str]) -> bool:
    """Whether the record's chat ends before the answer. Beside a pair's sides, it is then their prompt.

    A chat that ends with an answer is for fine-tuning, as in UltraFeedback, unless --kind asks for pairs.
    """
    if kind.name not in ("messages", "sharegpt"):
        return False
    messages = parsed(record[used[next(iter(kind.required))]])
    last = messages[-1] if isinstance(messages, list) and messages else None
    return isinstance(last, dict) and role_of(last) != "assistant"


def _choose(kind: Kind, present: Iterable[str]) -> dict[str, str]:
    """Returns the name that serves each field of `kind`. The result is empty if a required field is absent."""
    free = set(present)
    chosen = {}
    for target, names in (*kind.required.items(), *kind.optional.items()):
        if name := next((name for name in names if name in free), None):
            chosen[target] = name
            free.remove(name)
        elif target in kind.required:
            return {}
    return chosen
