//! What tagmq uses of each fabric library. The stored files come from Debian 12's headers.

struct Library {
    /// Names `bindings/NAME.h` and `bindings/NAME.rs`.
    name: &'static str,
    /// The functions and variables become the fields of this struct, filled in at run time.
    table: &'static str,
    /// Patterns of the C names to keep. The types that they need come with them.
    items: &'static [&'static str],
}

const PSM_ITEMS: &[&str] = &[
    "psm2?_(init|finalize|poll|error_get_string|error_register_handler)",
    "psm2?_ep_(open|open_opts_get_defaults|close|connect|epid_share_memory|num_devunits)",
    "psm2?_mq_(init|finalize|cancel)",
    "psm_mq_(send|isend|irecv|ipeek|test)",
    "psm2_mq_(send2|isend2|irecv2|test2|ipeek_dequeue(_multi)?|req_free|req_user)",
    "PSM2?_(VERNO_M..OR|EP_CLOSE_(FORCE|GRACEFUL)|EP_OPEN_AFFINITY_S(ET|KIP))",
];

const LIBRARIES: [Library; 4] = [
    Library {
        name: "psm2",
        table: "Psm2",
        items: PSM_ITEMS,
    },
    Library {
        name: "psm",
        table: "Psm",
        items: PSM_ITEMS,
    },
    Library {
        name: "ofi",
        table: "Fabric",
        items: &[
            "fi_(version|strerror|getinfo|dupinfo|freeinfo|fabric|open|getparams|freeparams)",
            "fi_(context2|cq_msg_entry|cq_tagged_entry|msg|msg_tagged)",
            "fid_(av|cq|domain|ep|fabric|mr|nic|mem_monitor)",
            "FI_(M..OR_VERSION|CONTEXT2?|ENABLE|GETWAIT|ORDER_SAS|PROTO_RXD|SOCKADDR.*)",
            "FI_(MSG|TAGGED|SEND|RECV|TRANSMIT|MULTI_RECV|(LOCAL|REMOTE)_COMM|INJECT|COMPLETION)",
            "FI_((INJECT|TRANSMIT|DELIVERY)_COMPLETE|MR_.*|CLASS_MEM_MONITOR)",
            "fi_ops_rma|FI_(RMA|READ|REMOTE_READ)",
            "FI_E(AGAIN|AVAIL|NOSYS|CANCELED|TRUNC)",
        ],
    },
    Library {
        name: "ucx",
        table: "Ucp",
        items: &[
            "ucp_(get_version|init_version|cleanup|context_print_info|config_(read|modify|release))",
            "ucp_worker_(create|destroy|(get|release)_address|set_am_recv_handler|progress)",
            "ucp_worker_(get_efd|arm)",
            "ucp_ep_(create|close_nbx|flush_nbx)",
            "ucp_(am_send_nbx|am_recv_data_nbx|am_data_release|mem_(un)?map|request_(check_status|free))",
            "ucs_(status_string|log_push_handler)",
            "ucm_global_opts",
            "UCP_API_M..OR|ucp_(feature|op_attr_t|send_am_flags|wakeup_event_types)",
            "ucp_(|worker_|ep_|mem_map_)params_field|ucp_ep_close_flags_t",
            "ucp_am_(cb_flags|handler_param_field|recv_attr_t)",
        ],
    },
];

pub fn names() -> impl Iterator<Item = &'static str> {
    LIBRARIES.iter().map(|library| library.name)
}

pub fn builder(name: &str) -> Option<bindgen::Builder> {
    let library = LIBRARIES.iter().find(|library| library.name == name)?;
    let builder = bindgen::builder()
        .header(format!("bindings/{name}.h"))
        .allowlist_item(library.items.join("|"))
        .dynamic_library_name(library.table)
        .derive_default(true)
        .layout_tests(false)
        // The C library's types differ between processors, so the stored text must not spell them.
        .blocklist_item("FILE|_IO_.*|__off(64)?_t|iovec|sockaddr|sa_family_t|__va_list_tag")
        .raw_line("use libc::{FILE, c_void as __va_list_tag, iovec, sockaddr};");
    Some(builder)
}
