/* Open MPI's internal headers, and functions for what it offers only as macros or inline code. */
#include "ompi_config.h"

#include "ompi/communicator/communicator.h"
#include "ompi/datatype/ompi_datatype.h"
#include "ompi/message/message.h"
#include "ompi/mca/mtl/mtl.h"
#include "ompi/mca/pml/base/base.h"
#include "ompi/proc/proc.h"
#include "opal/datatype/opal_convertor.h"
#include "opal/datatype/opal_datatype_internal.h"
#include "opal/mca/base/mca_base_pvar.h"
#include "opal/mca/base/mca_base_var.h"
#include "opal/runtime/opal_progress.h"

struct tagmq_job {
    uint32_t id, rank, ranks, local_rank, local_ranks;
};

struct tagmq_job tagmq_job(void);
int tagmq_publish(char *key, const void *bytes, size_t len);
/* The caller frees *bytes. */
int tagmq_fetch(ompi_proc_t *proc, char *key, uint8_t **bytes, size_t *len);
/* Only in 5.0. The job's key as text, which the caller frees, or null. */
char *tagmq_credential(void);
/* Only in 5.0. Open MPI's own transports, which its windows use. */
int tagmq_start_btls(bool is_multiple);
void tagmq_stop_btls(void);

ompi_proc_t *tagmq_peer_lookup(ompi_communicator_t *comm, int rank);
bool tagmq_is_world_fatal(void);
bool tagmq_is_fatal(const ompi_communicator_t *comm);
const char *tagmq_comm_name(const ompi_communicator_t *comm);
/* Tags from this one down belong to nonblocking collectives. */
int tagmq_first_nonblocking_tag(void);

void tagmq_retain(opal_object_t *object);
void tagmq_release(opal_object_t *object);

void tagmq_request_construct(ompi_request_t *request);
/* A request holds its communicator from start to end. */
void tagmq_request_start(ompi_request_t *request, ompi_communicator_t *comm);
void tagmq_request_end(ompi_request_t *request);
void tagmq_request_complete(mca_mtl_request_t *request);
void tagmq_request_wait(ompi_request_t *request);
/* How the PML frees its own sends, or its own receives. */
ompi_request_free_fn_t tagmq_free_function(bool of_sends);

ompi_message_t *tagmq_message_alloc(void);
void tagmq_message_return(ompi_message_t *message);
ompi_message_t *tagmq_message_null(void);
