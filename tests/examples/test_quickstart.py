import subprocess
from pathlib import Path

CONFIG = Path(__file__).parents[2] / "configs" / "quickstart.yaml"


def test_the_quickstart_verifies_its_restore_also_the_second_time(user_env, tmp_path):
    for step in (1, 2):
        command = ["podslice", "run", CONFIG, f"checkpoints.directory={tmp_path}"]
        result = subprocess.run(command, env=user_env, capture_output=True, text=True, timeout=120)
        said = result.stdout + result.stderr
        assert result.returncode == 0, said
        for part in ("virtual slice v4:2x2x2", "host 1, device 7", f"verified: checkpoint {step}"):
            assert part in said
