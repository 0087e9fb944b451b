"""`podslice graph`: look into, upgrade and run TensorFlow's graphs, with no Ray or TensorFlow."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from json import dumps
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cluster.cli import graph_text
from cluster.cli.ckpt import Json
from cluster.cli.reporting import printable, reporting_errors, say
from cluster.core.errors import InvalidArgumentError
from cluster.core.wording import some

if TYPE_CHECKING:
    from cluster.core.protos.saved_model_pb2 import TensorInfo
    from cluster.graph.model import Graph

_PATH_HELP = "A .pb, .pbtxt or .meta file, or a SavedModel's folder."
Model = Annotated[str, typer.Argument(metavar="PATH", help=_PATH_HELP)]
Tags = Annotated[
    list[str] | None,
    typer.Option("--tag", metavar="TAG", help="Choose a SavedModel's MetaGraph. Repeatable."),
]

graph = typer.Typer(
    name="graph",
    help="Show, upgrade and run TensorFlow graphs and SavedModels.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


@graph.command()
@reporting_errors
def show(
    path: Model,
    dot: Annotated[bool, typer.Option("--dot", help="Print a picture in Graphviz's DOT.")] = False,
    tags: Tags = None,
    json: Json = False,
) -> None:
    """List a model's signatures and ops, and what would not run."""
    from cluster.cli.graph_dot import picture
    from cluster.graph.codec import decode
    from cluster.graph.running import missing_kernels
    from cluster.graph.running.coverage import obstacles
    from cluster.graph.running.feeds import find_feed
    from cluster.graph.running.pruning import PLACEHOLDERS

    if dot and json:
        raise InvalidArgumentError("--dot and --json are two forms of output: give one")
    g = _load(path, tags, allow_custom_ops=True)
    module = decode(g.graph_def)
    missing = missing_kernels(module)
    if dot:
        print(picture(module, missing))
        return
    census = _census(g)
    used = {source for node in module.main.nodes.values() for source in node.sources()}
    report = {
        "path": path,
        "tags": g.tags,
        **census,
        "checkpoint": g.restore and g.restore.prefix,
        "assets": sorted(set(g.assets.values())),
        "init_ops": g.init_ops,
        "signatures": {
            name: {
                "inputs": {key: _described(each.inputs[key]) for key in sorted(each.inputs)},
                "outputs": {key: _described(each.outputs[key]) for key in sorted(each.outputs)},
            }
            for name, each in g.signatures.items()
        },
        "placeholders": {
            node.name: _typed(node.proto.attr["dtype"].type, find_feed(module, node.name).shape)
            for node in module.main.nodes.values()
            if node.op in (*PLACEHOLDERS, "PlaceholderWithDefault")
        },
        "ends": [name for name in module.main.nodes if name not in used],
        "missing_kernels": {op: list(missing[op]) for op in sorted(missing)},
        "fallback_obstacles": obstacles(missing),
        "custom_ops": [op for op in census["ops"] if not module.knows(op)],
    }
    print(dumps(report) if json else graph_text.overview(report))


@graph.command()
@reporting_errors
def upgrade(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help=_PATH_HELP)],
    target: Annotated[str, typer.Argument(metavar="TARGET", help="Likewise. It may be SOURCE.")],
    tpu_only: Annotated[
        bool, typer.Option("--tpu-only", help="Upgrade only the flow tagged _tpu_replicate.")
    ] = False,
    optimize: Annotated[bool, typer.Option("--optimize", help="Optimize the result.")] = False,
    keep: Annotated[
        list[str] | None,
        typer.Option("--keep", metavar="NAME", help="What --optimize must keep. Repeatable."),
    ] = None,
    tags: Tags = None,
    json: Json = False,
) -> None:
    """Turn V1 control flow into If and While, and name shared resources."""
    from cluster import graph as graphs

    if keep and not optimize:
        raise InvalidArgumentError("--keep is for optimizing: add --optimize")
    before = _load(source, tags)
    after = graphs.upgrade(before, tpu_only=tpu_only)
    named = sorted(_shared_names(after) - _shared_names(before))
    if optimize:
        after = graphs.optimize(after, [*keep, *_signature_tensors(after)] if keep else None)
    with _saying_warnings():
        graphs.save(after, target)
    report = {
        "source": source,
        "target": target,
        "before": _census(before),
        "after": _census(after),
        "new_shared_names": named,
    }
    print(dumps(report) if json else graph_text.changes(report))


