"""A save's peak resident memory, in a process of its own."""

import json
import sys

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc"),
]

MEASURE = """
    import json, re, sys
    from pathlib import Path
    import numpy as np
    from cluster.checkpoint.commit.transaction import begin
    from cluster.checkpoint.formats.bundle.writer import Piece, write_parts
    from cluster.core import boxes

    def mib(field):
        status = Path("/proc/self/status").read_text()
        return int(re.search(field + r":\\s*(\\d+)", status)[1]) >> 10

    def save(arrays):
        named = enumerate(arrays)
        with begin(sys.argv[1], [str(n) for n in range(len(arrays))]) as transaction:
            parts = [[Piece(f"{n}", a.shape, boxes.whole(a.shape), a)] for n, a in named]
            write_parts(dict(zip(transaction.destinations, parts)))
            transaction.commit()

    # Views that hold next to nothing, and would take 144 MiB each if they were copied.
    strided = np.broadcast_to(np.arange(1 << 11, dtype=">i4")[::2], (36 << 10, 1 << 10))
    strings = np.broadcast_to(np.array(bytes(1 << 16), object), (36 << 6,))
    large = [strided, strings] if sys.argv[2] == "disk" else [strided, *[strided[: 2 << 10]] * 5]
    before = mib("VmRSS")
    if sys.argv[2] == "gcs":
        from cluster.storage import gcs
        gcs.REWRITE_SECONDS = 0
    save(large)
    rounds = []
    for _ in range(20):
        save([strided[:768]])
        rounds.append(mib("VmRSS"))
    print(json.dumps({"peak": mib("VmHWM") - before, "creep": rounds[-1] - rounds[2]}))
"""


@pytest.mark.parametrize("kind", ["disk", "s3", "gcs"])
def test_a_save_adds_little_memory_and_none_over_twenty_rounds(kind, request, run_python, tmp_path):
    store = None if kind == "disk" else request.getfixturevalue(kind)
    folder, env = (store.url, store.env) if store else (tmp_path, None)
    added = json.loads(run_python(MEASURE, f"{folder}/ckpt", kind, env=env).stdout)
    print(added)
    assert added["peak"] <= 128
    assert added["creep"] <= 8
