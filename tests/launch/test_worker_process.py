from dataclasses import replace

import pytest

from baton.cli.settings import read_settings
from baton.launch.supervisor_link import SupervisorLink
from baton.launch.worker_process import spell_settings

FLAGS = [
    "--model=-dashed",
    "--grpc-port=0",
    "--enforce-eager",
    "--gpu-memory-utilization=0.45",
    "--max-model-len=8K",
    "--hf-overrides.rope_scaling.factor=2",
    "--step-timeout=1.5",
    "--cluster-secret=hunter2",
    "--log-format=json",
]


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_child_reads_back_the_settings_that_it_was_started_with(role):
    settings = replace(read_settings([role, *FLAGS], {}, pytest.fail), supervised=SupervisorLink(5, 4, 2, (6, 7)))
    arguments, variables = spell_settings(settings)
    assert read_settings(arguments, variables, pytest.fail) == settings
    assert "hunter2" not in " ".join(arguments)
