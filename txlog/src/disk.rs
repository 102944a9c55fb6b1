//! What the log needs of a file system.

use std::io;

/// One flat folder of files.
///
/// A write or a change of length is durable once [`sync`](Disk::sync) returns, and a file's creation,
/// new name or removal once [`sync_folder`](Disk::sync_folder) does. Until then a power loss may keep any
/// part of it, but harms no other bytes.
pub trait Disk {
    /// The names of all files.
    fn list(&mut self) -> io::Result<Vec<String>>;
    /// A file's length, or 0 if there is no such file.
    fn length(&mut self, file: &str) -> io::Result<u64>;
    /// Up to `length` bytes from `offset`: fewer where the file ends, none if there is no such file.
    fn read(&mut self, file: &str, offset: u64, length: u64) -> io::Result<Vec<u8>>;
    /// Writes all the `parts`, one after the other, creating the file if need be.
    fn write(&mut self, file: &str, offset: u64, parts: &[&[u8]]) -> io::Result<()>;
    /// Sets a file's length, creating the file if need be.
    fn truncate(&mut self, file: &str, length: u64) -> io::Result<()>;
    /// Makes a file's bytes durable.
    fn sync(&mut self, file: &str) -> io::Result<()>;
    /// Gives a file another name, replacing any file of that name.
    fn rename(&mut self, from: &str, to: &str) -> io::Result<()>;
    /// Removes a file, if it is there.
    fn remove(&mut self, file: &str) -> io::Result<()>;
    /// Makes the list of files durable.
    fn sync_folder(&mut self) -> io::Result<()>;
    /// How many more bytes can be written.
    fn free_bytes(&mut self) -> io::Result<u64>;
}
