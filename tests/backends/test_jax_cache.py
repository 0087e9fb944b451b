import os
import stat

import pytest

from cluster.backends.jax_cache import CompilationCache, private_cache


def test_a_torn_changed_or_misplaced_entry_is_a_miss_and_is_replaced(tmp_path):
    cache = CompilationCache(tmp_path)
    cache.put("other", b"other code")
    other = next(tmp_path.iterdir())
    cache.put("key", b"code" * 9)
    [file] = set(tmp_path.iterdir()) - {other}
    whole = file.read_bytes()
    for broken in (*(whole[:n] for n in range(len(whole))), whole[:-1] + b"!", other.read_bytes()):
        file.write_bytes(broken)
        assert cache.get("key") is None
    cache.put("key", b"new")
    assert cache.get("key") == b"new"


def test_the_least_recently_used_go(tmp_path):
    cache = CompilationCache(tmp_path)
    for age, key in enumerate("abc"):
        cache.put(key, bytes(68))
        os.utime(cache._file(key), (age, age))
    cache.get("a")
    CompilationCache(tmp_path, most_bytes=200).sweep()
    assert [key for key in "abc" if cache.get(key)] == ["a", "c"]


def test_it_is_private_or_there_is_none(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    private_cache().put("key", b"code")
    [folder] = (tmp_path / "podslice").iterdir()
    assert [stat.S_IMODE(p.stat().st_mode) for p in (folder, *folder.iterdir())] == [0o700, 0o600]
    folder.chmod(0o777)
    assert private_cache() is None
    assert "others can write" in caplog.text
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    assert private_cache() is None


SCRIPT = """
import sys, jax
from cluster.backends.jax_cache import private_cache
from cluster.core.jax_internals import use_compilation_cache

use_compilation_cache(private_cache())
if sys.argv[1:]:
    jax.config.update("jax_compilation_cache_dir", sys.argv[1])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
heard = []
jax.monitoring.register_event_listener(lambda event, **_: heard.append(event))
for _ in range(2):
    assert int(jax.jit(lambda x: x * 3 + 1)(2)) == 7
    jax.clear_caches()
print(heard.count("/jax/compilation_cache/cache_hits"))
"""


@pytest.mark.parametrize("is_users", [False, True])
def test_jax_uses_it_unless_the_user_names_a_cache(run_python, tmp_path, is_users):
    own = [tmp_path / "own"] if is_users else []
    result = run_python(SCRIPT, *own, env={"XDG_CACHE_HOME": str(tmp_path)})
    assert (result.stdout, result.stderr) == ("1\n", "")
    assert len(list(tmp_path.glob("podslice/*/*"))) == (not is_users)
    assert bool(list(tmp_path.glob("own/*"))) == is_users
