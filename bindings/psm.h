#include <psm.h>
#include <psm_mq.h>
