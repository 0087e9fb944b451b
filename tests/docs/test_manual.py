"""The manual's code blocks run, page by page and in order, and its links lead somewhere.

A block that starts with `# NAME.py` or `# NAME.yaml` is saved as that file. One that follows a
comment `<!-- Needs ... -->` is only parsed. `STAND_INS` has what a page leaves to its reader.
"""

import inspect
import re
import runpy
import shlex
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import typer

from cluster import Context, checkpoint, graph, ops, start
from cluster.cli.app import app
from cluster.config import load_config

ROOT = Path(__file__).parents[2]
PAGES = sorted(str(p.relative_to(ROOT)) for p in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
BLOCK = re.compile(r"^(<!-- Needs .*-->\n)?```(\w*)\n((?:.*\n)*?)```$", re.MULTILINE)
STARTER = "def main(worker, steps, rate=0):\n    worker.report(1, rate=rate)\n"
SAVING = "    worker.checkpoints.save(steps, {'w': 1})\n"
X = np.ones((4, 4), np.float32)


def training():
    Path("train.py").write_text(STARTER + SAVING)
    Path("job.yaml").write_text("program: train.py:main\ncheckpoints: {directory: runs/job}")
    return {
        "steps": 2,
        "state": {"w": X},
        "like": {"w": X},
        "params": {"w": X},
        "initial": X,
        "first": X,
        "second": X,
        "batch": X,
        "initial_state": lambda worker: {"w": X},
        "train": lambda state: state,
        "update": lambda w: w + 1,
        "generate": str,
        "ops": ops,
        "checkpoint": checkpoint,
    }


def saved_run():
    with checkpoint.Checkpointer("runs/lm") as checkpoints:
        checkpoints.save(1, {"params": {"w": X, "out": {"w": X}}, "moments": X})
    checkpoint.write("runs/tiny-lm/ckpt-200", {"w": X})
    Path("runs/tiny-lm/checkpoint").write_text('model_checkpoint_path: "ckpt-200"')
    return {"like": {"w": X}, "evaluate": lambda params: params["w"].sum()}


def in_jax():
    import jax

    return {
        "jax": jax,
        "jnp": jax.numpy,
        "NamedSharding": jax.NamedSharding,
        "PartitionSpec": jax.P,
        "mesh": jax.make_mesh((1,), ("data",)),
        "steps": 100,
        "initialize": lambda: {"w": jax.numpy.zeros((1024, 64), "bfloat16")},
        "batch": float,
        "train": lambda state, batch: state,
        "JOB": {"backend": "jax", "mesh": {"data": 1}},
    }


def in_torch():
    torch = pytest.importorskip("torch")
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters())

    def train(step):
        model(torch.ones(2)).sum().backward()
        optimizer.step()

    train(0)
    Path("old").mkdir()
    torch.save(
        {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "old/step-5000.pt"
    )
    return {"torch": torch, "model": model, "optimizer": optimizer, "train": train, "steps": 100}


def with_models():
    from tensorflow.compat import v1

    with v1.Graph().as_default() as built, v1.Session() as session:
        names = ("x", "y", "images", "labels", "input")
        fed = {name: v1.placeholder_with_default(X, [None, 4], name) for name in names}
        out = v1.identity(sum(v1.reduce_mean(x, 0, keepdims=True) for x in fed.values()), "out")
        frozen = built.as_graph_def()
        frozen.node.add(name="logits", op="Identity", input=["out"], attr={"T": {"type": 1}})
        Path("frozen.pb").write_bytes(frozen.SerializeToString())
        Path("model.pb").write_bytes(frozen.SerializeToString())
        w = v1.Variable(X, name="w", use_resource=True)
        logits = v1.matmul(out, w, name="logits")
        v1.reduce_mean(logits, name="loss")
        v1.group(w.assign_add(X), name="train")
        session.run(v1.global_variables_initializer())
        for folder, key in {
            "model": "x",
            "exports/ranker": "features",
            "exports/resnet": "images",
        }.items():
            tensor = fed.get(key, fed["x"])
            v1.saved_model.simple_save(session, folder, {key: tensor}, {"logits": logits})
    np.save("image.npy", X)
    np.savez("batch.npz", features=X)
    arrays = dict.fromkeys(("batch", "labels", "images", "features"), X)
    others = {"graph": graph, "np": np, "ops": ops, "context": Context(), "label": 0}
    return arrays | others | {"jax": in_jax()["jax"]}


STAND_INS = {
    "docs/guides/evaluation.md": saved_run,
    "docs/guides/orbax.md": in_jax,
    "docs/guides/pytorch.md": in_torch,
    "docs/guides/runs.md": lambda: training() | {"train": lambda state: (state, 0.5)},
    "docs/reference/ckpt-command.md": saved_run,
    "docs/reference/jax.md": in_jax,
    **{f"docs/graphs/{page}.md": with_models for page in ("README", "jax", "optimize", "sessions")},
}


def run_python_block(code, names, request):
    job = {"hosts": 2, "mesh": {"data": 1, "model": 2}} if "model" in code else {"hosts": 2}
    job = names.get("JOB", job) | {"checkpoints": {"directory": f"runs/job-{len(names)}"}}
    if "start(" in code:
        request.getfixturevalue("podslice_ray")
    if re.search(r"^\w+ = worker\.", code, re.MULTILINE):
        with start(job, in_process=True) as started:
            started.run(lambda worker: exec(code, names | {"worker": worker}))
        return
    exec(code, names)
    for name in re.findall(r"^def (main|test_\w+)\(", code, re.MULTILINE):
        wanted = inspect.signature(function := names.pop(name)).parameters
        if name != "main":
            function(*map(request.getfixturevalue, wanted))
        else:
            with start(job, in_process=True) as started:
                started.run(function, *[2] * ("steps" in wanted))


def commands(kind, code):
    for line in code.replace("\\\n", "").splitlines():
        if kind == "sh" or line.startswith("$ "):
            yield shlex.split(line.removeprefix("$ ").partition(" | ")[0], comments=True)


def parse_only(words):
    if words[0] == "podslice":
        command, words = typer.main.get_command(app), words[1:]
        while hasattr(command, "commands"):
            command, words = command.commands[words[0]], words[1:]
        command.make_context(command.name, words)
    elif words[0].startswith("scripts/"):
        assert all((ROOT / word).is_file() for word in words if "/" in word)


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search((ROOT / p).read_text("utf-8"))])
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch, podslice, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SCRATCH", str(tmp_path))
    names = STAND_INS.get(page, training)()
    for needs, kind, code in BLOCK.findall((ROOT / page).read_text("utf-8")):
        if file := re.match(r"# (\S+\.(py|yaml))\n", code):
            Path(file[1]).write_text(code)
        if kind == "yaml":
            Path("block.yaml").write_text(code)
            load_config("block.yaml")
        elif kind == "python" and (needs or file):
            compile(code, page, "exec")
        elif kind == "python":
            run_python_block(code, names, request)
        for words in commands(kind, code) if kind in ("sh", "console") else ():
            if needs:
                parse_only(words)
            else:
                assert words[0] == "podslice"
                done = podslice(*words[1:], timeout=240)
                assert done.returncode == 0, done.stdout + done.stderr


def prose(path):
    return BLOCK.sub("", path.read_text("utf-8"))


def anchors(path):
    titles = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    for link in re.findall(r"\]\((?!https://)([^)\s]+)\)", re.sub("`.*?`", "", prose(ROOT / page))):
        file, _, anchor = link.partition("#")
        yield ((ROOT / page).parent / file).resolve() if file else ROOT / page, anchor


@pytest.mark.parametrize("page", PAGES)
def test_the_links_of_a_page_lead_somewhere(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_every_page_is_linked_from_another():
    linked = {file for page in PAGES for file, _ in links(page) if file != ROOT / page}
    assert [page for page in PAGES if ROOT / page not in linked] == []


def test_the_generated_pages_are_current():
    script = SimpleNamespace(**runpy.run_path(str(ROOT / "scripts" / "generate_reference.py")))
    for file, make in script.PAGES.items():
        assert (script.FOLDER / file).read_text("utf-8") == make()
