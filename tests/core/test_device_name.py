import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.core.device_name import DeviceName
from cluster.core.errors import InvalidArgumentError

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)
words = st.sampled_from(["w", "Worker_2", "TPU_SYSTEM", "cpu"])
numbers = st.none() | st.integers(0, 2**31 - 1)


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        pytest.param("LOG:3", "/device:LOG:3", id="local"),
        pytest.param("/task:02/job:a/job:b", "/job:b/task:2", id="any-order-last-wins"),
        pytest.param("/gpu:4/device:TPU", "/device:TPU:*", id="device-part-resets-id"),
        pytest.param("/cpu:5", "/device:CPU:5", id="legacy-changes-case"),
        pytest.param("/device:gpu:5", "/device:gpu:5", id="others-keep-case"),
        pytest.param("/task:1/task:*/device:*:2", "", id="star-unsets"),
        pytest.param("/task:" + "0" * 5000 + "1", "/task:1", id="leading-zeros"),
    ],
)
def test_canonical_form(text, canonical):
    assert str(DeviceName.parse(text)) == canonical


@pytest.mark.parametrize(
    "text",
    ["LOG", "LOG:*", "/job:a/", "/tpu:1", "/task:2\n", "/task:2147483648", "/job:ü", None, 0],
)
def test_malformed_name_is_refused(text):
    with pytest.raises(InvalidArgumentError):
        DeviceName.parse(text)


def test_huge_number_is_refused():
    with pytest.raises(InvalidArgumentError, match="too large"):
        DeviceName.parse("/task:" + "9" * 5000)


@pytest.mark.parametrize("fields", [{"job": "tiny-lm"}, {"task": -1}, {"id": True}, {"type": ""}])
def test_fields_are_checked_at_birth(fields):
    with pytest.raises(InvalidArgumentError):
        DeviceName(**fields)


@seeded
@given(st.builds(DeviceName, st.none() | words, numbers, numbers, words, numbers))
def test_printed_name_parses_back(name):
    assert DeviceName.parse(str(name)) == name


@seeded
@given(st.lists(st.sampled_from(["/", ":", "*", "job", "/device:", "/cpu:", "7", "é"])))
def test_any_text_is_refused_or_has_a_stable_form(pieces):
    try:
        canonical = str(DeviceName.parse("".join(pieces)))
    except InvalidArgumentError:
        return
    assert str(DeviceName.parse(canonical)) == canonical


def test_partial_name_matches_on_its_set_fields():
    full = DeviceName.parse("/job:w/replica:0/task:1/device:CPU:0")
    fits = [DeviceName.parse(text).matches(full) for text in ("", "CPU:0", "/task:0", "CPU:1")]
    assert fits == [True, True, False, False]
