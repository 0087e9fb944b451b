"""PyTorch's checkpoints on a store: the same values, in few requests."""

import numpy as np
import pytest

from cluster import checkpoint
from cluster.checkpoint.tools.verifying import verify

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch")
dcp = pytest.importorskip("torch.distributed.checkpoint")
TENSORS = 600


@pytest.mark.filterwarnings("ignore:.*single process")
@pytest.mark.parametrize("kind", ["zip", "legacy", "distributed"])
def test_many_small_tensors_share_their_requests(store, proxy, tmp_path, kind):
    state = {f"w{n}": torch.full((4, 8), float(n)) for n in range(TENSORS)}
    state |= {"turned": torch.arange(6.0).reshape(2, 3).T, "steps": list(range(3))}
    if kind == "distributed":
        dcp.save(state, storage_writer=dcp.FileSystemWriter(tmp_path, thread_count=2))
    else:
        zipped = kind == "zip"
        torch.save(state, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    for file in tmp_path.iterdir():
        store.put(file.name, file.read_bytes())

    def requests_of(call):
        proxy.requests.clear()
        return call(), len(proxy.requests)

    restored, restoring = requests_of(lambda: checkpoint.restore(store.url, state))
    torch.testing.assert_close(restored, state, rtol=0, atol=0)
    verdict, verifying = requests_of(lambda: verify(checkpoint.open(store.url)))
    assert (verdict.tensors, verdict.damaged) == (TENSORS + 4, [])
    np.testing.assert_array_equal(checkpoint.open(store.url).read("turned", 2), [2, 5])
    assert max(restoring, verifying) < 25
