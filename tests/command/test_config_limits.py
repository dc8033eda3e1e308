"""The limits of docs/limits.md on --config."""

from command_support import TINY

MOST_BYTES = 4 * 2**20


def test_size(megatrain):
    content = "batch-size = 3\n#".ljust(MOST_BYTES)
    assert megatrain.plan(*TINY, "--config", megatrain.write("job.toml", content))["batch_size"] == 3
    message = megatrain.error("plan", *TINY, "--config", megatrain.write("job.toml", content + " "))
    assert "job.toml has 4.00 MiB, above the limit of 4.00 MiB" in message


def test_options(megatrain):
    def refusal(count):
        content = "".join(f"key{number} = 1\n" for number in range(count))
        return megatrain.error("plan", *TINY, "--config", megatrain.write("job.toml", content))

    assert "line 1: megatrain plan has no option 'key0'" in refusal(1000)
    assert "line 1001: there are more than 1000 options" in refusal(1001)
