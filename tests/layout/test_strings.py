import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster import Layout, Mesh, errors

CPU = "/job:w/task:0/device:CPU:"
HALF = f"m|a=2,b=2|7,6,5,4|5,4|{CPU}0,{CPU}1"
ALL = ",".join(f"{CPU}{i}" for i in range(4))


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        pytest.param(HALF, HALF, id="ids-as-given"),
        pytest.param(f"{HALF}|", HALF, id="empty-optional-field"),
        pytest.param(f"{HALF}||use_xla_spmd", f"{HALF}|use_xla_spmd", id="flag-after-empty"),
        pytest.param(f"{HALF}|{ALL}|use_xla_spmd", f"{HALF}|{ALL}|use_xla_spmd", id="both"),
        pytest.param("|a=1|*GPU", "|a=1|0|0|/job:localhost/task:0/device:GPU:0", id="short"),
    ],
)
def test_mesh_prints_its_canonical_form(text, canonical):
    assert Mesh.from_string(text).to_string() == canonical


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("m|a=2junk|*CPU", "not a whole number"),
        ("m|a=0|*CPU", "1 or more"),
        ("m|a=99999,b=99999|*CPU", "at most"),
        ("m|any=2|*CPU", "cannot name"),
        ("m|a=2|0||", "1 global ids"),
        ("/job:w/device:CPU:0", "not a mesh device"),
    ],
)
def test_bad_mesh_names_the_cause(text, cause):
    with pytest.raises(errors.InvalidArgumentError, match=cause):
        Mesh.from_string(text)


def test_a_spec_without_its_comma_is_refused_not_dropped():
    with pytest.raises(errors.InvalidArgumentError, match="comma after 'b'"):
        Layout.from_string(f"sharding_specs:a,b mesh:{HALF}")


def test_meshes_are_values_and_the_order_of_axes_counts():
    mesh = Mesh({"a": 2, "b": 3})
    assert {mesh: 1}[pickle.loads(pickle.dumps(mesh))] == 1
    assert mesh != Mesh({"b": 3, "a": 2})
    with pytest.raises(TypeError, match="cannot change"):
        mesh.axes["a"] = 4


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.data())
def test_a_mangled_layout_is_refused_or_round_trips(data):
    text = data.draw(st.sampled_from([f"parted:b,any, mesh:{HALF}", f"maximal:true, mesh:{CPU}0"]))
    start = data.draw(st.integers(0, len(text)))
    insert = data.draw(st.text("|,=*: /ab019-\u0663\n", max_size=3))
    try:
        layout = Layout.from_string(
            text[:start] + insert + text[start + data.draw(st.integers(0, 4)) :]
        )
    except errors.InvalidArgumentError:
        return
    assert Layout.from_string(layout.to_string()) == layout
