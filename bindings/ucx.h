#include <ucm/api/ucm.h>
#include <ucp/api/ucp.h>
#include <ucs/debug/log_def.h>

#if UCP_API_VERSION < UCP_VERSION(1, 13)
#error "tagmq needs UCX 1.13 or later"
#endif
