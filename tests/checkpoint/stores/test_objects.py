"""Reading and writing, and what the store's failures become."""

import sys
import threading
import time
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster import checkpoint, errors
from cluster.checkpoint.directory.steps import history
from cluster.checkpoint.writing import write_streams
from cluster.storage import buckets, files, object_store, parts

pytestmark = pytest.mark.slow

MIB = 1 << 20
LARGE = np.arange(5 * MIB, dtype=np.int32)  # three parts
SMALL = {"w": np.arange(6.0).reshape(2, 3), "s": np.array([b"a", b""], object)}
FILES = ["ckpt.data-00000-of-00001", "ckpt.index"]


def read(path, name="w"):
    with checkpoint.open(path) as reader:
        return reader.read(name)


def test_objects_are_the_files_that_a_disk_gets(store, proxy, tmp_path):
    tensors = {**SMALL, "large": LARGE[::-1]}
    checkpoint.write(f"{store.url}/ckpt", tensors)
    checkpoint.write(tmp_path / "ckpt", tensors)
    assert store.names() == FILES
    assert all(store.get(key) == (tmp_path / key).read_bytes() for key in FILES)
    # A part that failed is sent again, and the proxy also hears what is left of earlier tests.
    taken = [e for e in proxy.requests if e.answer == 200 and e.key.startswith(store._start)]
    sizes = sorted(each.size // 1024 for each in taken if each.part and each.size)
    assert sizes[1:] == [8 * 1024, 8 * 1024]  # GCS has some metadata in the body too
    assert not any("x-amz-copy-source" in each.headers for each in proxy.requests)
    np.testing.assert_array_equal(read(f"{store.url}/ckpt", "large"), LARGE[::-1])


def test_a_small_tensor_is_read_without_its_neighbours(store, proxy):
    checkpoint.write(f"{store.url}/ckpt", {"large": LARGE[:MIB], **SMALL})
    proxy.requests.clear()
    np.testing.assert_array_equal(read(f"{store.url}/ckpt"), SMALL["w"])
    gets = [each for each in proxy.requests if each.action == "read" and ".data-" in each.key]
    assert [each.headers["Range"] for each in gets] == [f"bytes={4 * MIB}-{4 * MIB + 47}"]


def test_expected_reads_share_requests_and_fetch_nothing_more(store, proxy):
    store.put("file", LARGE.tobytes())
    with closing(files.storage_for(store.url).open(f"{store.url}/file")) as source:
        files.expect_reads(source, MIB, 6 * MIB)
        chunks = [files.read_range(source, at * MIB, MIB) for at in range(1, 7)]
    assert b"".join(chunks) == LARGE.tobytes()[MIB : 7 * MIB]
    ranges = [each.headers["Range"] for each in proxy.requests if each.action == "read"]
    assert ranges == [f"bytes={MIB}-{5 * MIB - 1}", f"bytes={5 * MIB}-{7 * MIB - 1}"]


@pytest.fixture(params=["s3", "gcs", "memory"])
def root(request, tmp_path):
    if request.param != "memory":
        return request.getfixturevalue(request.param).url
    return f"memory://{tmp_path.name}/runs"


def test_keys_are_literal(root):
    names = ["a*", "a?", "a[b]", "ab", "a#1 %41+é名?versionId=1"]
    for value, name in enumerate([*names, "a*"]):
        checkpoint.write(f"{root}/{name}/{name}", {"w": value})
    assert [read(f"{root}/{name}/{name}") for name in names] == [5, 1, 2, 3, 4]
    assert files.storage_for(root).names_in(root) == sorted(names)


def test_streams_replace_a_checkpoint(root):
    checkpoint.write(f"{root}/ckpt", SMALL)
    write_streams(f"{root}/ckpt", [("w", LARGE.shape, LARGE.dtype, np.array_split(LARGE, 7))])
    with pytest.raises(errors.InvalidArgumentError, match="hold 2 elements"):
        write_streams(f"{root}/ckpt", [("w", (3,), LARGE.dtype, [LARGE[:2]])])
    np.testing.assert_array_equal(read(f"{root}/ckpt"), LARGE)


def test_an_object_that_is_replaced_is_never_read_as_a_mixture(root):
    files.replace_file(f"{root}/file", b"old old")
    with closing(files.storage_for(root).open(f"{root}/file")) as source:
        files.replace_file(f"{root}/file", b"new new")
        with pytest.raises(errors.FailedPreconditionError, match="changed"):
            files.read_range(source, 4, 3)


def test_what_others_write_is_seen_at_once(store, tmp_path):
    with pytest.raises(errors.NotFoundError):
        checkpoint.open(store.url)
    checkpoint.write(tmp_path / "ckpt", SMALL)
    for key in FILES:
        store.put(key, (tmp_path / key).read_bytes())
    store.put("checkpoint", b'model_checkpoint_path: "s3://where-it-was/ckpt"')
    np.testing.assert_array_equal(read(store.url), SMALL["w"])


def test_a_file_url_is_a_path(tmp_path):
    checkpoint.write(f"file://{tmp_path}/a %41", SMALL)
    np.testing.assert_array_equal(read(tmp_path / "a %41"), SMALL["w"])


@pytest.mark.parametrize("fault", [503, "lose the answer"])
def test_every_request_survives_one_failure(store, proxy, fault):
    failed = set()

    def every_other_time(request):
        failed.symmetric_difference_update({(request.method, request.path)})
        return fault if (request.method, request.path) in failed else None

    checkpoint.write(f"{store.url}/ckpt", SMALL)
    proxy.fault = every_other_time
    checkpoint.write(f"{store.url}/ckpt", {"w": LARGE[: 3 * MIB]})
    np.testing.assert_array_equal(read(f"{store.url}/ckpt"), LARGE[: 3 * MIB])
    assert store.names() == ["ckpt.data-00000-of-00002", "ckpt.data-00001-of-00002", "ckpt.index"]


def test_a_download_that_breaks_off_is_repeated(store, proxy):
    store.put("file", b"content")
    faults = ["cut the answer"]
    proxy.fault = lambda request: faults.pop() if faults and request.action == "read" else None
    assert files.read_file(f"{store.url}/file", 100) == b"content"
    assert not faults


@pytest.mark.parametrize(
    ("status", "error", "attempts"),
    [
        pytest.param(503, errors.UnavailableError, buckets.ATTEMPTS, id="busy"),
        pytest.param(507, errors.ResourceExhaustedError, 1, id="full"),
        pytest.param(403, errors.FailedPreconditionError, 1, id="forbidden"),
    ],
)
def test_a_failed_upload_is_aborted_and_the_old_checkpoint_stays(
    store, proxy, status, error, attempts
):
    checkpoint.write(f"{store.url}/ckpt", SMALL)

    def is_second_part(request):
        return (request.action, request.part) == ("write", 2)

    proxy.fault = lambda request: status if is_second_part(request) else None
    with pytest.raises(error, match=r"ckpt\.data"):
        checkpoint.write(f"{store.url}/ckpt", {"w": LARGE[: 2 * MIB + 1]})
    assert sum(map(is_second_part, proxy.requests)) == attempts
    assert (store.names(), store.uploads()) == (FILES, [])
    np.testing.assert_array_equal(read(f"{store.url}/ckpt"), SMALL["w"])


def test_a_file_that_is_given_up_leaves_the_old_one(store):
    def give_up():
        with files.writing(f"{store.url}/file") as file:
            file.write(LARGE.data)
            while not store.uploads():  # parts go up in the background
                time.sleep(0.01)
            raise KeyboardInterrupt

    store.put("file", b"old")
    with pytest.raises(KeyboardInterrupt):
        give_up()
    assert (store.get("file"), store.uploads()) == (b"old", [])


def test_parts_beyond_the_budget_go_through_a_temporary_file(store, monkeypatch):
    monkeypatch.setattr(parts, "BUDGET_BYTES", MIB)
    files.replace_file(f"{store.url}/file", LARGE.tobytes())
    assert store.get("file") == LARGE.tobytes()


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(0, 5 << 40))
def test_any_object_fits_the_limits_on_parts(total):
    for known in (total, None):
        sizes = [parts.part_size(number, known) for number in range(1, 10_001)]
        assert sum(sizes) >= total
        assert 5 * MIB <= min(sizes) <= max(sizes) <= 5 << 30


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 100_000), st.booleans()), max_size=12), st.data())
def test_a_part_gives_back_what_it_was_lent_or_copied(runs, data):
    content = np.random.default_rng(0).bytes(sum(size for size, _ in runs))
    part, start = parts.Part(2 * MIB), 0
    for size, is_lent in runs:
        buffer = bytearray(content[start : (start := start + size)])
        part.append(memoryview(buffer), is_lent)
        if not is_lent:
            buffer[:] = bytes(size)
    offset, size = (data.draw(st.integers(0, len(content) + 1)) for _ in range(2))
    assert part.read_at(offset, size) == content[offset : offset + size]
    assert b"".join(part.chunks()) == content
    part.release()


