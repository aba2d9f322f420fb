import pytest

from baton.engine import host

CGROUPS = {
    "version 2, limited by a parent": {
        "proc/self/cgroup": "0::/pod/box",
        "sys/fs/cgroup/pod/box/cpu.max": "max 100000",
        "sys/fs/cgroup/pod/box/memory.max": "max",
        "sys/fs/cgroup/pod/cpu.max": "150000 100000",
        "sys/fs/cgroup/pod/memory.max": "9000",
        "sys/fs/cgroup/pod/memory.current": "5000",
        "sys/fs/cgroup/pod/memory.stat": "anon 4000\nactive_file 300\ninactive_file 700",
    },
    "version 1, in a container that sees only its own group": {
        "proc/self/cgroup": "4:memory:/docker/box\n2:cpu,cpuacct:/docker/box",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "9000",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": "5000",
        "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 1000",
    },
}


@pytest.mark.parametrize("layout", CGROUPS)
def test_cgroup_limits_are_respected(tmp_path, layout):
    for name, content in CGROUPS[layout].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert (host.usable_cores(tmp_path), host.available_bytes(tmp_path)) == (1, 5000)
