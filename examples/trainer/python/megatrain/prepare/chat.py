"""Renders a chat with a template, into samples in which each answer follows the prompt that generation would send.

Most chats are one sample. But a template may write an earlier answer otherwise than the model wrote it: without its
reasoning, without the empty block that its prompt ended with, or before the tools. Such an answer is only context in
the sample of the whole chat, and is trained on in another sample, which ends with it.
"""

import re
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby
from typing import Any

from . import limits
from .answers import AnswerFinder
from .dialect import Dialect
from .images.marks import as_literal
from .images.placing import images_of
from .images.reader import PictureReader
from .messages import Json
from .records import Chat
from .report import Note, RecordError, excerpt
from .sample import Sample, SampleWriter, require_context
from .template import WAY_OUT, Template
from .thinking import SWITCH_NAMES, lifted
from .tokenizer import AS_TEXT, Rendered, Tokenizer, any_of


class ChatRenderer:
    """Renders chats with one template. `dialect` learns the template's ways, and `sample` writes each sample."""

    def __init__(self, tokenizer: Tokenizer, template: Template, real_markers: bool, pictures: PictureReader) -> None:
        """Raises if the template can render no chat.

        With `real_markers`, a message that spells a marker gets that marker's token.
        """
        self._template = template
        self._dialect = Dialect(template, tokenizer)
        self._finder = AnswerFinder(self._dialect)
        self._real_markers = real_markers
        self._pictures = pictures
        self.markers = any_of(self._dialect.turn_markers)
        self.stops: set[str] = set()
        """The markers that have ended an answer so far, and on which generation must stop."""
        self.all_stops = self._dialect.stops
        """The markers on which any answer may end."""

    def render(self, chat: Chat, note: Note) -> list[Rendered]:
        """Returns the chat's samples, in order. Each answer is trained on in exactly one of them.

        The samples are written from the last to the first: each takes as many of the remaining answers as it can.
        """
        chat = self._checked(chat, note)
        samples: list[Rendered] = []
        characters = 0
        while True:
            reasons, answers = self._last_answers_of_one_mode(chat)
            writer = self._writer(replace(chat, answers=answers), reasons, _silent if characters else note)
            sample = writer.write(may_defer=True)
            if sample.spans:
                samples.append(self._finished(sample, chat))
            deferred = chat.answers[: -len(answers)] + sample.deferred
            if not deferred:
                break
            characters += len(sample.text)
            if characters > limits.RECORD_CHARS:
                raise RecordError(f"the samples of its answers have more than {limits.RECORD_CHARS:,} characters")
            chat = replace(chat, turns=chat.turns[: deferred[-1] + 1], answers=deferred)
        if len(samples) > 1:
            note("a chat takes several samples, and so more time, since the chat template rewrites its earlier answers")
        return samples[::-1]

    def render_pair(self, sides: list[Chat], note: Note) -> list[Rendered]:
        """Returns one sample for each side. Both get the same prompt, which asks for reasoning if either
        side has some.
        """
        sides = [self._checked(replace(side, turns=side.turns[: side.answers[-1] + 1]), note) for side in sides]
        reasons = any(lifted(side.turns[index]).reasoning for side in sides for index in side.answers)
        return [self._finished(self._writer(side, reasons, note).write(may_defer=False), side) for side in sides]

    def render_prompt(self, chat: Chat, note: Note) -> Rendered:
        """Returns the text after which the model writes the chat's next answer. The chat has no answers to train on."""
        chat, messages = self._guarded(self._checked(chat, note), chat.arguments, note)
        text = require_context(
            chat, messages, lambda tools: self._dialect.chats.apply(messages, tools, True, chat.arguments)
        )
        self._require_images(text, chat)
        return Rendered(text.replace(AS_TEXT, "") if self._real_markers else text, framed=False)

    def _last_answers_of_one_mode(self, chat: Chat) -> tuple[bool, list[int]]:
        """Returns whether the answers to the last question have reasoning, and the answers that can share a sample with
        them.

        Those are the last answers for which the template gets the same arguments.
        """
        if not self._dialect.switch:
            return False, chat.answers
        questions = [index for index, turn in enumerate(chat.turns) if turn.role == "user"]
        rounds = [list(run) for _, run in groupby(chat.answers, key=partial(bisect_left, questions))]
        reasons = [any(lifted(chat.turns[index]).reasoning for index in answers) for answers in rounds]
        first = len(rounds) - 1
        while first and self._arguments(chat, reasons[first - 1]) == self._arguments(chat, reasons[-1]):
            first -= 1
        return reasons[-1], [index for answers in rounds[first:] for index in answers]

    def _checked(self, chat: Chat, note: Note) -> Chat:
        """Refuses what the template would silently drop, and returns the chat without any reasoning that the user has
        switched off.
        """
        for name, value in chat.arguments.items():
            is_content = isinstance(value, str | list | dict) and value and name not in SWITCH_NAMES
            if is_content and not self._template.reads(name):
                raise RecordError(
                    f"it gives the chat template {excerpt(name)}, which that does not take; "
                    f"--ignore-field {name} reads the record without it"
                )
        if images_of(chat) and not self._writes_images:
            mark = self._pictures.processor.mark
            note(f"the chat template has no place for images, so each stands in its message's text as {mark}")
        answers = [chat.turns[index] for index in chat.answers]
        if not self._dialect.knows_reasoning and (lost := [turn for turn in answers if turn.reasoning]):
            raise RecordError(
                f"the chat template has no place for the `{lost[0].reasoning_key}` of {lost[0]}; "
                f"--ignore-field {lost[0].reasoning_key} trains on the answers alone, or {WAY_OUT}"
            )
        if not self._is_switched_off(chat):
            return chat
        if any(lifted(turn).reasoning for turn in answers):
            note("an answer's reasoning is left out, as the chat template's arguments switch thinking off")
        return replace(chat, turns=[replace(lifted(turn), reasoning="") for turn in chat.turns])

    @cached_property
    def _writes_images(self) -> bool:
        processor = self._pictures.processor
        return self._template.learn_images(processor.placeholder, processor.mark)

    def _require_images(self, text: str, chat: Chat) -> None:
        if (count := len(images_of(chat))) and text.count(self._pictures.processor.placeholder) != count:
            raise RecordError(f"the chat template leaves out an image, or writes one twice; {WAY_OUT}")

    def _is_switched_off(self, chat: Chat) -> bool:
        """Whether the user's arguments to the template turn thinking off for this chat."""
        switch = self._dialect.switch
        given = self._template.defaults | chat.arguments
        if not switch or switch.name not in given or given[switch.name] != switch.off[switch.name]:
            return False
        # A system message may overrule the argument, as SmolLM3's `/think` does.
        return not any(turn.role == "system" and re.search(r"(?<!<)/think\b", turn.content) for turn in chat.turns)

    def _arguments(self, chat: Chat, reasons: bool) -> Json:
        """Returns the template's arguments for answers that reason, or do not.

        If the user has not set the thinking switch, it is set only where the default prompt could not lead to such an
        answer.
        """
        switch = self._dialect.switch
        if not switch or switch.name in self._template.defaults | chat.arguments:
            return chat.arguments
        if reasons and switch.is_off_by_default:
            return chat.arguments | switch.on
        if not reasons and switch.default_opens_reasoning:
            return chat.arguments | switch.off
        return chat.arguments

    def _writer(self, chat: Chat, reasons: bool, note: Note) -> SampleWriter:
        """Returns the writer of one sample."""
        chat, messages = self._guarded(chat, self._arguments(chat, reasons), note)
        return SampleWriter(chat, messages, self._dialect, self._finder, note)

    def _guarded(self, chat: Chat, arguments: Json, note: Note) -> tuple[Chat, list[Json]]:
        """Returns the chat with these `arguments`, and its messages as the template takes them.

        Markers that the chat's own texts spell are guarded in both, so that they stay text.
        """

        def guard(match: re.Match[str]) -> str:
            if not self._real_markers:
                note(f"a message spells the marker {match[0]}, which stays text; --real-markers makes it the token")
            return match[0][0] + AS_TEXT + match[0][1:]

        # From here on, every marker in a rendering is the template's own.
        content = [self._dialect.messages(chat.turns), chat.tools, arguments]
        if images_of(chat):
            content = _map_texts(content, partial(as_literal, tokens=self._pictures.tokens))
        messages, tools, arguments = _map_texts(content, lambda text: self.markers.sub(guard, text))
        return replace(chat, tools=tools, arguments=arguments), messages

    def _finished(self, sample: Sample, chat: Chat) -> Rendered:
        """Notes the markers that end the sample's answers. With `real_markers`, it also takes the guards out again."""
        text, spans = sample.text, sample.spans
        self._require_images(text, chat)
        self.stops.update(stop for stop in self._dialect.stops for _, end in spans if text.endswith(stop, 0, end))
        if self._real_markers:
            marks = [match.start() for match in re.finditer(AS_TEXT, text)]
            spans = [(_without(marks, start), _without(marks, end)) for start, end in spans]
            text = text.replace(AS_TEXT, "")
        return Rendered(text, spans, framed=False)


def _silent(cause: str) -> None:
    """Drops a note. A chat's further samples use it, because their messages were counted with the first."""


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Returns a JSON value with `change` applied to each string in it, keys included."""
    if isinstance(value, dict):
        return {_map_texts(key, change): _map_texts(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _without(marks: list[int], position: int) -> int:
    """Returns where `position` lies once the guards that begin at `marks` are removed."""
    return position - len(AS_TEXT) * bisect_left(marks, position)
