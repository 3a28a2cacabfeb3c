"""Solves Poisson's equation on a small grid with PETSc's conjugate gradients, many times over."""
import time

from petsc4py import PETSc  # type: ignore[import-not-found]

EDGE, SOLVES = 48, 1000

grid = PETSc.DMDA().create([EDGE, EDGE], stencil_width=1)
matrix = grid.createMatrix()
row, column = PETSc.Mat.Stencil(), PETSc.Mat.Stencil()
(left, right), (bottom, top) = grid.getRanges()
for y in range(bottom, top):
    for x in range(left, right):
        row.index = (x, y)
        for dx, dy, weight in ((0, 0, 4), (-1, 0, -1), (1, 0, -1), (0, -1, -1), (0, 1, -1)):
            if 0 <= x + dx < EDGE and 0 <= y + dy < EDGE:
                column.index = (x + dx, y + dy)
                matrix.setValueStencil(row, column, weight)
matrix.assemble()

exact, source, solution = (grid.createGlobalVec() for _ in range(3))
exact.setRandom()
matrix.mult(exact, source)
solver = PETSc.KSP().create()
solver.setOperators(matrix)
solver.setType("cg")
solver.getPC().setType("jacobi")
solver.setTolerances(rtol=1e-10)

PETSc.COMM_WORLD.barrier()
start = time.perf_counter()
for _ in range(SOLVES):
    solver.solve(source, solution)
seconds = time.perf_counter() - start
solution.axpy(-1, exact)
PETSc.Sys.Print(f"seconds {seconds} error {solution.norm()}")
