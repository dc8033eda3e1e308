"""The limits of docs/file-limits.md on a run's own files."""

import json
import resource

from command_support import TINY, column

MOST_BYTES = 4 * 2**20


def test_the_size_of_a_config(megatrain):
    content = "batch-size = 3\n#".ljust(MOST_BYTES)
    assert megatrain.plan(*TINY, "--config", megatrain.write("job.toml", content))["batch_size"] == 3
    message = megatrain.error("plan", *TINY, "--config", megatrain.write("job.toml", content + " "))
    assert "job.toml has 4.00 MiB, above the limit of 4.00 MiB" in message


def test_the_options_in_a_config(megatrain):
    def refusal(count):
        content = "".join(f"key{number} = 1\n" for number in range(count))
        return megatrain.error("plan", *TINY, "--config", megatrain.write("job.toml", content))

    assert "line 1: megatrain plan has no option 'key0'" in refusal(1000)
    assert "line 1001: there are more than 1000 options" in refusal(1001)


def test_the_layers_are_limited_as_in_a_folder(megatrain):
    assert "--layers: '4097' is not a whole number from 1 to 4,096" in megatrain.refusal("--layers", 4097)


def test_threads_that_the_system_refuses_are_named(megatrain):
    def limit():  # Each thread's stack takes 8 MiB of addresses.
        resource.setrlimit(resource.RLIMIT_STACK, (2**23, 2**23))
        resource.setrlimit(resource.RLIMIT_AS, (2**33, 2**33))

    megatrain.run(*megatrain.training("--threads", 4096), preexec_fn=limit)
    assert (megatrain.status, megatrain.stdout) == (1, "")
    assert "refuses to start more threads; lower --threads" in megatrain.stderr


def test_a_record_of_a_run_beyond_its_size_is_taken_as_absent(megatrain):
    megatrain.train("--export", "none")
    record = (megatrain.folder / "run/run.json").read_text()
    megatrain.write("run/run.json", record.ljust(2**23))
    assert "nothing is left to do" in megatrain(*megatrain.training("--export", "none", "--resume"))
    megatrain.write("run/run.json", record.ljust(2**23 + 1))
    assert "starts afresh" in megatrain(*megatrain.training("--export", "none", "--resume"))


def test_a_line_of_metrics_beyond_its_length_is_left_out(megatrain):
    first, second, third = map(json.dumps, megatrain.train("--stop-after", 3, steps=4))
    megatrain.write("run/metrics.jsonl", f"{first.ljust(4095)}\n{second.ljust(4096)}\n{third}\n")
    assert column(megatrain.train("--resume", steps=4), "step") == [1, 3, 4]
    assert "lacks 1 of the 3 steps" in megatrain.stderr
