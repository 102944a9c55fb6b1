//! Turns a panic in application code into a failure.

use std::{
    cell::Cell,
    panic::{self, AssertUnwindSafe},
    sync::Once,
};

use crate::{Result, fail};

thread_local! {
    static IN_HANDLER: Cell<bool> = const { Cell::new(false) };
    static LOCATION: Cell<Option<String>> = const { Cell::new(None) };
}

/// Makes a handler's panic go into its failure record, with its place in the source, instead of being
/// printed. Other panics are reported as before.
pub fn capture_handler_panics() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |info| match IN_HANDLER.get() {
            true => LOCATION.set(info.location().map(ToString::to_string)),
            false => report(info),
        }));
    });
}

/// Runs application code. Whatever it left half done is undone by the caller, as after any failure.
#[inline]
pub(crate) fn catch<T>(code: impl FnOnce() -> Result<T>) -> Result<T> {
    IN_HANDLER.set(true);
    let result = panic::catch_unwind(AssertUnwindSafe(code));
    IN_HANDLER.set(false);
    result.unwrap_or_else(|payload| {
        let text =
            payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
        let location = LOCATION.take().map(|location| format!(" (at {location})")).unwrap_or_default();
        Err(fail("panic", format_args!("{}{location}", text.unwrap_or("a panic without a message"))))
    })
}