@graph.command()
@reporting_errors
def run(
    path: Model,
    signature: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="By default serving_default, or the only one."),
    ] = None,
    fetches: Annotated[
        list[str] | None,
        typer.Option("--fetch", metavar="NAME", help="A tensor, in place of a signature's."),
    ] = None,
    feeds: Annotated[
        list[str] | None,
        typer.Option(
            "--feed",
            "--input",
            "-i",
            metavar="[NAME=]FILE",
            help="A .npy file for one input, or a .npz file of named inputs. Repeatable.",
        ),
    ] = None,
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="FILE", help="Write the results to .npy or .npz."),
    ] = None,
    init: Annotated[
        list[str] | None,
        typer.Option("--init", metavar="NODE", help="Run this first, such as an initializer."),
    ] = None,
    fallback: Annotated[
        str | None, typer.Option(metavar="tf", help="Let TensorFlow run ops that have no kernel.")
    ] = None,
    backend: Annotated[
        str, typer.Option(metavar="numpy|jax", help="With jax, compile the graph with XLA.")
    ] = "numpy",
    tags: Tags = None,
    json: Json = False,
) -> None:
    """Run a signature, or fetch tensors by name."""
    from cluster.cli import graph_arrays, graph_jax
    from cluster.eager.context import Context
    from cluster.graph.running.pruning import PLACEHOLDERS
    from cluster.graph.session import Session, signature_names

    if backend not in ("numpy", "jax"):
        raise InvalidArgumentError(f"there is no backend {backend!r}: give numpy or jax")
    if backend == "jax" and fallback is not None:
        raise InvalidArgumentError("XLA cannot call TensorFlow: give --fallback or --backend jax")
    if signature is not None and fetches:
        raise InvalidArgumentError("give --signature or --fetch, not both")
    g = _load(path, tags)
    if fetches:
        inputs = [node.name for node in g.graph_def.node if node.op in PLACEHOLDERS]
        outputs = list(dict.fromkeys(fetches))
    else:
        signature = _signature(g, signature)
        inputs = sorted(g.signatures[signature].inputs)
        outputs = sorted(g.signatures[signature].outputs)
    graph_arrays.check_output(output, outputs)
    arrays = graph_arrays.read_inputs(feeds or [], inputs)
    if signature is None:
        # On the command line a bare name means its value, if the node has one.
        names = graph_arrays.as_tensor_names(g, [*outputs, *arrays])
        fed = {names[name]: array for name, array in arrays.items()}
        if len(fed) < len(arrays):
            raise InvalidArgumentError("a tensor is fed twice, as NODE and as NODE:0")
    else:
        names, fed = signature_names(g.signatures, signature, arrays)
    wanted = [names[name] for name in outputs]
    if backend == "jax":
        results = dict(zip(outputs, graph_jax.run(g, wanted, fed, init or ()), strict=True))
    else:
        with closing(Context(fallback=fallback)) as context, Session(g, context) as session:
            for node in init or ():
                session.run([node], {})
            if signature is None:
                results = dict(zip(outputs, session.run(wanted, fed), strict=True))
            else:
                results = session.call(signature, arrays)
    found = graph_arrays.as_arrays(results)
    if output is not None:
        graph_arrays.write_outputs(output, found)
    if json:
        described = graph_arrays.described(found, with_values=output is None)
        print(dumps({"path": path, "signature": signature, "file": output, "outputs": described}))
    else:
        print(graph_text.results(found, output))


def _load(path: str, tags: list[str] | None, *, allow_custom_ops: bool = False) -> "Graph":
    from cluster.graph.files import load

    with _saying_warnings():
        return load(path, tags or None, allow_custom_ops=allow_custom_ops)


@contextmanager
def _saying_warnings() -> Iterator[None]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield
    for warning in caught:
        say(printable(str(warning.message)), label="warning", color="yellow")


def _signature(g: "Graph", wanted: str | None) -> str:
    offered = list(g.signatures)
    if not offered:
        raise InvalidArgumentError(
            "the model has no signatures: name a tensor with --fetch. `podslice graph show` "
            "lists the likely ones"
        )
    if wanted is None:
        wanted = offered[0] if len(offered) == 1 else "serving_default"
    if wanted not in offered:
        raise InvalidArgumentError(
            f"the model has no signature {wanted!r}: give --signature one of {some(offered, 20)}"
        )
    return wanted


def _signature_tensors(g: "Graph") -> list[str]:
    from cluster.graph.meta import tensor_names

    infos = [info for each in g.signatures.values() for info in each.outputs.values()]
    return [name for info in infos for name in tensor_names(info)]


def _nodes(g: "Graph") -> list[Any]:
    functions = g.graph_def.library.function
    return [*g.graph_def.node, *(node for each in functions for node in each.node_def)]


def _census(g: "Graph") -> dict[str, Any]:
    ops = Counter(node.op for node in _nodes(g))
    return {
        "nodes": ops.total(),
        "functions": len(g.graph_def.library.function),
        "ops": dict(sorted(ops.items(), key=lambda pair: (-pair[1], pair[0]))),
    }


def _shared_names(g: "Graph") -> set[str]:
    names = {node.attr["shared_name"].s for node in _nodes(g) if "shared_name" in node.attr}
    return {name.decode(errors="replace") for name in names if name}


def _described(info: "TensorInfo") -> dict[str, Any]:
    from cluster.graph.meta import tensor_names
    from cluster.graph.values import decode_shape

    typed = _typed(info.dtype, decode_shape(info.tensor_shape))
    return {"name": ", ".join(tensor_names(info)), **typed}


def _typed(code: int, shape: tuple[int, ...] | None) -> dict[str, Any]:
    from cluster.core.dtypes import name_of
    from cluster.core.errors import UnimplementedError
    from cluster.graph.values import decode_dtype

    try:
        dtype = name_of(decode_dtype(code))
    except UnimplementedError:
        dtype = "unknown"  # as a composite tensor's is
    return {"dtype": dtype, "shape": None if shape is None else list(shape)}
