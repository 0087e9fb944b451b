import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from cluster import checkpoint, errors

pytestmark = pytest.mark.slow

UNSHARE = ["unshare", "--user", "--map-root-user", "--mount"]


@pytest.mark.timeout(300)
def test_nodes_with_private_directories_save_restore_and_resume(tmp_path, user_env):
    trial = [*UNSHARE, "mount", "--bind", tmp_path, tmp_path]
    if not shutil.which("unshare") or subprocess.run(trial, capture_output=True).returncode:
        pytest.skip("this system does not permit mount namespaces")
    driver = Path(__file__).with_name("private_disks_driver.py")
    result = subprocess.run(
        [*UNSHARE, sys.executable, driver],
        cwd=tmp_path,
        env=user_env,
        capture_output=True,
        text=True,
        timeout=280,
    )
    print(result.stdout)
    assert result.returncode == 0, result.stderr


def test_a_worker_killed_in_mid_save_leaves_the_earlier_checkpoint(podslice_job, tmp_path):
    def die_in_mid_save(worker, prefix):
        def write_half(descriptor, buffers, offset):
            os.pwrite(descriptor, buffers[0][: len(buffers[0]) // 2], offset)
            os.kill(os.getpid(), signal.SIGKILL)

        if worker.index == 1:
            os.pwritev = write_half
        worker.save(prefix)

    job = podslice_job(hosts=2)
    assert job.run(lambda worker: worker._save_group._peers.file_server) == [
        None,
        None,
    ]  # one node needs none

    old = np.arange(1000.0)
    job.put("w", old, ("x",))
    job.save(tmp_path / "ckpt")
    job.put("w", -old, ("x",))
    with pytest.raises(errors.UnavailableError, match="host 1 died"):
        job.run(die_in_mid_save, str(tmp_path / "ckpt"))
    job.close()
    np.testing.assert_array_equal(checkpoint.open(tmp_path / "ckpt").read("w"), old)
