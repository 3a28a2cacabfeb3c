//! The library, as a program uses it.

#[path = "api/active.rs"]
mod active;
#[path = "api/counters.rs"]
mod counters;
#[path = "api/futures.rs"]
mod futures;
#[path = "api/life.rs"]
mod life;
#[path = "api/memory.rs"]
mod memory;
#[path = "api/model.rs"]
mod model;
#[path = "api/nonsense.rs"]
mod nonsense;
#[path = "api/pair.rs"]
mod pair;
#[path = "api/processes.rs"]
mod processes;
#[path = "api/scarcity.rs"]
mod scarcity;
#[path = "api/serving.rs"]
mod serving;
#[path = "api/simulation.rs"]
mod simulation;
#[path = "api/tagged.rs"]
mod tagged;
