#include "openmpi.h"
