"""The chat template in use: the model's, or the one that --chat-template names."""

import datetime
import json
import re
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any

from . import limits
from .images import marks
from .loading import load
from .messages import Json
from .report import PrepareError, RecordError, excerpt
from .tokenizer import Tokenizer
from .typescript_tools import declare_tools

WAY_OUT = "pass --chat-template with `plain`, a Jinja file, or a model whose template to use"
DEFAULT_DATE = datetime.date(2026, 1, 1)
"""A template that asks for today's date is given this one, so that a resumed run gets the same tokens."""
# Versions of transformers differ in what they do to messages on the way, and recent ones pass on no function.
_PROLOGUE = (
    "{% set messages = given_messages %}{% macro strftime_now(layout) %}{% set date = namespace(text=layout) %}"
    "{% for code, value in given_today.items() %}{% set date.text = date.text.replace(code, value) %}{% endfor %}"
    "{{ date.text }}{% endmacro %}\n"
)
_PLAIN = (
    "{% if tools %}Tools: {{ tools | tojson }}{{ '\\n\\n' }}{% endif %}"
    "{% for message in messages %}{{ message.role | capitalize }}: "
    "{% if message.reasoning_content %}<think>\n{{ message.reasoning_content | trim }}\n</think>\n\n{% endif %}"
    "{{ message.content }}{% for call in message.tool_calls or [] %}"
    "<tool_call>{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}</tool_call>"
    "{% endfor %}{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_OWN_NAMES = ("messages", "tools", "add_generation_prompt")
"""The variables that come from the chat itself, and that no argument may replace."""
_DECLARED_TOOLS = "tools_ts_str"
_PROBE = "Probe0"


def _chosen(choice: str, tokenizer: Tokenizer) -> Any:
    """Returns the template that --chat-template names: `plain`, a Jinja file, or another model."""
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
        template = load(choice).pretrained.chat_template
    if not template:
        raise PrepareError(f"{choice} holds no chat template")
    return template


def _literal(value: Any) -> str:
    """Returns a JSON value as Jinja spells it."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def _with_defaults(source: str, defaults: Json) -> str:
    """Returns the template with other defaults for its arguments.

    An export that has it then needs no argument to generate.
    """
    lines = (
        f"{{% if {name} is not defined %}}{{% set {name} = {_literal(value)} %}}{{% endif %}}\n"
        for name, value in sorted(defaults.items())
    )
    opening = "".join(lines)
    return opening + source.removeprefix(opening)


class ChatRenderer(ABC):
    """Turns a chat into text."""

    @abstractmethod
    def apply(
        self, messages: list[Json], tools: list[Any] | None = None, prompt: bool = False, arguments: Json | None = None
    ) -> str:
        """Returns the chat's text, and raises `RecordError` if the template refuses the chat."""

    def attempt(
        self, messages: list[Json], tools: list[Any] | None = None, prompt: bool = False, arguments: Json | None = None
    ) -> str:
        """Does what `apply` does, but returns an empty text if the template refuses the chat."""
        try:
            return self.apply(messages, tools, prompt, arguments)
        except RecordError:
            return ""


class Template(ChatRenderer):
    """A model's chat templates, of which most models have one. transformers renders them."""

    def __init__(self, tokenizer: Tokenizer, choice: str | None, date: datetime.date | None, defaults: Json) -> None:
        """`defaults` are the arguments of --template-kwargs. A chat's own arguments override them."""
        source = (_chosen(choice, tokenizer) if choice else tokenizer.pretrained.chat_template) or {}
        sources: dict[str, str] = {"default": source} if isinstance(source, str) else source
        self.text = "".join(sources.values())
        self._variables = set(re.findall(r"\b[A-Za-z_]\w*", self.text, re.ASCII)).difference(_OWN_NAMES)
        if unread := [name for name in defaults if not self.reads(name)]:
            raise PrepareError(f"--template-kwargs gives {excerpt(unread[0])}, which the chat template does not take")
        self.defaults = defaults
        self.sources = {name: _with_defaults(text, defaults) for name, text in sources.items()}
        """The templates' sources, by name. A model may have a second one for chats with tools."""
        self.encoder = None if sources else next(iter(sorted(Path(tokenizer.model).glob("encoding/encod*.py"))), None)
        """The Python file that writes the model's chats in place of a template, as DeepSeek V3.2's does."""
        self._pretrained = tokenizer.pretrained
        # Kimi's class changes the tools before it renders a chat, and so it will when the export is served.
        self._sorts_tools = "deep_sort_dict" in tokenizer.code
        self._declares_tools = _DECLARED_TOOLS in tokenizer.code
        self._today = {code: (date or DEFAULT_DATE).strftime(code) for code in re.findall(r"%-?[A-Za-z]", self.text)}
        self._image_in_text: str | None = None

    def reads(self, argument: str) -> bool:
        """Whether the template mentions a variable of this name."""
        return argument in self._variables

    def learn_images(self, placeholder: str, mark: str) -> bool:
        """Returns whether the template writes the `placeholder` for a part that is an image.

        One that does not gets the model's `mark` within the message's text from now on.
        """
        writes = self._probe(marks.as_parts(marks.IMAGE + _PROBE)).count(placeholder) == 1
        self._image_in_text = None if writes else mark
        return writes

    @cached_property
    def _takes_only_parts(self) -> bool:
        """Whether the template drops a content that is a plain text, as SmolVLM's first one does."""
        return _PROBE not in self._probe(_PROBE) and _PROBE in self._probe(marks.as_parts(_PROBE))

    def _probe(self, content: Any) -> str:
        try:
            return self._render([{"role": "user", "content": content}], None, True, None)
        except RecordError:
            return ""

    def _as_taken(self, message: Json) -> Json:
        """Returns a message with its content in the form that the template takes."""
        content = message.get("content")
        if not isinstance(content, str):
            return message
        if self._image_in_text is not None:
            content = marks.as_one_text(content, self._image_in_text)
        is_parts = marks.IMAGE in content or self._takes_only_parts
        return {**message, "content": marks.as_parts(content) if is_parts else content}

    def apply(
        self, messages: list[Json], tools: list[Any] | None = None, prompt: bool = False, arguments: Json | None = None
    ) -> str:
        """Renders a chat. With `prompt`, the text ends with the prompt for the next answer."""
        return self._render(list(map(self._as_taken, messages)), tools, prompt, arguments)

    def _render(self, messages: list[Json], tools: list[Any] | None, prompt: bool, arguments: Json | None) -> str:
        source = self.sources.get("tool_use" if tools and "tool_use" in self.sources else "default")
        if source is None:
            raise PrepareError(f"none of the model's chat templates is named `default`; {WAY_OUT}")
        if tools and self._sorts_tools:
            tools = json.loads(json.dumps(tools, sort_keys=True))
        if tools and self._declares_tools:
            arguments = (arguments or {}) | {_DECLARED_TOOLS: declare_tools(tools)}
        # Passed directly, an argument could be taken for one of apply_chat_template's own, such as `padding`.
        names = sorted(filter(self.reads, arguments or {}))
        assignments = "".join(f"{{% set {name} = given_arguments['{name}'] %}}" for name in names)
        try:
            text = self._pretrained.apply_chat_template(
                [{"role": "user", "content": ""}],
                tools=tools,
                chat_template=assignments + _PROLOGUE + source,
                add_generation_prompt=prompt,
                tokenize=False,
                given_messages=messages,
                given_arguments=arguments,
                given_today=self._today,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise RecordError(f"the chat template fails on this chat: {error}") from error
        return str(text)
