/* Preloaded into a rank, so that its Open MPI claims to be of the version in CLAIMED_VERSION. */
#include <stdio.h>
#include <stdlib.h>

int PMPI_Get_library_version(char *text, int *length) {
    *length = sprintf(text, "Open MPI v%s, package: another", getenv("CLAIMED_VERSION"));
    return 0;
}
