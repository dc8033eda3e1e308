import gc
import os

import pytest
import torch
import transformers

pytest.register_assert_rewrite("comparisons", "generation")
transformers.logging.disable_progress_bar()
# transformers spells out each config that it loads, for a line of its log that is never shown.
transformers.PreTrainedConfig.__repr__ = object.__repr__
os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # Threads only slow the loading of such small models down.
torch.set_num_threads(1)  # Tensors are small here, and idle OpenMP threads would spin while the command runs.
gc.set_threshold(100_000)  # The collector would keep going through the very many objects of torch and transformers.


@pytest.fixture
def report(request):
    """Keeps a line of figures for the summary, which shows it whether or not the test passes."""
    return lambda text: request.node.user_properties.append(("figures", text))


def pytest_terminal_summary(terminalreporter):
    results = [result for outcome in ("passed", "failed") for result in terminalreporter.stats.get(outcome, [])]
    lines = [
        f"{result.nodeid.rpartition('::test_')[2]}: {text}"
        for result in results
        for name, text in getattr(result, "user_properties", [])
        if name == "figures"
    ]
    if lines:
        terminalreporter.section("figures")
        terminalreporter.line("\n".join(sorted(lines)))
