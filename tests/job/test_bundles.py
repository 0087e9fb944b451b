import pytest

from cluster.job.bundles import shortage

TPU_NODE, CPU_NODE = {"CPU": 8, "TPU": 4}, {"CPU": 64}


@pytest.mark.parametrize(
    ("need", "nodes", "free", "expected"),
    [
        ({"TPU": 4}, [TPU_NODE] * 3, {"TPU": 12}, "no TPU for host 3 "),
        ({"TPU": 4}, [TPU_NODE] * 4, {"TPU": 8}, "no TPU for hosts 2, 3 "),
        ({"TPU": 8}, [TPU_NODE] * 8, {"TPU": 32}, "no TPU for hosts 0-3 "),
        (
            {"CPU": 16, "TPU": 1},
            [TPU_NODE, CPU_NODE],
            {"CPU": 72, "TPU": 4},
            "no node has 16 CPU and 1 TPU free for hosts 0-3",
        ),
    ],
    ids=["too-few-nodes", "in-use", "nodes-too-small", "never-together"],
)
def test_a_shortage_names_the_hosts_and_the_resource(need, nodes, free, expected):
    assert shortage(4, need, nodes, free).startswith(expected)
