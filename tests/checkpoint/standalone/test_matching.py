"""What a restore takes: `rename`, `cast`, `missing`, mismatches, `Json` and `PerHost`."""

import logging
import re

import ml_dtypes
import numpy as np
import pytest

from cluster import checkpoint, errors
from cluster.checkpoint import Checkpointer, Json, PerHost

W, B = np.arange(6, dtype=np.float32).reshape(2, 3) / 7, np.arange(3, dtype=np.float32)


@pytest.fixture(params=["by step", "by path"])
def restore(request, folder, caplog):
    """Saves a state, and restores it by one of the two calls, which must act alike."""
    caplog.set_level(logging.INFO, "podslice")

    def save_and_restore(state, like, **options):
        if request.param == "by path":
            return checkpoint.restore(checkpoint.save(folder / "ckpt", state), like, **options)
        with Checkpointer(folder) as checkpoints:
            checkpoints.save(1, state)
            return checkpoints.restore(like, step=1, **options)[1]

    return save_and_restore


@pytest.mark.parametrize(
    "rename",
    [{"dense/w": "fc.w"}, lambda name: name.replace("dense/", "fc.")],
    ids=["dict", "call"],
)
def test_rename_goes_from_a_leafs_name_to_the_stored_one(restore, rename, caplog):
    like = {"dense": {"w": 0 * W}, "b": 0 * B}
    back = restore({"fc.w": W, "b": B, "moment": B}, like, rename=rename)
    np.testing.assert_equal(back, {"dense": {"w": W}, "b": B})
    assert not like["b"].any()
    assert "also holds 'moment', left unread" in caplog.text


def test_two_leaves_can_take_one_stored_tensor(restore):
    back = restore({"embed": W}, {"embed": 0 * W, "head": 0 * W}, rename={"head": "embed"})
    np.testing.assert_equal(back, {"embed": W, "head": W})
    assert not np.shares_memory(back["embed"], back["head"])


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        pytest.param({"old": "new"}, "maps a leaf's name to the stored name", id="backwards"),
        pytest.param(lambda name: None, "gives None for 'new'", id="no-name"),
        pytest.param("old", "a function or a dict", id="text"),
    ],
)
def test_a_wrong_rename_is_explained(restore, rename, message):
    with pytest.raises(errors.InvalidArgumentError, match=message):
        restore({"old": W}, {"new": W}, rename=rename)


@pytest.mark.parametrize(
    ("stored", "like"),
    [
        pytest.param({"params": {"w": W, "b": B}}, {"w": W, "b": B}, id="stored-has-a-prefix"),
        pytest.param({"w": W, "b": B}, {"model": {"w": W, "b": B}}, id="like-has-a-prefix"),
        pytest.param({"h.0.w": W, "h.1.w": B}, {"h": [{"w": W}, {"w": B}]}, id="dots"),
        pytest.param(
            {"module.a.w": W, "module.a.b": B}, {"net": {"a": {"w": W, "b": B}}}, id="all"
        ),
        pytest.param({"weights": W, "b": B}, {"weight": W, "b": B}, id="one-letter"),
    ],
)
def test_a_mismatch_names_both_sides_and_a_rename_that_works(restore, stored, like):
    with pytest.raises(errors.NotFoundError, match=r"lacks '.*, but holds '") as caught:
        restore(stored, like)
    rename = eval(re.search("try rename=(.*), or pass", str(caught.value))[1])
    np.testing.assert_equal(restore(stored, like, rename=rename), like)


def test_no_rename_is_offered_between_a_leaf_and_a_nest(restore):
    with pytest.raises(errors.NotFoundError, match="but holds 'loader': restore under the names"):
        restore({"loader": Json({"row": 1})}, {"loader": {"row": 0}})


def test_a_mismatch_is_never_taken_for_damage(folder):
    with Checkpointer(folder) as checkpoints:
        checkpoints.save(1, {"kernel": W})
        checkpoints.save(2, {"bias": B})
        with pytest.raises(errors.NotFoundError, match="ckpt-2 lacks 'kernel', but holds 'bias'"):
            checkpoints.restore({"kernel": W})


