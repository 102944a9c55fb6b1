//! The client's logic, without sockets or clocks, so that the simulator runs it as it is.

mod inbox;
mod job;
mod outbox;
mod receipt;

pub use inbox::{Inbox, Output};
pub use job::{ByKind, EndBy, ErrorPolicy, FileResult, Job, Need};
pub use outbox::{Outbox, Window};
pub use receipt::{Answer, Receipt};
