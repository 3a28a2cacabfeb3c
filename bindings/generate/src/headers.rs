//! What the plugin binds of Open MPI's internal headers.

use std::path::{Path, PathBuf};

/// Patterns of the C names to keep. The types that they need come with them.
const ITEMS: &[&str] = &[
    // Components and variables.
    "OMPI_(M..OR|RELEASE)_VERSION|MCA_BASE_VERSION_M..OR|PMPI_Get_library_version",
    "mca_base_component_p?var_register|mca_base_pvar_flag_t|MCA_BASE_(PVAR_CLASS|VAR_BIND)_.*",
    "mca_mtl_base_(component_2_0_0|module)_t|MCA_MTL_BASE_FLAG_(REQUIRE_WORLD|SUPPORTS_EXT_CID)",
    "mca_pml|mca_pml_base_selected_component|mca_pml_base_bsend_request_(alloc_buf|free)",
    "mca_coll_base_(component_2_._0|module|comm_coll)_t|mca_coll_base_module_t_class",
    "ompi_coll_base_framework|mca_base_component_list_item_t(_class)?|mca_coll_base_component_t",
    "mca_coll_base_reduce_local|OMPI_COMM_(CART|GRAPH|DIST_GRAPH)",
    "mca_topo_base_(cart_shift|cartdim_get|(dist_)?graph_neighbors(_count)?)",
    "ompi_osc_base_component_t|mca_bml_base_module_t|opal_accelerator_base_module_t",
    // Objects.
    "opal_class_(initialize|init_epoch)|opal_(object|pointer_array|convertor)_t_class",
    "ompi_(communicator|datatype|group|message|op|request)_t(_class)?",
    "ompi_mpi_(byte|int|comm_world|errors_are_fatal|state|state_t|windows)",
    "ompi_errhandler_invoke|ompi_mpi_abort|OMPI_COMM_(GLOBAL_INDEX|INTER|INTRINSIC)|OMPI_GROUP_DENSE|ompi_group_translate_ranks",
    "ompi_proc_(local_proc|world_size)|opal_process_info|OMPI_OP_FLAGS_(COMMUTE|INTRINSIC)",
    "ompi_message_(null|f_to_c_table)|opal_pointer_array_set_item",
    "ompi_request_(empty|null|functions|f_to_c_table)|ompi_wait_sync_t",
    "opal_(progress|progress_(un)?register|uses_threads)",
    // The start and end of a report.
    "ompi_hook_base_register_callbacks|ompi_attr_((create|free)_keyval|set_c)|ompi_mpi_comm_self",
    // Datatypes.
    "opal_convertor_t|CONVERTOR_SEND",
    "opal_datatype_(basicDatatypes|copy_content_same_ddt)|OPAL_DATATYPE_(END_)?LOOP",
    "OPAL_DATATYPE_FLAG_(CONTIGUOUS|NO_GAPS|PREDEFINED)",
    // The launcher.
    "opal_pmix_base_module_t|TAGMQ_(BYTE_OBJECT|STRING)|OPAL_PMIX_LOCAL_PEERS|pmix_info_t",
    "PMIX_(BOOL|BYTE_OBJECT|CREDENTIAL|GLOBAL|LOCAL_PEERS|OPTIONAL|STRING)",
    // Opaque types that others name. bindgen does not bring them in by itself.
    "mca_base_var_enum_t|opal_(envar|info)_t|ompi_instance_t",
    "pmix_(envar|topology|cpuset|(disk|net|node)_stats)(_t)?",
    // Constants.
    "MPI_(ERR_(BUFFER|IN_STATUS|NO_MEM|OTHER|PENDING|PROC_FAILED|REQUEST|TRUNCATE|WIN)|SUCCESS|ANY_.*|UNDEFINED)",
    "OPAL_(SUCCESS|ERROR|ERR_(NOT_AVAILABLE|UNREACH))|MCA_COLL_BASE_TAG_NONBLOCKING_BASE",
];

/// The types of functions that we do not call, or that differ between series. As plain words they
/// keep their tables' layouts, and leave out the types of their arguments.
const UNCALLED: &[&str] = &[
    "mca_coll_base_module_([^e]|ex).*_fn_t",
    "mca_bml_base_module_(add|del|register|ft_).*_fn_t",
    "opal_accelerator_base_module_(cr|[^cm]|mem[^c]|memcpy_a).*_fn_t",
    "opal_pmix_base_module_([^gp]|get_|pu[^t]).*_fn_t|mca_pml_base_module_get_transports_t",
];

/// Types that we only point to, or never read.
const OPAQUE: &[&str] = &[
    "ompi_(errhandler|instance|file|win|osc_base_module.*)_t|opal_(hash_table|info)_t|mca_base_var_enum_t",
    "mca_topo_base_module_t|ompi_op_base_.*",
    "mca_rcache_base_.*|opal_envar_t|pmix_(data_.*|proc_info|.*_stats|envar|coord|geometry|endpoint|device_distance|topology|cpuset)(_t)?",
];

/// `folders` are those that `mpicc` searches, and that of PMIx for Open MPI 5.
pub fn builder(folders: &[PathBuf]) -> bindgen::Builder {
    let folders = folders
        .iter()
        .flat_map(|top| [top.clone(), top.join("openmpi")]);
    bindgen::builder()
        .header("bindings/openmpi.h")
        .clang_args(folders.map(|folder| format!("-isystem{}", folder.display())))
        // Open MPI does not install four headers that its others include.
        .clang_arg("-idirafterbindings/stand-ins")
        // A libclang older than the compiler that built Open MPI may lack this type. We bind none.
        .clang_arg("-D_Float16=short")
        .allowlist_item(ITEMS.join("|"))
        .opaque_type([UNCALLED, OPAQUE].concat().join("|"))
        // The C library's types differ between processors, so the stored text must not spell them.
        .blocklist_item("iovec|pthread_(mutex|cond)_t|__pthread_.*|__atomic_wide_counter.*")
        .raw_line("pub use libc::{iovec, pthread_cond_t, pthread_mutex_t};")
        .derive_debug(false)
        .layout_tests(false)
        .merge_extern_blocks(true)
        .generate_comments(false)
        .prepend_enum_name(false)
        .wrap_unsafe_ops(true)
}

pub fn has_internal_headers(folder: &Path) -> bool {
    let header = "ompi/mca/mtl/mtl.h";
    folder.join(header).exists() || folder.join("openmpi").join(header).exists()
}
