"""An mpi4py simulation of heat in a ring of plates, which writes its field from all ranks into one HDF5 file.

mpiexec -n 4 python examples/heat_simulation.py heat.h5
"""

import sys

import numpy as np
from mpi4py import MPI

from mpitrain import storage

ROWS = 60
COLUMNS = 40
FRAMES = 5
STEPS_A_FRAME = 20


def diffuse(comm, field):
    """The first and last row of `field` are copies of the neighbours' edges."""
    above, below = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
    comm.Sendrecv(field[1], above, recvbuf=field[-1], source=below)
    comm.Sendrecv(field[-2], below, recvbuf=field[0], source=above)
    around = field[:-2, 1:-1] + field[2:, 1:-1] + field[1:-1, :-2] + field[1:-1, 2:]
    field[1:-1, 1:-1] += 0.2 * (around - 4 * field[1:-1, 1:-1])


def simulate(comm, path):
    rows = np.array_split(np.arange(ROWS), comm.size)[comm.rank]
    field = np.zeros((len(rows) + 2, COLUMNS))
    field[1:-1, 0] = 100 * (rows < ROWS // 2)
    datasets = {"temperature": ((FRAMES, ROWS, COLUMNS), np.float32)}
    with storage.create(path, datasets, comm=comm, attributes={"units": "K"}) as file:
        for frame in range(FRAMES):
            for _ in range(STEPS_A_FRAME):
                diffuse(comm, field)
            file.write("temperature", field[None, 1:-1], at=(frame, rows[0], 0))


if __name__ == "__main__":
    simulate(MPI.COMM_WORLD, sys.argv[1])
