"""Object stores behind a slow link."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

from stores import servers
from stores.slow_link import slow_link

from bench.suite import OURS, Goal, Row, Suite
from bench.suites.checkpoints.workload import gpt2

DELAY_SECONDS = 0.03
# So low that the link, and not two cores that also run the store, bounds 32 connections.
BYTES_PER_SECOND = 4e6
BUCKET_URL, DIRECT_PORT = "BENCH_BUCKET_URL", "BENCH_DIRECT_PORT"
ROUND_TRIPS = 12

_Starter = Callable[[Path], AbstractContextManager[servers.Server]]
_BARE, _IN_A_ROW = "bare transfer", f"{ROUND_TRIPS} requests in a row"
_TOOLS = ("verify", "diff", "convert")


@contextmanager
def _distant(start: _Starter, folder: Path) -> Iterator[None]:
    (own := folder / "store").mkdir()
    with start(own) as server, slow_link(server.port, DELAY_SECONDS, BYTES_PER_SECOND) as port:
        settings = server.env(port) | {
            BUCKET_URL: f"{server.scheme}://{servers.BUCKET}",
            DIRECT_PORT: str(server.port),
            # Or the peers' clients would go to Google.
            "TENSORSTORE_GCS_HTTP_URL": f"http://127.0.0.1:{port}",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "EPATH_USE_TF": "0",
            "FSSPEC_GCS_TOKEN": "anon",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        }
        with patch.dict(os.environ, settings):
            yield


def _large(name: str, start: _Starter, peers: dict[str, str]) -> Suite:
    goals = (Goal((_BARE,), 1 / 1.3), Goal(tuple(peers), 1))
    return Suite(
        {OURS: f"{__name__}.jax_pair:Podslice", _BARE: f"{__name__}.bare:Transfer", **peers},
        (
            Row(f"Distant {name}, GPT-2 save", "time_save", goals),
            Row(f"Distant {name}, GPT-2 restore", "time_restore", goals),
        ),
        gpt2,
        around=partial(_distant, start),
        rounds=3,
    )


def _small(name: str, start: _Starter) -> Suite:
    tools = {f"{OURS} {tool}": f"{__name__}.small:{tool.title()}" for tool in _TOOLS}
    return Suite(
        {
            OURS: f"{__name__}.small:Retention",
            _IN_A_ROW: f"{__name__}.bare:RoundTrips",
            "a restore": f"{__name__}.small:Restore",
            **tools,
        },
        (
            Row(
                f"Distant {name}, small save with retention", "time_save", (Goal((_IN_A_ROW,), 1),)
            ),
            Row(
                f"Distant {name}, 1,200 pieces",
                "time_pieces",
                tuple(Goal(("a restore",), 1 / 2, tool) for tool in tools),
            ),
        ),
        around=partial(_distant, start),
    )


_DCP = {"DCP": f"{__name__}.torch_pair:Dcp"}
S3 = _large("S3", servers.s3_server, _DCP)
GCS = _large("GCS", servers.gcs_server, _DCP | {"Orbax": f"{__name__}.jax_pair:Orbax"})
S3_SMALL, GCS_SMALL = _small("S3", servers.s3_server), _small("GCS", servers.gcs_server)
