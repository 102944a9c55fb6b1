//! Tests on real processes. They drive the stock program as a user would.

mod bank;
mod client;
mod commands;
mod failover;
mod files;
mod http;
mod policies;
mod storage;
mod support;
mod torture;
