"""What is particular to GCS. The emulator gives only the usual role's permissions."""

import collections
import sys

import numpy as np
import pytest

from cluster import checkpoint, errors
from cluster.checkpoint import Checkpointer
from cluster.checkpoint.directory.steps import history
from cluster.storage import files, object_store, parts
from cluster.storage.buckets import ABSENT, UnsureError

STATE = {"w": np.arange(3)}
USES = [checkpoint.open, history, lambda url: checkpoint.write(url, STATE)]


def test_a_new_empty_bucket_is_there(gcs):
    with Checkpointer(gcs.new_bucket("new")) as checkpoints:
        assert checkpoints.restore(STATE)[0] == 0
        checkpoints.save(1, STATE)
        assert checkpoints.steps() == [1]


@pytest.mark.parametrize("use", USES)
def test_a_bucket_out_of_reach_is_not_an_absent_checkpoint(gcs, monkeypatch, dead_address, use):
    with pytest.raises(errors.FailedPreconditionError, match="bucket's name"):
        use("gs://no-such-bucket/runs")
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://{dead_address}")
    with pytest.raises(errors.UnavailableError, match="endpoint"):
        use(gcs.url)


@pytest.mark.parametrize("use", USES)
def test_a_refusal_is_not_retried_and_names_the_credentials(gcs, proxy, use):
    proxy.fault = lambda request: 403
    with pytest.raises(errors.FailedPreconditionError, match="GOOGLE_APPLICATION_CREDENTIALS"):
        use(gcs.url)
    assert len(proxy.requests) == 1


def test_a_token_is_sent_and_its_refusal_names_the_role(gcs, proxy):
    from google.oauth2.credentials import Credentials

    url = f"{gcs.new_bucket('private')}/ckpt"
    object_store.buckets_for(url)._fs.credentials.connect(Credentials("dummy-token"))
    proxy.fault = lambda request: 403 if request.action == "write" else None
    with pytest.raises(errors.FailedPreconditionError, match=r"roles/storage\.objectAdmin"):
        checkpoint.write(url, STATE)
    assert {each.headers["Authorization"] for each in proxy.requests} == {"Bearer dummy-token"}


def test_no_name_is_written_twice_in_a_second(gcs, proxy, monkeypatch):
    monkeypatch.setattr("cluster.storage.gcs.REWRITE_SECONDS", 1.0)
    with Checkpointer(gcs.new_bucket("paced"), keep=1) as checkpoints:
        for step in (1, 2, 3):
            checkpoints.save(step, STATE)
    assert 429 not in {each.answer for each in proxy.requests}
    writes = collections.Counter(each.key for each in proxy.requests if each.action == "write")
    repeated = {key: count for key, count in writes.items() if count > 1 and "lease" not in key}
    assert repeated == {"checkpoint": 3, "podslice.json": 3}


@pytest.mark.parametrize(
    ("first_answer", "error"),
    [
        pytest.param(429, errors.AlreadyExistsError, id="a-throttled-write-did-not-happen"),
        pytest.param("lose the answer", UnsureError, id="an-unanswered-one-may-have"),
    ],
)
def test_a_rival_between_two_tries_is_not_overwritten(gcs, proxy, first_answer, error):
    def overtake(request):
        writes = [each for each in proxy.requests if each.action == "write"]
        if request.action == "write" and len(writes) == 1:
            return first_answer
        if request.action == "write":
            gcs.put("file", b"same")

    proxy.fault = overtake
    with pytest.raises(error):
        object_store.buckets_for(gcs.url).put(f"{gcs.url}/file", b"same", ABSENT)
    assert 412 in {each.answer for each in proxy.requests}


def test_a_zonal_bucket_is_refused_before_anything_is_written(gcs, proxy):
    with pytest.raises(errors.FailedPreconditionError, match=r"zonal bucket.*regional"):
        checkpoint.write(f"{gcs.new_bucket('zonal')}/ckpt", STATE)
    assert "write" not in {each.action for each in proxy.requests}


def test_more_parts_than_one_composition_takes(gcs, monkeypatch):
    monkeypatch.setattr(parts, "PART_BYTES", 100)
    content = np.random.default_rng(0).bytes(100 * 70 + 1)
    files.replace_file(f"{gcs.url}/file", content)
    assert (gcs.get("file"), gcs.names()) == (content, ["file"])


def test_bytes_that_change_on_the_way_are_refused(gcs, proxy):
    proxy.fault = lambda request: "flip a bit" if ".data-" in request.key and request.size else None
    with pytest.raises(errors.FailedPreconditionError, match="CRC32C"):
        checkpoint.write(f"{gcs.url}/ckpt", {"w": np.arange(1000)})
    assert gcs.names() == []


def test_a_listing_has_all_its_pages(gcs):
    names = [f"{number:04d}" for number in range(1001)]
    for name in names:
        gcs.put(name, b"x")
    assert files.storage_for(gcs.url).names_in(gcs.url) == names
    assert len(object_store.buckets_for(gcs.url).starting_with(f"{gcs.url}/")) == 1001


def test_a_missing_extra_is_named(gcs, monkeypatch):
    object_store._connect.cache_clear()
    monkeypatch.delitem(sys.modules, "cluster.storage.gcs")
    monkeypatch.setitem(sys.modules, "gcsfs.core", None)
    with pytest.raises(errors.FailedPreconditionError, match=r"pip install 'podslice\[gcs\]'"):
        checkpoint.open(gcs.url)
