"""`worker.variables`: the job's named variables, and which of them are the present run's."""

from collections.abc import Collection, Iterator, Mapping

from cluster.core.errors import FailedPreconditionError
from cluster.spmd import Variable


class NamedVariables(Mapping[str, Variable]):
    """A read-only view that notes what a run looks up, so that its restores must fill that.

    Variables outlive the run that made them. One that a later program never touches must not
    keep it from restoring, and one that it does touch must not pass for restored.
    """

    def __init__(self, variables: Mapping[str, Variable]) -> None:
        self._variables = variables
        self.put_by_driver: set[str] = set()
        self._looked_up: set[str] = set()
        self._passed_over: dict[str, tuple[str, object]] = {}  # by which path, and with what value

    def begin_run(self) -> None:
        self._looked_up, self._passed_over = set(), {}

    def to_fill(self, declared: Collection[str]) -> set[str]:
        """What a restore must fill, in a run that has made or restored the `declared` ones."""
        if not declared:  # as in job.restore: the run works on what it finds
            return set(self._variables)
        return {*declared, *self._looked_up, *self.put_by_driver}

    def note_restore(self, path: str, passed_over: Collection[str]) -> None:
        self._passed_over = {name: (path, self._variables[name].value) for name in passed_over}

    def __getitem__(self, name: str) -> Variable:
        variable = self._variables[name]
        path, value = self._passed_over.get(name, ("", None))
        if value is variable.value:
            raise FailedPreconditionError(
                f"the variable {name!r} is from an earlier run, and {path} did not fill it: "
                'restore with missing="keep" to use it as it is'
            )
        self._looked_up.add(name)
        return variable

    def __contains__(self, name: object) -> bool:
        return name in self._variables

    def __iter__(self) -> Iterator[str]:
        return iter(self._variables)

    def __len__(self) -> int:
        return len(self._variables)

    def __repr__(self) -> str:
        return repr(self._variables)
