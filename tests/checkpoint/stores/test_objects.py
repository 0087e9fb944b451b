"""Reading and writing, and what the store's failures become."""

import sys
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

MIB = 1 << 20
LARGE = np.arange(5 * MIB, dtype=np.int32)  # three parts
SMALL = {"w": np.arange(6.0).reshape(2, 3), "s": np.array([b"a", b""], object)}
FILES = ["ckpt.data-00000-of-00001", "ckpt.index"]


def read(path, name="w"):
    with checkpoint.open(path) as reader:
        return reader.read(name)


def test_objects_are_the_files_that_a_disk_gets(s3, proxy, tmp_path):
    tensors = {**SMALL, "large": LARGE[::-1]}
    checkpoint.write(f"{s3.url}/ckpt", tensors)
    checkpoint.write(tmp_path / "ckpt", tensors)
    assert s3.names() == FILES
    assert all(s3.get(key) == (tmp_path / key).read_bytes() for key in FILES)
    sizes = sorted(each.size for each in proxy.requests if "partNumber" in each.path)
    assert sizes[1:] == [8 * MIB, 8 * MIB]
    assert not any("x-amz-copy-source" in each.headers for each in proxy.requests)
    np.testing.assert_array_equal(read(f"{s3.url}/ckpt", "large"), LARGE[::-1])


def test_a_small_tensor_is_read_without_its_neighbours(s3, proxy):
    checkpoint.write(f"{s3.url}/ckpt", {"large": LARGE[:MIB], **SMALL})
    proxy.requests.clear()
    np.testing.assert_array_equal(read(f"{s3.url}/ckpt"), SMALL["w"])
    gets = [each for each in proxy.requests if each.method == "GET" and ".data-" in each.path]
    assert [each.headers["Range"] for each in gets] == [f"bytes={4 * MIB}-{4 * MIB + 47}"]


def test_expected_reads_share_requests_and_fetch_nothing_more(s3, proxy):
    s3.put("file", LARGE.tobytes())
    with closing(files.storage_for(s3.url).open(f"{s3.url}/file")) as source:
        files.expect_reads(source, MIB, 6 * MIB)
        chunks = [files.read_range(source, at * MIB, MIB) for at in range(1, 7)]
    assert b"".join(chunks) == LARGE.tobytes()[MIB : 7 * MIB]
    ranges = [each.headers["Range"] for each in proxy.requests if each.method == "GET"]
    assert ranges == [f"bytes={MIB}-{5 * MIB - 1}", f"bytes={5 * MIB}-{7 * MIB - 1}"]


@pytest.fixture(params=["s3", "memory"])
def root(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("s3").url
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


def test_what_others_write_is_seen_at_once(s3, tmp_path):
    with pytest.raises(errors.NotFoundError):
        checkpoint.open(s3.url)
    checkpoint.write(tmp_path / "ckpt", SMALL)
    for key in FILES:
        s3.put(key, (tmp_path / key).read_bytes())
    s3.put("checkpoint", b'model_checkpoint_path: "s3://where-it-was/ckpt"')
    np.testing.assert_array_equal(read(s3.url), SMALL["w"])


def test_a_file_url_is_a_path(tmp_path):
    checkpoint.write(f"file://{tmp_path}/a %41", SMALL)
    np.testing.assert_array_equal(read(tmp_path / "a %41"), SMALL["w"])


@pytest.mark.parametrize("fault", [503, "lose the answer"])
def test_every_request_survives_one_failure(s3, proxy, fault):
    failed = set()

    def every_other_time(request):
        failed.symmetric_difference_update({(request.method, request.path)})
        return fault if (request.method, request.path) in failed else None

    checkpoint.write(f"{s3.url}/ckpt", SMALL)
    proxy.fault = every_other_time
    checkpoint.write(f"{s3.url}/ckpt", {"w": LARGE[: 3 * MIB]})
    np.testing.assert_array_equal(read(f"{s3.url}/ckpt"), LARGE[: 3 * MIB])
    assert s3.names() == ["ckpt.data-00000-of-00002", "ckpt.data-00001-of-00002", "ckpt.index"]


def test_a_download_that_breaks_off_is_repeated(s3, proxy):
    s3.put("file", b"content")
    faults = ["cut the answer"]
    proxy.fault = lambda request: faults.pop() if faults and request.method == "GET" else None
    assert files.read_file(f"{s3.url}/file", 100) == b"content"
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
    s3, proxy, status, error, attempts
):
    checkpoint.write(f"{s3.url}/ckpt", SMALL)
    proxy.fault = lambda request: status if "partNumber=2" in request.path else None
    with pytest.raises(error, match=r"ckpt\.data"):
        checkpoint.write(f"{s3.url}/ckpt", {"w": LARGE[: 2 * MIB + 1]})
    assert sum("partNumber=2" in each.path for each in proxy.requests) == attempts
    assert (s3.names(), s3.uploads()) == (FILES, [])
    np.testing.assert_array_equal(read(f"{s3.url}/ckpt"), SMALL["w"])


def test_a_file_that_is_given_up_leaves_the_old_one(s3):
    def give_up():
        with files.writing(f"{s3.url}/file") as file:
            file.write(LARGE.data)
            assert s3.uploads()
            raise KeyboardInterrupt

    s3.put("file", b"old")
    with pytest.raises(KeyboardInterrupt):
        give_up()
    assert (s3.get("file"), s3.uploads()) == (b"old", [])


def test_parts_beyond_the_budget_go_through_a_temporary_file(s3, monkeypatch):
    monkeypatch.setattr(parts, "BUDGET_BYTES", MIB)
    files.replace_file(f"{s3.url}/file", LARGE.tobytes())
    assert s3.get("file") == LARGE.tobytes()


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(0, 5 << 40))
def test_any_object_fits_the_limits_on_parts(total):
    for known in (total, None):
        sizes = [parts.part_size(number, known) for number in range(1, 10_001)]
        assert sum(sizes) >= total
        assert 5 * MIB <= min(sizes) <= max(sizes) <= 5 << 30


def test_a_store_that_never_answers_meets_a_deadline(s3, proxy, monkeypatch):
    monkeypatch.setattr(buckets, "REQUEST_SECONDS", 0.2)
    proxy.fault = lambda request: time.sleep(3) or 503
    with pytest.raises(errors.DeadlineExceededError):
        checkpoint.open(s3.url)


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


def test_merge_is_refused_and_leaves_its_parts(s3):
    checkpoint.write(f"{s3.url}/ckpt", SMALL)
    with pytest.raises(errors.UnimplementedError):
        checkpoint.merge([f"{s3.url}/ckpt"], f"{s3.url}/merged")
    assert s3.names() == FILES


def test_safetensors_replace_a_bundle_of_their_name(s3, tmp_path):
    checkpoint.write(tmp_path / "old", {"w": 0})
    url = f"{s3.url}/m.safetensors"
    checkpoint.write(url, {"w": 1})
    for file in tmp_path.glob("old.*"):
        s3.put(f"m.safetensors{file.suffix}", file.read_bytes())
    with pytest.raises(errors.FailedPreconditionError, match="both a file and a bundle"):
        checkpoint.open(url)
    checkpoint.write(url, {"w": 2})
    assert (read(url), s3.names()) == (2, ["m.safetensors"])