def test_an_array_goes_up_without_waiting_for_buffers(store, proxy, monkeypatch):
    monkeypatch.setattr(parts, "PART_BYTES", 5 * MIB)
    monkeypatch.setattr(parts._BUDGET, "take", pytest.fail)
    together = threading.Barrier(4, timeout=60)

    def hold_until_all_are_sent(request):
        if request.action == "write" and request.part:
            together.wait()

    proxy.fault = hold_until_all_are_sent
    checkpoint.write(f"{store.url}/ckpt", {"w": LARGE})
    np.testing.assert_array_equal(read(f"{store.url}/ckpt"), LARGE)


def test_neighbouring_tensors_share_a_request(store, proxy):
    state = {f"w{n}": LARGE[n:][: 50_000 if n % 2 else 100] for n in range(30)}
    checkpoint.write(f"{store.url}/ckpt", state)
    proxy.requests.clear()
    np.testing.assert_equal(checkpoint.restore(f"{store.url}/ckpt", state), state)
    actions = [each.action for each in proxy.requests if ".data-" in each.key]
    assert actions == ["other", "read"]


def test_a_directory_bucket_is_asked_only_for_whole_folders(s3, proxy, monkeypatch):
    monkeypatch.setattr("cluster.storage.s3._DIRECTORY_BUCKET", "tests")
    proxy.fault = lambda each: 400 if each.action == "list" and each.key[-1] != "/" else None
    for value in (1, 2):
        checkpoint.write(f"{s3.url}/ckpt", {"w": value})
        checkpoint.write(f"{s3.url}/other", {"w": -value})
    assert (read(f"{s3.url}/ckpt"), len(s3.names())) == (2, 6)


