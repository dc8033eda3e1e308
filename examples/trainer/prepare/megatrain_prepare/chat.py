"""Renders a chat with the model's template, and finds the answers in the result.

The tokens are always those of the whole chat, rendered once. To find an answer, the chat is rendered again with a
placeholder for that answer alone: what the two renderings share at either end is not the answer. This needs no
{% generation %} tags, is not misled by a question that quotes its answer, and allows templates that treat the last
turn differently from earlier ones.
"""

import json
import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from . import limits
from .records import Chat, Message
from .report import PrepareError, RecordError, say
from .tokenizer import Rendered, Span, Tokenizer, load_pretrained

_PLACEHOLDER = "\ue000answer\ue001"
_WAY_OUT = "pass --chat-template with `plain`, a Jinja file, or a model whose template to use"
_PLAIN = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


def _chosen_template(choice: str, tokenizer: Tokenizer) -> str:
    if choice == "plain":
        return ("{{ bos_token }}" if tokenizer.prefix else "") + _PLAIN
    if Path(choice).is_file() or choice.endswith((".jinja", ".j2")):
        with open(choice, "rb") as file:
            content = file.read(limits.TEMPLATE_BYTES + 1)
        if len(content) > limits.TEMPLATE_BYTES:
            raise PrepareError(f"{choice} has more than {limits.TEMPLATE_BYTES:,} bytes, too many for a chat template")
        try:
            return re.sub("\r\n?", "\n", content.decode("utf-8-sig"))
        except UnicodeError:
            raise PrepareError(f"{choice} is not UTF-8 text") from None
    other = load_pretrained(choice)
    if not other.chat_template:
        raise PrepareError(f"{choice} has no chat template either")
    return str(other.get_chat_template())


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _holds(rendered: str, content: str) -> bool:
    """Templates may trim and respace content, and quote a tool's result as JSON."""
    return (
        content.strip() in rendered
        or json.dumps(content, ensure_ascii=False) in rendered
        or _squeezed(content) in _squeezed(rendered)
    )


class ChatRenderer:
    def __init__(self, tokenizer: Tokenizer, choice: str | None) -> None:
        self._tokenizer = tokenizer
        self._template = _chosen_template(choice, tokenizer) if choice else None
        self.has_template = bool(self._template or tokenizer.pretrained.chat_template)

    def _apply(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        try:
            text = self._tokenizer.pretrained.apply_chat_template(
                messages, tools=tools, chat_template=self._template, add_generation_prompt=prompt, tokenize=False
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise RecordError(f"the chat template fails on this chat: {error}") from error
        return str(text)

    @cached_property
    def _ending(self) -> re.Pattern[str]:
        """What the template writes after an answer, up to and including the token on which generation stops."""
        if not self.has_template:
            raise PrepareError(f"the data holds chats, but the model has no chat template; {_WAY_OUT}")
        probe = [{"role": "user", "content": "question"}, {"role": "assistant", "content": _PLACEHOLDER}]
        try:
            tail = self._apply(probe).partition(_PLACEHOLDER)[2]
        except RecordError as error:
            raise PrepareError(f"the chat template cannot be used ({error.__cause__}); {_WAY_OUT}") from error
        found = [marker for marker in self._tokenizer.markers if marker in tail]
        if not found:
            raise PrepareError(
                "the chat template does not end an answer with one of the tokenizer's special tokens, so the model "
                f"would not learn to stop; {_WAY_OUT}"
            )
        eos = self._tokenizer.eos_text
        marker = min(found, key=lambda text: (tail.index(text), -len(text)))
        if marker != eos:
            say(f"warning: answers end with {marker}, but the tokenizer's EOS is {eos}; stop generation on {marker}")
        closing = tail[: tail.index(marker)].strip()
        return re.compile(rf"\s*{re.escape(closing)}\s*{re.escape(marker)}")

    def render(self, chat: Chat, note: Callable[[str], None]) -> Rendered:
        ending = self._ending
        text = self._apply(chat.messages, chat.tools)
        for number, message in enumerate(chat.messages, 1):
            if message["role"] != "assistant" and not _holds(text, message["content"]):
                raise RecordError(f"the chat template leaves out message {number} ({message['role']}); {_WAY_OUT}")
        if chat.tools and text == self._apply(chat.messages):
            raise RecordError(f"the chat template leaves out the `tools`; {_WAY_OUT}")

        spans = []
        for index in chat.answers:
            start, end = self._locate(chat, index, text)
            stop = ending.match(text, end)
            if stop is None:
                raise RecordError(f"the chat template puts no end marker after message {index + 1}; {_WAY_OUT}")
            _check_answer(chat.messages[index], text[start:end], note)
            # After "[/INST]", the model itself writes the space, even where that is a token of its own.
            spans.append((start - (text[start - 1 : start] == " "), stop.end()))
        return Rendered(text, spans, framed=False)

    def _locate(self, chat: Chat, index: int, text: str) -> Span:
        messages = list(chat.messages)
        kept = {key: value for key, value in messages[index].items() if key == "name"}
        messages[index] = {**kept, "role": "assistant", "content": _PLACEHOLDER}
        before, *rest = self._apply(messages, chat.tools).split(_PLACEHOLDER)
        if not text.startswith(before) and index > 0:
            # The answer changes its own opening, as reasoning does: it starts where generation would.
            prompt = self._apply(messages[:index], chat.tools, prompt=True)
            before = prompt if before.startswith(prompt) else before
        if len(rest) == 1 and text.startswith(before) and text[len(before) :].endswith(rest[0]):
            return len(before), len(text) - len(rest[0])
        raise RecordError(f"cannot tell where the chat template puts message {index + 1}; {_WAY_OUT}")


def _check_answer(message: Message, written: str, note: Callable[[str], None]) -> None:
    for call in message.get("tool_calls", ()):
        if call.get("function", call)["name"] not in written:
            raise RecordError(f"the chat template leaves out a tool call; {_WAY_OUT}")
    if not all(_holds(written, str(message.get(key, ""))) for key in ("content", "reasoning_content", "thinking")):
        note("the chat template leaves out part of an answer, such as the reasoning of an earlier turn")
