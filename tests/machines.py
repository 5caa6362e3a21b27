"""Made-up sysfs trees."""


def fake_root(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(content))
    return root


def epyc(root, nodes, cores=192):
    """With SMT, numbered as Linux does: first a CPU of each core, and then their siblings."""
    files, each = {}, cores // nodes
    for node in range(nodes):
        spans = (f"{first}-{first + each - 1}" for first in (node * each, cores + node * each))
        files[f"node/node{node}/cpulist"] = ",".join(spans) + "\n"
    for cpu in range(2 * cores):
        files[f"cpu/cpu{cpu}/topology/thread_siblings_list"] = (
            f"{cpu % cores},{cpu % cores + cores}\n"
        )
    fake_root(root / "sys/devices/system", files)
    return root
