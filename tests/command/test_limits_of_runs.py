"""The limits of docs/limits.md on a run's own files."""

import json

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


def test_a_record_of_a_run_beyond_its_size_is_taken_as_absent(megatrain):
    megatrain.train()
    record = (megatrain.folder / "run/run.json").read_text()
    megatrain.write("run/run.json", record.ljust(2**20))
    assert "nothing is left to do" in megatrain(*megatrain.training("--resume"))
    megatrain.write("run/run.json", record.ljust(2**20 + 1))
    assert "holds an earlier run" in megatrain.error(*megatrain.training("--resume"))


def test_a_line_of_metrics_beyond_its_length_is_left_out(megatrain):
    first, second, third = map(json.dumps, megatrain.train("--stop-after", 3, steps=4))
    megatrain.write("run/metrics.jsonl", f"{first.ljust(4095)}\n{second.ljust(4096)}\n{third}\n")
    assert column(megatrain.train("--resume", steps=4), "step") == [1, 3, 4]
    assert "lacks 1 of the 3 steps" in megatrain.stderr
