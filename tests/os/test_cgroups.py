"""The memory budget, on fixture trees."""

import pytest
from support.data import MiB

from shmloader._os.linux.memory import HostMemory

GiB = 1024 * MiB
V1_NO_LIMIT = 9223372036854771712
V2_MOUNT = "30 25 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw\n"
MEMINFO = f"MemTotal: {64 << 20} kB\nMemFree: 1 kB\nMemAvailable: {33 << 20} kB\n"


@pytest.fixture
def host(tmp_path):
    def build(cgroup, mounts, files):
        proc = {"proc/self/cgroup": cgroup, "proc/self/mountinfo": mounts, "proc/meminfo": MEMINFO}
        for name, text in (proc | {f"sys/fs/cgroup/{k}": v for k, v in files.items()}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return HostMemory(tmp_path)

    return build


def test_no_limit_leaves_the_hosts_available_memory(host):
    memory = host("0::/", V2_MOUNT, {"memory.max": "max", "memory.current": GiB})
    assert memory.limit() is None
    assert str(memory.headroom()) == "the host's available memory leaves 32 GiB"


def test_v2_counts_file_pages_as_free_but_not_shared_memory(host):
    stat = (
        f"file {900 * MiB}\nshmem {600 * MiB}\nactive_file {100 * MiB}\ninactive_file {200 * MiB}"
    )
    files = {"memory.max": 2000 * MiB, "memory.current": 1500 * MiB, "memory.stat": stat}
    assert host("0::/", V2_MOUNT, files).headroom().size == (2000 - 1500 + 300 - 100) * MiB


def test_v2_takes_the_tightest_ancestor(host):
    files = {
        "pod/memory.max": 4000 * MiB,
        "pod/memory.current": 3500 * MiB,
        "pod/job/memory.max": 2000 * MiB,
        "pod/job/memory.current": 100 * MiB,
        "pod/job/task/memory.max": "max",
    }
    memory = host("0::/pod/job/task", V2_MOUNT, files)
    assert memory.headroom().size == 300 * MiB
    assert memory.limit() == 2000 * MiB


def test_v2_stays_under_memory_high(host):
    files = {"memory.max": "max", "memory.high": 1000 * MiB, "memory.current": 0}
    assert host("0::/", V2_MOUNT, files).headroom().size == 950 * MiB


@pytest.mark.parametrize(
    ("subtree", "folder"), [("/", "memory/docker/abc"), ("/docker/abc", "memory"), ("/x", "memory")]
)
def test_v1_and_hybrid_wherever_the_container_sees_its_cgroup(host, subtree, folder):
    mounts = (
        "31 25 0:27 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
        "32 25 0:28 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n"
        f"33 25 0:29 {subtree} /sys/fs/cgroup/memory ro master:9 - cgroup cgroup rw,memory\n"
    )
    files = {
        "memory/memory.limit_in_bytes": V1_NO_LIMIT,
        f"{folder}/memory.limit_in_bytes": 1000 * MiB,
        f"{folder}/memory.usage_in_bytes": 800 * MiB,
        f"{folder}/memory.stat": f"total_cache {700 * MiB}\ntotal_inactive_file {100 * MiB}",
        f"{folder}/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 3",
    }
    memory = host("5:cpu:/other\n4:memory:/docker/abc\n0::/", mounts, files)
    assert memory.headroom().size == 250 * MiB
    assert memory.oom_kills() == 3


def test_a_mount_point_with_a_space(host):
    mounts = "30 25 0:26 / /sys/fs/cgroup/my\\040groups rw - cgroup2 none rw"
    assert host("0::/", mounts, {"my groups/memory.max": GiB}).limit() == GiB


def test_usage_past_the_limit_leaves_nothing(host):
    memory = host("0::/", V2_MOUNT, {"memory.max": GiB, "memory.current": 2 * GiB})
    assert memory.refusal(1) == "the container's memory limit of 1 GiB leaves 0 bytes"


def test_workers_and_ranks_share_the_room(host):
    memory = host("0::/", V2_MOUNT, {"memory.max": 1000 * MiB, "memory.current": 150 * MiB})
    assert memory.refusal(100 * MiB, workers=4, ranks=2) == ""
    assert memory.refusal(101 * MiB, workers=4, ranks=2).endswith("4 workers on each of 2 ranks")


def test_a_host_that_shows_nothing_refuses_nothing(tmp_path):
    memory = HostMemory(tmp_path)
    assert (memory.headroom(), memory.oom_kills(), memory.refusal(GiB)) == (None, None, "")


def test_v2_counts_reclaimable_slab_as_free(host):
    stat = f"slab {700 * MiB}\nslab_reclaimable {600 * MiB}\nslab_unreclaimable {100 * MiB}"
    files = {"memory.max": 2000 * MiB, "memory.current": 1500 * MiB, "memory.stat": stat}
    assert host("0::/", V2_MOUNT, files).headroom().size == (2000 - 1500 + 600 - 100) * MiB


def v1_files(folder, usage, inherited, limit=V1_NO_LIMIT):
    return {
        f"{folder}/memory.limit_in_bytes": limit,
        f"{folder}/memory.usage_in_bytes": usage,
        f"{folder}/memory.stat": f"hierarchical_memory_limit {inherited}",
    }


V1_MOUNT = "33 25 0:29 /ecs/task /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"


def test_v1_obeys_the_limit_of_an_ancestor_that_it_cannot_see(host):
    memory = host("4:memory:/ecs/task", V1_MOUNT, v1_files("memory", 1000 * MiB, 2000 * MiB))
    assert memory.limit() == 2000 * MiB
    assert memory.headroom().size == 900 * MiB


def test_v1_sets_the_most_usage_that_it_can_see_against_a_hidden_limit(host):
    files = v1_files("memory", 1500 * MiB, 2000 * MiB) | v1_files("memory/job", MiB, 2000 * MiB)
    assert host("4:memory:/ecs/task/job", V1_MOUNT, files).headroom().size == 400 * MiB


def test_v1_does_not_set_a_parents_usage_against_its_childs_limit(host):
    files = v1_files("memory", 9 * GiB, V1_NO_LIMIT)
    files |= v1_files("memory/job", 100 * MiB, 1000 * MiB, limit=1000 * MiB)
    assert host("4:memory:/ecs/task/job", V1_MOUNT, files).headroom().size == 850 * MiB


def test_v1_with_no_limit_above_it(host):
    files = v1_files("memory", GiB, V1_NO_LIMIT)
    assert host("4:memory:/ecs/task", V1_MOUNT, files).limit() is None
