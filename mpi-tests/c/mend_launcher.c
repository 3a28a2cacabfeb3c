/* Preloaded into Open MPI 5's mpirun and prted, so that they survive a spawn across hosts.
 * Their connect_release corrupts their own heap, whichever layer the ranks use. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pmix.h>

/* It asks for one element, and then reads and destroys two. */
pmix_info_t *PMIx_Info_create(size_t count)
{
    pmix_info_t *(*create)(size_t) = dlsym(RTLD_NEXT, "PMIx_Info_create");
    return create(count == 1 ? 2 : count);
}

/* It misreads the ranks' data, which this call gathers in advance. Without that, each address is
 * fetched when a rank asks for it. */
pmix_status_t PMIx_Get(const pmix_proc_t *process, const char key[], const pmix_info_t options[],
                       size_t count, pmix_value_t **value)
{
    __typeof__(PMIx_Get) *get = dlsym(RTLD_NEXT, "PMIx_Get");
    if (!key && count == 2 && PMIX_CHECK_KEY(&options[1], PMIX_DATA_SCOPE))
        return PMIX_ERR_NOT_FOUND;
    return get(process, key, options, count, value);
}
