import pytest
from machines.trees import Tree
from support import pmuscope_json


@pytest.mark.parametrize(
    ("where", "engines"), [(["-a"], {"ring": [0, 1], "read": [2, 3]}), (["-C", "1-3"], {"ring": [1, 2, 3]})]
)
def test_isolated_cpus_get_a_timer_only_when_named(tmp_path, where, engines):
    tree = Tree(tmp_path)
    tree.cpus({cpu: (0, cpu) for cpu in range(4)})
    (tree.path / "devices/system/cpu/isolated").write_text("2\n")
    (tree.path / "devices/system/cpu/nohz_full").write_text("3\n")
    plan = pmuscope_json("plan", "--sysfs", tree.path, "-e", "page-faults", *where)
    assert {one["engine"]: one["cpus"] for one in plan["sets"]} == engines
