"""PyTorch's leaves, in one process."""

import copy
from collections import OrderedDict

import ml_dtypes
import numpy as np
import pytest

from cluster import checkpoint
from cluster.checkpoint import Checkpointer
from cluster.core.errors import InvalidArgumentError

torch = pytest.importorskip("torch")

DTYPES = [
    *("bool", "uint8", "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"),
]


def test_every_dtype_goes_between_pytorch_and_numpy(tmp_path):
    values = np.array([[0, 1, 2], [3, 4, 6]])
    arrays = {name: values.astype(getattr(ml_dtypes, name, name)) for name in DTYPES}
    tensors = {name: torch.tensor(values).to(getattr(torch, name)) for name in DTYPES}
    checkpoint.save(tmp_path / "torch", tensors)
    checkpoint.save(tmp_path / "numpy", arrays)
    as_numpy = checkpoint.restore(tmp_path / "torch", arrays)
    as_torch = checkpoint.restore(tmp_path / "numpy", tensors)
    for name in DTYPES:
        assert as_numpy[name].tobytes() == arrays[name].tobytes(), name
        assert as_torch[name].dtype == tensors[name].dtype
        assert as_torch[name].tolist() == tensors[name].tolist(), name


def test_jax_and_pytorch_restore_each_other(tmp_path):
    jnp = pytest.importorskip("jax.numpy")
    weights = torch.linspace(-3, 3, 12).reshape(3, 4).bfloat16()
    checkpoint.save(tmp_path / "torch", {"w": weights})
    array = checkpoint.restore(tmp_path / "torch", {"w": jnp.zeros((3, 4), jnp.bfloat16)})["w"]
    checkpoint.save(tmp_path / "jax", {"w": array * 2})
    assert torch.equal(checkpoint.restore(tmp_path / "jax", {"w": weights})["w"], weights * 2)


def test_views_and_parameters_come_back_as_they_were_when_the_save_began(tmp_path):
    base = torch.randn(300, 200)
    state = {
        "transposed": base.T,
        "strided": base.bfloat16()[::2, 1::3],
        "expanded": base[0].expand(400, 200),
        "conjugate": torch.complex(base, base).conj(),
        "negated": torch.complex(base, base).conj().imag,
        "channels last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "scalar": torch.tensor(1.5, dtype=torch.bfloat16),
        "empty": torch.zeros(0, 3, dtype=torch.bfloat16),
        "trained": torch.nn.Parameter(base),
        "frozen": torch.nn.Parameter(base.clone(), requires_grad=False),
        "needs a gradient": torch.ones(2, requires_grad=True),
    }
    expected = {name: each.detach().clone() for name, each in state.items()}
    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, state)
        base.zero_()
        step, back = checkpoints.restore(state)
    assert step == 1
    assert not base.any()
    assert base.untyped_storage().resizable()
    for name, each in state.items():
        assert torch.equal(back[name], expected[name]), name
        assert (type(back[name]), back[name].requires_grad) == (type(each), each.requires_grad)
    assert back["channels last"].stride() == state["channels last"].stride()


def test_a_model_on_the_meta_device_is_restored_cast_and_exported(tmp_path):
    from safetensors.torch import load_file

    def make():
        return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))

    saved = make().state_dict()
    checkpoint.save(tmp_path / "model", saved)
    with torch.device("meta"):
        model = make().bfloat16()
    back = checkpoint.restore(tmp_path / "model", model.state_dict(), cast=True)
    assert type(back) is OrderedDict
    assert back._metadata == saved._metadata
    model.load_state_dict(back, assign=True)
    assert torch.equal(model[0].weight, saved["0.weight"].bfloat16())
    checkpoint.export(tmp_path / "out", saved, dtype=torch.bfloat16)
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), dict(back))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        pytest.param(lambda: torch.eye(2).to_sparse(), "to_dense", id="sparse"),
        pytest.param(lambda: torch.ones(2, device="meta"), "no values", id="meta"),
        pytest.param(lambda: torch.nn.UninitializedParameter(), "lazy module", id="lazy"),
        pytest.param(lambda: torch.empty(2, dtype=torch.uint4), "torch.uint4", id="packed"),
        pytest.param(
            lambda: torch.ones(2).as_subclass(type("Tagged", (torch.Tensor,), {})),
            "Tagged",
            id="subclass",
        ),
    ],
)
def test_what_could_not_be_restored_is_refused(tmp_path, make, message):
    with pytest.raises(InvalidArgumentError, match=f"'w'.*{message}"):
        checkpoint.save(tmp_path / "c", {"w": make()})


def trainer(name, options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 2), torch.nn.Linear(2, 2))
    groups = [{"params": model[0].parameters()}, {"params": model[1:].parameters(), "lr": 0.02}]
    optimizer = getattr(torch.optim, name)(groups, lr=0.1, **options)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)

    def step():
        optimizer.zero_grad()
        model[:2](torch.ones(3)).square().sum().backward()  # the last layer never gets any state
        for each in model[:2].parameters() if name == "SparseAdam" else ():
            each.grad = each.grad.to_sparse()
        optimizer.step()
        schedule.step()

    return {"model": model, "optimizer": optimizer, "schedule": schedule}, step


def state_of(parts):
    return {name: each.state_dict() for name, each in parts.items()}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        pytest.param("AdamW", {"amsgrad": True}, id="tuples-none-and-bools"),
        pytest.param("Adam", {"fused": True}, id="fused"),
        pytest.param("SGD", {"momentum": 0.9}, id="no-step"),
        pytest.param("SGD", {}, id="no-state"),
        pytest.param("Adagrad", {}, id="state-from-the-start"),
        pytest.param("Adafactor", {}, id="shapes-of-no-parameter"),
        pytest.param("SparseAdam", {}, id="python-step"),
    ],
)
def test_a_new_optimizer_goes_on_as_the_saved_one_does(tmp_path, name, options):
    parts, step = trainer(name, options)
    step()
    new_parts, new_step = trainer(name, options)
    like = state_of(new_parts)
    had = list(like["optimizer"]["state"])
    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, state_of(parts))
        _, back = checkpoints.restore(like)
    assert list(like["optimizer"]["state"]) == had
    assert back["optimizer"]["param_groups"] == state_of(parts)["optimizer"]["param_groups"]
    torch.testing.assert_close(back["optimizer"]["state"], state_of(parts)["optimizer"]["state"])
    for key, each in new_parts.items():
        each.load_state_dict(back[key])
    for _ in range(2):
        step()
        new_step()
    torch.testing.assert_close(
        new_parts["model"].state_dict(), parts["model"].state_dict(), rtol=0, atol=0
    )


def test_new_optimizers_find_their_own_state_under_any_name(tmp_path):
    parts, step = trainer("Adam", {})
    fresh = parts["optimizer"].state_dict()
    step()
    first = copy.deepcopy(parts["optimizer"].state_dict())
    step()
    second = parts["optimizer"].state_dict()
    checkpoint.save(tmp_path / "c", {"state": [first, second], "unused": fresh})
    back = checkpoint.restore(tmp_path / "c", {"state": [fresh, fresh], "unused": fresh})
    renamed = checkpoint.restore(tmp_path / "c", fresh, rename=lambda name: f"state/1/{name}")
    torch.testing.assert_close(
        [each["state"] for each in (*back["state"], back["unused"], renamed)],
        [first["state"], second["state"], {}, second["state"]],
    )
