"""From plans to programs: each step gets its kernel, on its device."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from cluster.core.dtypes import Opaque
from cluster.core.errors import Error, InvalidArgumentError, UnimplementedError
from cluster.eager.call import Call, Runner
from cluster.eager.context import Context
from cluster.eager.resources import ResourceManager
from cluster.eager.table import keywords_of
from cluster.eager.tensor import Tensor
from cluster.eager.tpu import TpuSystem
from cluster.eager.watcher import Watcher
from cluster.graph.ir import Module, Node
from cluster.graph.running import control
from cluster.graph.running.control import on_host
from cluster.graph.running.coverage import label, refusal
from cluster.graph.running.executor import Program, execute
from cluster.graph.running.plan import Plan, Planner, Step
from cluster.graph.running.recording import is_followed, recorded
from cluster.graph.running.refs import Ref, read, ref_runner
from cluster.graph.tpu.calls import ReplicatedCall, SessionTpu
from cluster.graph.tpu.replicas import ThreadReplica
from cluster.graph.values import row_major

# How the names begin of the ops whose kernels need the system, a queue or their replica.
_TPU_OPS = (
    "AllToAll",
    "CollectivePermute",
    "ConfigureDistributedTPU",
    "CrossReplicaSum",
    "Infeed",
    "Outfeed",
    "XlaReplicaId",
)


class SessionState:
    """What a session keeps between runs."""

    def __init__(self, module: Module, system: TpuSystem) -> None:
        self.resources = ResourceManager()
        self.generators: dict[str, ResourceManager] = {}  # each random node counts its own draws
        self.tpu = SessionTpu(module, system, self.resources)


def custom_device(context: Context, name: Any) -> str | None:
    """The full name of the custom device that `name` means; None for a CPU."""
    full = context._devices.resolve(name)
    return full if full in context._devices.custom else None


class Linker:
    """Turns plans into programs, for as long as the context keeps its handlers and devices.

    With no custom device on the context, steps call kernels directly, on arrays. With
    `records`, they also go on the tape that follows their inputs. With a `replica`, they are its.
    """

    def __init__(
        self,
        planner: Planner,
        context: Context,
        state: SessionState,
        records: bool,
        replica: ThreadReplica | None = None,
    ) -> None:
        self._records, self._replica = records, replica
        self._planner, self._context, self._state = planner, context, state
        self._has_devices = bool(context._devices.custom)
        self._runners: dict[tuple[Call, ResourceManager], Runner] = {}
        self._devices: dict[str, str | None] = {"": None}
        self._programs: dict[tuple[Plan, str | None], Program] = {}

    def link(self, plan: Plan, device: str | None) -> Program:
        """`device` takes the nodes that name no custom device themselves."""
        main = Program(plan)
        new: dict[tuple[Plan, str | None], Program] = {}
        waiting = [(main, device)]
        missing: dict[str, dict[str, None]] = {}

        def program_of(function: Plan, device: str | None) -> Program:
            key = function, device
            if key not in self._programs and key not in new:
                new[key] = Program(function)
                waiting.append((new[key], device))
            return self._programs.get(key) or new[key]

        while waiting:
            program, inherited = waiting.pop()
            body = program.plan.body
            for step in program.plan.steps:
                device = self._device_named(step.node.proto.device) or inherited
                functions = [program_of(self._planner.functions[f], device) for f in step.callees]
                try:
                    run = self._function(step, label(body, step.node), functions, device)
                    program.steps.append((step, recorded(step, run) if self._records else run))
                except UnimplementedError:
                    missing.setdefault(step.node.op, {})[label(body, step.node)] = None
                except Error as error:
                    raise type(error)(f"{step.node} in {body}: {error}") from error
        if missing:
            nodes = {op: list(names) for op, names in missing.items()}
            raise refusal(nodes, "tf" in self._context.handlers)
        self._programs.update(new)
        return main

    def _device_named(self, name: str) -> str | None:
        if name not in self._devices:
            try:
                self._devices[name] = custom_device(self._context, name)
            except InvalidArgumentError:  # such as the GPU that the graph was trained on
                self._devices[name] = None
        return self._devices[name]

    def _function(
        self, step: Step, name: str, functions: list[Program], device: str | None
    ) -> Callable[[list[Any]], Any]:
        if step.kind == "replicate":
            return self._replicated(step.node, functions[0].plan, device)
        if functions:
            check_call(step, [function.plan for function in functions])
            return partial(control.CALLING[step.kind], functions)
        if step.kind == "constant":
            return lambda inputs: [step.constant]
        if step.kind not in ("op", "ref"):
            return control.PLAIN.get(step.kind, list)
        call, context, resources = step.call, self._context, self._state.resources
        assert call is not None
        if step.kind == "ref":
            run = ref_runner(call, resources)
        elif device is not None and not _holds_state(call):
            if isinstance(context.find_custom_device(device), Watcher):
                self._runner(call, resources)  # other devices may need no kernel
            return partial(_on_device, context, call, dict(call.attrs), device)
        elif call.name.startswith(_TPU_OPS):
            run = self._runner(call, self._state.tpu.for_node(step.node, self._replica))
        elif "seed2" in call.attrs:
            if self._replica is not None and (index := self._replica.index):
                name, is_seeded = (
                    f"{name} in replica {index}",
                    call.attrs["seed"] or call.attrs["seed2"],
                )
                seed = call.attrs["seed2"] ^ (index << 32) if is_seeded else 0
                call = Call(call.name, {**call.attrs, "seed2": seed})
            run = self._runner(call, self._state.generators.setdefault(name, ResourceManager()))
        else:
            run = self._runner(call, resources)
        return partial(_on_cpu, context, call, run) if self._has_devices else run

    def _replicated(self, node: Node, plan: Plan, device: str | None) -> Callable[[list[Any]], Any]:
        def link(replica: ThreadReplica) -> Callable[[list[Any]], list[Any]]:
            linker = Linker(self._planner, self._context, self._state, False, replica)
            program = linker.link(plan, device)
            return lambda inputs: list(map(on_host, execute(program, inputs)))

        tpu = self._state.tpu
        call = ReplicatedCall(tpu, node, link, partial(tpu.system.compile, self._planner, plan))

        def run(inputs: list[Any]) -> control.Calling:
            if any(map(is_followed, inputs)):
                raise UnimplementedError("a TPU cluster has no gradient here: use graph.to_jax")
            yield from ()  # as any call, though its function runs on the replicas' own stacks
            return call(list(map(on_host, inputs)))

        return run

    def _runner(self, call: Call, resources: ResourceManager) -> Runner:
        if (call, resources) not in self._runners:
            run = self._context.runner(call, resources)
            self._runners[call, resources] = lambda inputs: run(row_major(inputs))
        return self._runners[call, resources]


def check_call(step: Step, functions: Sequence[Plan]) -> None:
    given = len(step.inputs) - (step.kind in ("if", "case"))
    for index, plan in enumerate(functions):
        wanted = 1 if (step.kind, index) == ("while", 0) else len(step.outputs)
        if (len(plan.arguments), len(plan.results)) != (given, wanted):
            raise InvalidArgumentError(
                f"{plan.body} takes {len(plan.arguments)} tensors and gives {len(plan.results)}, "
                f"but must take {given} and give {wanted}"
            )


def _holds_state(call: Call) -> bool:
    """Such an op stays on the CPU: a custom device would use the context's resources."""
    kernel = call.row.kernel
    if kernel is not None and "resource_manager" in keywords_of(kernel):
        return True
    return any(type(dtype) is Opaque for dtype in (*call.input_dtypes, *call.output_dtypes))


def _on_device(
    context: Context, call: Call, attrs: dict[str, Any], device: str, inputs: Sequence[Any]
) -> list[Any]:
    tensors = [
        each if type(each) is Tensor and each.device == device else context.adopt(on_host(each))
        for each in inputs
    ]
    return context.execute(call.name, tensors, attrs, device).copy()


def _on_cpu(context: Context, call: Call, run: Runner, inputs: Sequence[Any]) -> list[Any]:
    arrays = [on_host(each) for each in inputs]
    watching = context._watching
    if watching is None or not watching.is_listening():
        return run(arrays)
    outputs: list[Any] = []

    def tensors(values: Sequence[Any], dtypes: Sequence[Any]) -> list[Tensor]:
        typed = zip(values, dtypes, strict=True)
        return [Tensor(context, context.host_cpu, t, v) for v, t in typed if type(v) is not Ref]

    def watched() -> list[Tensor]:
        outputs.extend(run(arrays))
        # A write shows the variable's new value. An op that only names a variable shows none.
        return tensors([read(each) for each in outputs] if arrays else outputs, call.output_dtypes)

    watching.watch(call.name, tensors(arrays, call.input_dtypes), watched)
    return outputs
