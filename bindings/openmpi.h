#include "ompi_config.h"
#include "ompi/mca/mtl/mtl.h"
