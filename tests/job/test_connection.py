from concurrent.futures import ThreadPoolExecutor

import pytest
import ray

from cluster.core.errors import FailedPreconditionError
from cluster.job.connection import connect
from cluster.job.local_ray import LocalRay

pytestmark = pytest.mark.slow


def test_threads_share_one_connection(podslice_ray):
    def use(_):
        with connect() as connection:
            return connection

    with ThreadPoolExecutor(8) as threads:
        assert all(each is podslice_ray for each in threads.map(use, range(32)))
    assert ray.is_initialized()


def test_a_second_ray_is_refused(podslice_ray, dead_address):
    with pytest.raises(FailedPreconditionError, match=dead_address), connect(dead_address):
        pass


def test_bad_addresses_name_their_origin_and_cure(run_python, tmp_path, dead_address):
    script = """
        import os, pathlib, sys
        from cluster.core.errors import Error
        from cluster.job.connection import connect

        def attempt(address=None):
            try:
                connect(address).__enter__()
            except Error as error:
                print(type(error).__name__, error)

        dead = sys.argv[1]
        for address in (dead, f"http://{dead}", "127.0.0.1", "127.0.0.1:port", "auto"):
            attempt(address)
        pathlib.Path("ray").mkdir(exist_ok=True)
        pathlib.Path("ray/ray_current_cluster").write_text(dead)
        attempt()
        os.environ["RAY_ADDRESS"] = dead
        attempt()
    """
    lines = run_python(script, dead_address, env={"RAY_TMPDIR": str(tmp_path)}).stdout.splitlines()
    expected = [
        ("UnavailableError", dead_address, "the address given", "refused"),
        ("InvalidArgumentError", "podslice submit"),
        ("InvalidArgumentError", "HOST:PORT"),
        ("InvalidArgumentError", "HOST:PORT"),
        ("UnavailableError", "ray start --head"),
        ("UnavailableError", dead_address, f"{tmp_path}/ray/ray_current_cluster", "delete"),
        ("UnavailableError", dead_address, "unset RAY_ADDRESS"),
    ]
    for line, words in zip(lines, expected, strict=True):
        assert all(word in line for word in words), line


def test_joining_a_running_head(run_python):
    script = """
        import os, sys
        import ray
        from cluster.core.errors import UnavailableError
        from cluster.core import ray_internals
        from cluster.job.connection import connect

        token = os.environ.pop("RAY_AUTH_TOKEN")
        for variables in ({}, {"RAY_AUTH_TOKEN": "wrong"}):
            os.environ.update(variables)
            try:
                connect().__enter__()
            except UnavailableError as error:
                assert "RAY_AUTH_TOKEN" in str(error), error
            else:
                sys.exit("joined without the token")
        os.environ["RAY_AUTH_TOKEN"] = token

        @ray.remote
        def look():
            import cluster
            return cluster.__file__

        with connect() as outer:
            with connect():
                assert not outer.is_private
            package = ray.get(look.remote())
            assert package.startswith(sys.argv[1]), package
        assert not ray.is_initialized()

        ray_internals.join(os.environ["RAY_ADDRESS"], on_loopback=True)
        with connect() as theirs:
            assert not theirs.is_private
        assert ray.is_initialized()
    """
    with LocalRay(num_cpus=1) as head:
        run_python(script, head.folder, env=head.env)
