#include "openmpi.h"

#include "ompi/errhandler/errhandler.h"
#include "ompi/mca/coll/base/coll_tags.h"
#include "ompi/mca/pml/base/pml_base_request.h"

#if OMPI_MAJOR_VERSION >= 5
#include "ompi/mca/bml/base/base.h"
#include "ompi/runtime/ompi_rte.h"
#include "opal/mca/pmix/pmix-internal.h"
#define EVERYWHERE PMIX_GLOBAL
#define ABORTS(comm) ((comm)->error_handler == &ompi_mpi_errors_abort.eh)
#else
#include "ompi/mca/rte/rte.h"
#include "opal/mca/pmix/pmix.h"
#define EVERYWHERE OPAL_PMIX_GLOBAL
#define ABORTS(comm) false
#endif

struct tagmq_job tagmq_job(void) {
    return (struct tagmq_job){
        .id = OMPI_PROC_MY_NAME->jobid,
        .rank = OMPI_PROC_MY_NAME->vpid,
        .ranks = ompi_process_info.num_procs,
        .local_rank = ompi_process_info.my_local_rank,
        .local_ranks = ompi_process_info.num_local_peers + 1,
    };
}

int tagmq_publish(char *key, const void *bytes, size_t len) {
    int result;
    OPAL_MODEX_SEND_STRING(result, EVERYWHERE, key, bytes, len);
    return result;
}

int tagmq_fetch(ompi_proc_t *proc, char *key, uint8_t **bytes, size_t *len) {
    int result;
    OPAL_MODEX_RECV_STRING(result, key, &proc->super.proc_name, bytes, len);
    return result;
}

#if OMPI_MAJOR_VERSION >= 5
char *tagmq_credential(void) {
    opal_process_name_t job = {.jobid = OMPI_PROC_MY_NAME->jobid, .vpid = OPAL_VPID_WILDCARD};
    char *text = NULL;
    int result;
    OPAL_MODEX_RECV_VALUE_OPTIONAL(result, PMIX_CREDENTIAL, &job, &text, PMIX_STRING);
    (void)result;
    return text;
}

int tagmq_start_btls(bool is_multiple) { return mca_bml_base_init(false, is_multiple); }

void tagmq_stop_btls(void) {
    if (mca_bml.bml_finalize)
        mca_bml.bml_finalize();
}
#endif

ompi_proc_t *tagmq_peer_lookup(ompi_communicator_t *comm, int rank) {
    return ompi_comm_peer_lookup(comm, rank);
}

bool tagmq_is_fatal(const ompi_communicator_t *comm) {
    return comm->error_handler == &ompi_mpi_errors_are_fatal.eh || ABORTS(comm);
}

bool tagmq_is_world_fatal(void) { return tagmq_is_fatal(&ompi_mpi_comm_world.comm); }

const char *tagmq_comm_name(const ompi_communicator_t *comm) { return comm->c_name; }

int tagmq_first_nonblocking_tag(void) { return MCA_COLL_BASE_TAG_NONBLOCKING_BASE; }

void tagmq_retain(opal_object_t *object) { OBJ_RETAIN(object); }

void tagmq_release(opal_object_t *object) { OBJ_RELEASE(object); }

void tagmq_request_construct(ompi_request_t *request) { OBJ_CONSTRUCT(request, ompi_request_t); }

void tagmq_request_start(ompi_request_t *request, ompi_communicator_t *comm) {
    OMPI_REQUEST_INIT(request, false);
    request->req_state = OMPI_REQUEST_ACTIVE;
    request->req_status.MPI_ERROR = MPI_SUCCESS;
    request->req_mpi_object.comm = comm;
    OBJ_RETAIN(comm);
}

void tagmq_request_end(ompi_request_t *request) {
    OMPI_REQUEST_FINI(request);
    OBJ_RELEASE(request->req_mpi_object.comm);
}

void tagmq_request_complete(mca_mtl_request_t *request) {
    ompi_request_complete(request->ompi_req, true);
}

void tagmq_request_wait(ompi_request_t *request) { ompi_request_wait_completion(request); }

ompi_request_free_fn_t tagmq_free_function(bool of_sends) {
    opal_free_list_t *pool = of_sends ? &mca_pml_base_send_requests : &mca_pml_base_recv_requests;
    ompi_request_t *sample = (ompi_request_t *)opal_obj_new(pool->fl_frag_class);
    ompi_request_free_fn_t function = sample->req_free;
    OBJ_RELEASE(sample);
    return function;
}

ompi_message_t *tagmq_message_alloc(void) { return ompi_message_alloc(); }

void tagmq_message_return(ompi_message_t *message) { ompi_message_return(message); }

ompi_message_t *tagmq_message_null(void) { return MPI_MESSAGE_NULL; }
