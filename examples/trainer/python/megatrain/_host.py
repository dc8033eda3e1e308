"""What the training code calls back while it works: the display of its progress, and the request to stop."""

import json
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._keywords import Metrics

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
"""The signals on which the command saves its run and ends."""


class Host:
    """The extension module calls the methods that binding/host.hpp describes.

    No exception crosses the training code. If one of those methods raises, the exception becomes `failure`, which stops
    the work as a signal would, and is raised once the work is safe.
    """

    def __init__(
        self,
        quiet: bool,
        on_step: "Callable[[Metrics], object] | None" = None,
        ask_rewards: Callable[[bytes], bytes] | None = None,
    ) -> None:
        self.ask_rewards = ask_rewards
        self.failure: BaseException | None = None
        self._quiet = quiet
        self._on_step = on_step
        self._signal = 0
        self._has_announced_stop = False
        self._has_begun_steps = False
        self._task = ""
        self._task_bar: Any = None
        self._step_bar: Any = None

    def write(self, lines: str, is_aside: bool) -> None:
        stream = sys.stderr if is_aside else sys.stdout
        if stream is None or (self._quiet and not lines.startswith("megatrain: warning:")):
            return
        encoding = getattr(stream, "encoding", None) or "utf-8"
        text = lines.encode(encoding, "backslashreplace").decode(encoding)
        bars = [bar for bar in (self._task_bar, self._step_bar) if bar is not None]
        with suppress(OSError):  # As in the command, a reader that has gone ends only the printing.
            for bar in bars:
                bar.clear()
            stream.write(text)
            stream.flush()
            for bar in bars:
                bar.refresh()

    def show_task(self, task: str, share: float) -> None:
        if task != self._task:
            self._close_task_bar()
            self._task = task
        self._announce_stop()
        if not task or self._quiet:
            return
        if self._task_bar is None:
            layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
            self._task_bar = _bar(desc=task, total=100, bar_format=layout, leave=False, delay=1)
        self._task_bar.update(int(100 * share) - self._task_bar.n)

    def begin_steps(self, taken: int, steps: int) -> None:
        self._has_begun_steps = True
        if not self._quiet:
            self._step_bar = _bar(desc="training", initial=taken, total=steps, unit="step")

    def report_step(self, line: str) -> None:
        metrics = json.loads(line)
        if self._step_bar is not None:
            self._step_bar.set_postfix(loss=metrics["loss"], refresh=False)
            self._step_bar.update()
            if self._step_bar.n == self._step_bar.total:
                self._close_bars()
        if self._on_step is not None:
            self._on_step(metrics)

    def stop_cause(self) -> int:
        self._announce_stop()
        return self._signal or (signal.SIGINT.value if self.failure is not None else 0)

    def request_stop(self, cause: int) -> None:
        self._signal = self._signal or cause

    def warn(self, message: str) -> None:
        self.write(f"megatrain: warning: {message}\n", is_aside=True)

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Surrounds one call of the training code. Within it, a signal only requests a stop.

        A signal that the program handles or ignores by itself is left alone. So are all of them outside the main
        thread, where Python takes no signals.
        """
        self.failure, self._signal, self._has_announced_stop = None, 0, False
        handlers = {}
        if threading.current_thread() is threading.main_thread():
            for number in _STOP_SIGNALS:
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                    handlers[number] = signal.signal(number, self._note_signal)
                    signal.siginterrupt(number, False)  # The training code's reads and writes then go on.
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
            self._close_bars()

    def outcome(self, error: BaseException | None) -> BaseException | None:
        """Returns what a call should raise, if anything, given the `error` that the training code has raised."""
        # Before the first step, an error follows from the stop. Later, it says that the run could not be saved.
        if error is not None and self._has_begun_steps:
            return error
        if self.failure is not None:
            return self.failure
        if self._signal:
            return KeyboardInterrupt() if self._signal == signal.SIGINT else SystemExit(128 + self._signal)
        return error

    def _note_signal(self, number: int, _frame: object) -> None:
        # A second Ctrl-C breaks out of the user's own function, in case that hangs.
        if number == signal.SIGINT and self._signal == signal.SIGINT:
            raise KeyboardInterrupt
        self.request_stop(number)

    def _announce_stop(self) -> None:
        if self._signal and self._has_begun_steps and not self._has_announced_stop:
            self._has_announced_stop = True
            self.write("megatrain: stopping once the work is saved\n", is_aside=True)

    def _close_task_bar(self) -> None:
        bar, self._task_bar = self._task_bar, None
        if bar is not None:
            bar.close()

    def _close_bars(self) -> None:
        self._close_task_bar()
        bar, self._step_bar = self._step_bar, None
        if bar is not None:
            bar.close()


def _bar(**options: object) -> Any:
    """Returns a widget in a notebook, and a line of text anywhere else. A log gets a line every half minute."""
    from tqdm.auto import tqdm

    is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(**options) if is_watched else tqdm(**options | {"mininterval": 30, "maxinterval": 30, "delay": 30})