def test_only_a_plain_resume_must_take_everything(folder):
    with Checkpointer(folder) as checkpoints:
        checkpoints.save(1, {"w": W, "moment": B})
        with pytest.raises(errors.InvalidArgumentError, match=r"also holds 'moment'.* its `step`"):
            checkpoints.restore({"w": W})
        for options in ({"step": 1}, {"cast": True}, {"missing": "keep"}, {"rename": str}):
            np.testing.assert_equal(checkpoints.restore({"w": 0 * W}, **options), (1, {"w": W}))


def test_missing_keeps_what_is_not_stored(restore, caplog):
    like = {"w": 0 * W, "head": B, "cursor": Json([1]), "seed": PerHost(3)}
    back = restore({"w": W}, like, missing="keep")
    np.testing.assert_equal(back["w"], W)
    assert all(back[name] is like[name] for name in ("head", "cursor", "seed"))
    assert "lacks 'cursor', 'head', 'seed', so those keep their values" in caplog.text


def test_a_cast_must_be_asked_for_and_changes_no_integer(restore, caplog):
    state = {"w": W, "n": np.array([1, 300])}
    like = {"w": W.astype(ml_dtypes.bfloat16), "n": np.zeros(2, np.int16)}
    with pytest.raises(errors.InvalidArgumentError, match=r"float32\[2, 3\].*pass cast=True"):
        restore({"w": W}, {"w": like["w"]})
    back = restore(state, like, cast=True)
    assert (back["w"].dtype, back["w"].tobytes()) == (like["w"].dtype, like["w"].tobytes())
    assert (back["n"].dtype, back["n"].tolist()) == (np.int16, [1, 300])
    assert re.search("cast '[wn]', '[wn]'", caplog.text)
    with pytest.raises(errors.InvalidArgumentError, match=r"'n'.* values that int8 cannot"):
        restore(state, {"n": np.zeros(2, np.int8)}, cast=True)
    with pytest.raises(errors.InvalidArgumentError, match=r"\[2, 3\] in .*\[3, 2\] here"):
        restore(state, {"w": W.T}, cast=True)


def test_json_comes_back_whatever_its_form_in_like(restore):
    generator = np.random.default_rng(5)
    values = [None, [], {"a/b": [1.5, True, "é\0\ud800"], "": {}}, generator.bit_generator.state]
    like = [Json({"other": 1})] * len(values)
    assert [each.value for each in restore(list(map(Json, values)), like)] == values
    back = restore({"own": PerHost({"row": 7})}, {"own": PerHost()})["own"]
    assert (back.value, back.values) == ({"row": 7}, [{"row": 7}])


def cycle():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize("value", [(1, 2), {1: 2}, [{3}], b"x", np.ones(2), cycle()], ids=repr)
@pytest.mark.parametrize("kind", [Json, PerHost])
def test_what_json_would_not_give_back_is_refused(folder, kind, value):
    with pytest.raises(errors.InvalidArgumentError, match="cannot save 'cursor': JSON"):
        checkpoint.save(folder / "ckpt", {"cursor": kind(value)})
    assert not folder.exists()


@pytest.mark.parametrize(
    ("saved", "like"),
    [(Json(1), PerHost()), (PerHost(1), Json()), (W, Json()), ("text", Json()), (Json(1), W)],
)
def test_one_kind_of_leaf_is_not_taken_for_another(restore, saved, like):
    with pytest.raises(errors.InvalidArgumentError, match="'leaf'"):
        restore({"leaf": saved}, {"leaf": like})


def test_per_host_values_outlive_a_change_of_hosts(folder, thread_job):
    def program(worker):
        worker.save(folder / "ckpt", {"own": PerHost([worker.index] * worker.index)})
        return worker.restore(folder / "ckpt", {"own": PerHost()})["own"].value

    assert thread_job(hosts=3).run(program) == [[], [1], [2, 2]]
    back = checkpoint.restore(folder / "ckpt", {"own": PerHost()})
    assert back["own"].values == [[], [1], [2, 2]]
    with pytest.raises(errors.FailedPreconditionError, match="by 3 hosts and restored by 1"):
        back["own"].value  # noqa: B018
    with pytest.raises(errors.FailedPreconditionError, match=r"share out `.values`"):
        checkpoint.save(folder / "again", back)


def test_json_that_differs_between_hosts_is_refused(folder, thread_job):
    with pytest.raises(errors.InvalidArgumentError, match=r"'at' has different values.* PerHost"):
        thread_job(hosts=2).run(lambda w: w.save(folder / "ckpt", {"at": Json(w.index)}))
