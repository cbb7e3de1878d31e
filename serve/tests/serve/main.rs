//! Servers in this process, on loopback, with the small models of `tests/data`.

mod connections;
mod embeddings;
mod generating;
mod grpc;
mod inference;
mod models;
mod rig;
mod safety;
