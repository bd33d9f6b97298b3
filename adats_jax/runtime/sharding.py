"""How rows are spread over devices.

The library uses the devices of its own process, so no call waits for another host.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

DATA_AXIS = "data"
SHARDED_FROM_ROWS = 8192  # Below this, moving rows costs more than the work on them.


def data_mesh(devices: Sequence[Any]) -> Mesh:
    return Mesh(np.asarray(devices), (DATA_AXIS,))


def by_rows(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(DATA_AXIS))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def local_mesh(rows: int) -> Mesh | None:
    """The mesh for a set of this many rows, or None when one device should do the work."""
    devices = jax.local_devices()
    return data_mesh(devices) if len(devices) > 1 and rows >= SHARDED_FROM_ROWS else None
