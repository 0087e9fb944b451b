"""Finds out whether the hosts run the same ops, which XLA's collectives never check."""

import zlib
from collections.abc import Collection, Mapping
from typing import Any

from cluster.backends.jax_programs import XlaProgram
from cluster.comm.communicator import Communicator
from cluster.core.errors import FailedPreconditionError

_OPS_BETWEEN_CHECKS = 256


class Agreement:
    """A communicator whose signatures carry a digest of the ops so far that communicated.

    Ops that stay on their devices are left out, so one host alone may compute with a loss.
    """

    def __init__(self, link: Communicator) -> None:
        self._link = link
        self._count = self._digest = 0
        self._seen: set[int] = set()

    def admit(self, program: XlaProgram) -> None:
        """Before a program that communicates. The hosts compare at its first run, and at times."""
        self._count += 1
        self._digest = zlib.crc32(program.fingerprint.to_bytes(4), self._digest)
        if program.fingerprint not in self._seen or self._count % _OPS_BETWEEN_CHECKS == 0:
            self._seen.add(program.fingerprint)
            self.exchange(program.signature, {}, ())

    def compare(self, signature: str, host: int, hosts: int) -> None:
        """For a collective whose signature must stay as it is: the digest goes as its payload."""
        if hosts == 1:
            return
        own, previous = (self._count, self._digest), (host - 1) % hosts
        if self._link.exchange(signature, {(host + 1) % hosts: own}, [previous])[previous] != own:
            raise FailedPreconditionError(
                f"hosts {min(host, previous)} and {max(host, previous)} ran different ops on "
                "sharded tensors, so their results are wrong: every host must run the same ops, "
                "in the same order"
            )

    def exchange(
        self, signature: str, sends: Mapping[int, Any], sources: Collection[int]
    ) -> dict[int, Any]:
        if self._count:
            signature = f"{signature} [XLA collective {self._count}, digest {self._digest:08x}]"
        return self._link.exchange(signature, sends, sources)