def test_a_store_that_never_answers_meets_a_deadline(store, proxy, monkeypatch):
    monkeypatch.setattr(buckets, "REQUEST_SECONDS", 0.2)
    proxy.fault = lambda request: time.sleep(3) or 503
    with pytest.raises(errors.DeadlineExceededError):
        checkpoint.open(store.url)


@pytest.mark.parametrize("use", [checkpoint.open, history, lambda url: checkpoint.write(url, {})])
def test_a_store_out_of_reach_is_not_an_absent_checkpoint(s3, monkeypatch, dead_address, use):
    with pytest.raises(errors.FailedPreconditionError, match="bucket's name"):
        use("s3://no-such-bucket/runs")
    with monkeypatch.context() as patch:
        patch.delenv("AWS_ACCESS_KEY_ID")
        patch.delenv("AWS_SECRET_ACCESS_KEY")
        with pytest.raises(errors.FailedPreconditionError, match="AWS_ACCESS_KEY_ID"):
            use(s3.url)
    if s3.is_real:  # moto takes any secret
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
        with pytest.raises(errors.FailedPreconditionError, match="credentials"):
            use(s3.url)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{dead_address}")
    with pytest.raises(errors.UnavailableError, match="endpoint"):
        use(s3.url)


def test_a_missing_extra_is_named(s3, monkeypatch):
    object_store._connect.cache_clear()
    monkeypatch.delitem(sys.modules, "cluster.storage.s3", raising=False)
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(errors.FailedPreconditionError, match=r"pip install 'podslice\[s3\]'"):
        checkpoint.open(s3.url)


@pytest.mark.parametrize("url", ["s3://", "s3://tests", "s3://tests//a", "s3://a/../b", "s4://a/b"])
def test_a_url_that_names_no_prefix_is_refused(s3, url):
    with pytest.raises(errors.InvalidArgumentError):
        checkpoint.write(url, SMALL)


def test_merge_is_refused_and_leaves_its_parts(store):
    checkpoint.write(f"{store.url}/ckpt", SMALL)
    with pytest.raises(errors.UnimplementedError):
        checkpoint.merge([f"{store.url}/ckpt"], f"{store.url}/merged")
    assert store.names() == FILES


def test_safetensors_replace_a_bundle_of_their_name(store, tmp_path):
    checkpoint.write(tmp_path / "old", {"w": 0})
    url = f"{store.url}/m.safetensors"
    checkpoint.write(url, {"w": 1})
    for file in tmp_path.glob("old.*"):
        store.put(f"m.safetensors{file.suffix}", file.read_bytes())
    with pytest.raises(errors.FailedPreconditionError, match="both a file and a bundle"):
        checkpoint.open(url)
    checkpoint.write(url, {"w": 2})
    assert (read(url), store.names()) == (2, ["m.safetensors"])
