"""The chat template in use: the model's, or the one that --chat-template names."""

import datetime
import re
from pathlib import Path
from typing import Any

from . import limits
from .loading import load
from .messages import Json
from .report import PrepareError, RecordError
from .tokenizer import Tokenizer

WAY_OUT = "pass --chat-template with `plain`, a Jinja file, or a model whose template to use"
DEFAULT_DATE = datetime.date(2026, 1, 1)
"""What a template is told when it asks for today's, so that a run gets the same tokens when it is resumed."""
# Versions of transformers differ in what they do to messages on the way, and recent ones pass on no function.
_PROLOGUE = (
    "{% set messages = given_messages %}{% macro strftime_now(layout) %}{% set date = namespace(text=layout) %}"
    "{% for code, value in given_today.items() %}{% set date.text = date.text.replace(code, value) %}{% endfor %}"
    "{{ date.text }}{% endmacro %}\n"
)
_PLAIN = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


def _chosen(choice: str, tokenizer: Tokenizer) -> Any:
    if choice == "plain":
        return ("{{ bos_token }}" if tokenizer.prefix else "") + _PLAIN
    if Path(choice).is_file() or choice.endswith((".jinja", ".j2")):
        with open(choice, "rb") as file:
            content = file.read(limits.TEMPLATE_BYTES + 1)
        if len(content) > limits.TEMPLATE_BYTES:
            raise PrepareError(f"{choice} has more than {limits.TEMPLATE_BYTES:,} bytes, too many for a chat template")
        try:
            template = re.sub("\r\n?", "\n", content.decode("utf-8-sig"))
        except UnicodeError:
            raise PrepareError(f"{choice} is not UTF-8 text") from None
    else:
        template = load(choice)[0].chat_template
    if not template:
        raise PrepareError(f"{choice} holds no chat template")
    return template


class Template:
    def __init__(self, tokenizer: Tokenizer, choice: str | None, date: datetime.date | None) -> None:
        self._pretrained = tokenizer.pretrained
        if choice:
            self._pretrained.chat_template = _chosen(choice, tokenizer)
        source = self._pretrained.chat_template or {}
        self.sources: dict[str, str] = {"default": source} if isinstance(source, str) else source
        """By name. A model may have one for chats with tools."""
        self.text = "".join(self.sources.values())
        self.uses_default_date = date is None and "strftime_now" in self.text
        self._today = {code: (date or DEFAULT_DATE).strftime(code) for code in re.findall(r"%-?[A-Za-z]", self.text)}

    def apply(self, messages: list[Json], tools: list[Any] | None = None, prompt: bool = False) -> str:
        try:
            text = self._pretrained.apply_chat_template(
                [{"role": "user", "content": ""}],
                tools=tools,
                chat_template=_PROLOGUE + self._pretrained.get_chat_template(tools=tools),
                add_generation_prompt=prompt,
                tokenize=False,
                given_messages=messages,
                given_today=self._today,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise RecordError(f"the chat template fails on this chat: {error}") from error
        return str(text)

    def attempt(self, messages: list[Json], tools: list[Any] | None = None, prompt: bool = False) -> str:
        """Empty if the template refuses the chat."""
        try:
            return self.apply(messages, tools, prompt)
        except RecordError:
            return ""
