//! Everything that goes over the network.
//!
//! From the top: `pull` and `web` fetch whole images, `repository` verified manifests and blobs, `endpoint` one
//! server's answers, and `http` one request.

mod challenge;
pub mod download;
mod endpoint;
mod http;
mod proxy;
pub mod pull;
pub mod repository;
pub mod retry;
mod silence;
mod tls;
pub mod url;
pub mod web;
