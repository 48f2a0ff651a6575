//! Fetching, converting and caching images.

mod archives;
mod authentication;
mod cache;
mod conversion;
mod faults;
mod full_cache;
mod go_clients;
mod jobs;
mod layout;
mod network;
mod outputs;
mod pulling;
mod refusals;
pub(crate) mod registry;
mod server;
