"""The command line and the loop of a benchmark that has a few named runs, some of which are a peer's."""

import argparse
import json
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Generic, TypeVar

from report import Result
from run import execute, flags, setting
from runs import Options

GIB = 2**30


@dataclass(frozen=True, kw_only=True)
class NamedRun:
    name: str
    preset: str
    goal: str = ""
    options: Options = field(default_factory=dict)
    peer: str | None = None
    """This script in peers/ does the work in place of megatrain."""

    def log(self, args: argparse.Namespace) -> Path:
        return Path(args.out, f"{self.name}.log")

    def execute(self, verb: str, job: Options, own: Options, args: argparse.Namespace) -> Result:
        """Runs the job. Only megatrain gets the options in `own`, and those of `--set`."""
        job = {"backend": args.backend} | job | self.options
        if self.peer:
            command = [sys.executable, str(Path(__file__).parent / "peers" / self.peer), *flags(job)]
        else:
            command = [args.megatrain, verb, *flags(job | own | dict(args.set))]
        execute(command, self.log(args), args.timeout)
        return {"command": command}


Run = TypeVar("Run", bound=NamedRun)


def describe_memory(result: Result) -> list[str]:
    """Returns the peaks of a run that trains, beside those of its plan."""
    gpu = f"peak GPU memory: {result['gpu_bytes'] / GIB:.2f} GiB"
    if "planned_gpu_bytes" not in result:
        return [gpu]
    host = f"host: {result['host_bytes'] / GIB:.2f} GiB, planned {result['planned_host_bytes'] / GIB:.2f}"
    return [f"{gpu}, planned {result['planned_gpu_bytes'] / GIB:.2f}", host]


@dataclass(frozen=True)
class Suite(Generic[Run]):
    runs: Sequence[Run]
    sizes: Sequence[str]
    """The fields of a run that options of the same names replace."""
    measure: Callable[[Run, argparse.Namespace], Result]
    """It raises OSError or RuntimeError if the run fails."""
    describe: Callable[[str, dict[str, Result]], list[str]]
    """It takes a run's name and all results that have no error. Its first line is the run's speed."""

    def main(self, description: str | None, out: Path) -> int:
        args, runs = self._parse_arguments(description, out)
        args.out.mkdir(parents=True, exist_ok=True)
        saved = args.out / "results.json"
        results: dict[str, Result] = json.loads(saved.read_text()) if saved.exists() else {}
        # The peers go first, so that each of the command's runs can be compared with its peer at once.
        for run in sorted(runs, key=lambda run: not run.peer):
            results[run.name] = self._attempt(run, args)
            saved.write_text(json.dumps(results, indent=1) + "\n")
            print(f"{run.name}: {self._report(run, results)}", flush=True)
        return int(any("error" in results[run.name] for run in runs))

    def _attempt(self, run: Run, args: argparse.Namespace) -> Result:
        run.log(args).write_text("")
        start = time.monotonic()
        try:
            result = self.measure(run, args)
        except (OSError, RuntimeError) as error:
            result = {"error": str(error)}
        return result | {"goal": run.goal, "wall_seconds": time.monotonic() - start}

    def _report(self, run: Run, results: dict[str, Result]) -> str:
        result = results[run.name]
        if "error" in result:
            return str(result["error"])
        speed, *details = self.describe(run.name, {name: each for name, each in results.items() if "error" not in each})
        goal = [f"goal: {run.goal}"] if run.goal else []
        return "\n  ".join([f"{speed} ({result['wall_seconds']:.0f} s in all)", *goal, *details])

    def _parse_arguments(self, description: str | None, out: Path) -> tuple[argparse.Namespace, list[Run]]:
        by_name = {run.name: run for run in self.runs}
        parser = argparse.ArgumentParser(description=description)
        add = parser.add_argument
        add("names", nargs="*", metavar="NAME", help=f"runs, in order (default: all, which are {', '.join(by_name)})")
        add("--megatrain", default="build/bin/megatrain", help="the command (default: %(default)s)")
        add("--out", type=Path, default=out, help="for results and logs (default: %(default)s)")
        add("--backend", choices=["cuda", "cpu"], default="cuda")
        add("--set", type=setting, action="append", default=[], metavar="OPTION[=VALUE]", help="an option of megatrain")
        add("--timeout", type=float, help="seconds after which a run counts as failed")
        add("--preset", help="another model for every run")
        for size in self.sizes:
            add("--" + size.replace("_", "-"), type=int, help="another number for every run")
        args = parser.parse_args()
        for name in args.names:
            if name not in by_name:
                parser.error(f"no run is called {name}; there are {', '.join(by_name)}")
        changes = {name: value for name in ("preset", *self.sizes) if (value := getattr(args, name)) is not None}
        return args, [replace(by_name[name], **changes) for name in args.names or by_name]
