"""Differentiates a wave on a small periodic cube with mpi4py-fft's transforms, many times over."""
import time

import numpy  # type: ignore[import-not-found]
from mpi4py import MPI  # type: ignore[import-not-found]
from mpi4py_fft import PFFT, newDistArray  # type: ignore[import-not-found]

EDGE, STEPS = 32, 4000

world = MPI.COMM_WORLD
transform = PFFT(world, [EDGE] * 3, dtype=complex, planner_effort="FFTW_ESTIMATE")
x, y, z = (2 * numpy.pi / EDGE * axis for axis in numpy.ogrid[transform.local_slice(False)])
wavenumber = numpy.fft.fftfreq(EDGE, 1 / EDGE)[transform.local_slice(True)[0], None, None]
wave, slope = newDistArray(transform, False), newDistArray(transform, False)
wave[:] = numpy.sin(3 * x + y + 2 * z)

world.Barrier()
start = time.perf_counter()
for _ in range(STEPS):
    spectrum = transform.forward(wave)
    spectrum *= 1j * wavenumber
    transform.backward(spectrum, slope)
seconds = time.perf_counter() - start
error = world.allreduce(float(abs(slope - 3 * numpy.cos(3 * x + y + 2 * z)).max()), MPI.MAX)
if world.rank == 0:
    print(f"seconds {seconds} error {error}")
