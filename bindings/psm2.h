#include <psm2.h>
#include <psm2_mq.h>
