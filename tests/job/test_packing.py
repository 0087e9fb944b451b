import pickle

import ml_dtypes
import numpy as np
import pytest

from actors.packing import Sealed, pack, unpack
from cluster.comm.mailbox import Message


def carried(packed):
    message = unpack(pickle.loads(pickle.dumps(packed, 5)))
    is_sealed = isinstance(message.payload, Sealed)
    return message._replace(payload=message.payload.open()) if is_sealed else message


@pytest.mark.parametrize(
    ("array", "is_packed"),
    [
        pytest.param(np.arange(6.0).reshape(2, 3).T, True, id="transposed"),
        pytest.param(np.array(True), True, id="scalar"),
        pytest.param(np.zeros((0, 3), np.int8), True, id="empty"),
        pytest.param(np.arange(40_000), True, id="several-slices"),
        pytest.param(np.arange(3, dtype=">i4"), False, id="big-endian"),
        pytest.param(np.ones(3, ml_dtypes.bfloat16), False, id="bfloat16"),
        pytest.param(np.array([b"a\0"], object), False, id="strings"),
        pytest.param(np.array(["2026-01-01"], "M8[D]"), False, id="dates"),
        pytest.param(np.ma.array([1, 2], mask=[0, 1]), False, id="subclass"),
        pytest.param(np.zeros(1 << 17), False, id="large"),
    ],
)
def test_an_array_arrives_as_it_was_sent(array, is_packed):
    message = Message(1, "main", 2, 3, "signature", [array])
    packed = pack(message)
    assert isinstance(packed[0], bytes) == is_packed
    *head, [arrived] = carried(packed)
    assert head == [1, "main", 2, 3, "signature"]
    np.testing.assert_array_equal(arrived, array, strict=True)
    assert not (is_packed and arrived.flags.writeable)


@pytest.mark.parametrize("payload", [None, [], [1], {}, 0])
def test_other_payloads_are_left_alone(payload):
    assert carried(pack(Message(1, "main", 2, 3, "signature", payload))).payload == payload


def test_whoever_holds_a_workers_handle_loads_no_runtime(run_python):
    run_python("""
        import sys
        import actors.system, actors.worker
        assert not {"cluster.eager", "cluster.checkpoint"} & sys.modules.keys()
        import actors.transport, cluster.runtime.work
        assert not {"cluster.config.models", "ruamel.yaml"} & sys.modules.keys()
        foreign = {f"cluster.checkpoint.formats.{name}.reader" for name in ("orbax", "torch")}
        assert "cluster.checkpoint.opening" in sys.modules and not foreign & sys.modules.keys()
    """)
