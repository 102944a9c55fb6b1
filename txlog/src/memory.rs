//! A disk in memory, on which tests and the simulator cut the power and rot bytes.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    io::{self, ErrorKind},
    rc::Rc,
};

use crate::Disk;

/// The unit in which a torn write is kept or lost. It is small, so that small records tear too.
const SECTOR_BYTES: usize = 32;

/// A [`Disk`] in memory. Clones share the same files.
#[derive(Clone, Default)]
pub struct MemoryDisk(Rc<RefCell<Files>>);

#[derive(Default)]
struct Files {
    named: BTreeMap<String, Rc<RefCell<File>>>,
    durably_named: BTreeMap<String, Rc<RefCell<File>>>,
    changes_until_failure: Option<u32>,
    capacity: Option<u64>,
}

#[derive(Default, Clone)]
struct File {
    cached: Vec<u8>,
    durable: Vec<u8>,
    /// The two agree below this offset.
    clean_to: usize,
    /// A byte that cannot be read until it is written again.
    unreadable: Option<u64>,
}

impl MemoryDisk {
    /// Forgets what was not synced. `survives` is asked about each sector, length and name in doubt.
    pub fn lose_power(&self, mut survives: impl FnMut() -> bool) {
        let files = &mut *self.0.borrow_mut();
        let mut kept = files.durably_named.clone();
        kept.retain(|name, _| files.named.contains_key(name) || !survives());
        for (name, file) in &files.named {
            if !kept.get(name).is_some_and(|old| Rc::ptr_eq(old, file)) && survives() {
                kept.retain(|_, other| !Rc::ptr_eq(other, file));
                kept.insert(name.clone(), file.clone());
            }
        }
        for file in kept.values() {
            let File { cached, durable, clean_to, .. } = &mut *file.borrow_mut();
            if cached.len() != durable.len() && survives() {
                durable.resize(cached.len(), 0);
            }
            let sectors = durable.chunks_mut(SECTOR_BYTES).zip(cached.chunks(SECTOR_BYTES));
            for (old, new) in sectors.skip(*clean_to / SECTOR_BYTES) {
                let shared = old.len().min(new.len());
                if old[..shared] != new[..shared] && survives() {
                    old[..shared].copy_from_slice(&new[..shared]);
                }
            }
            cached.clone_from(durable);
            *clean_to = durable.len();
        }
        files.named = kept.clone();
        files.durably_named = kept;
    }

    /// Flips one bit of a file, as rot does.
    pub fn flip_bit(&self, file: &str, offset: u64, bit: u8) {
        let file = self.0.borrow().named[file].clone();
        let File { cached, durable, .. } = &mut *file.borrow_mut();
        for byte in [cached, durable].into_iter().filter_map(|bytes| bytes.get_mut(offset as usize)) {
            *byte ^= 1 << (bit % 8);
        }
    }

    /// Makes one byte of a file give an error when it is read, as a bad sector does.
    pub fn make_unreadable(&self, file: &str, offset: u64) {
        self.0.borrow().named[file].borrow_mut().unreadable = Some(offset);
    }

    /// Lets so many changes and syncs succeed, and fails the next one. `None` takes that back.
    pub fn fail_after(&self, changes: Option<u32>) {
        self.0.borrow_mut().changes_until_failure = changes;
    }

    /// Limits the files' total size.
    pub fn set_capacity(&self, bytes: Option<u64>) {
        self.0.borrow_mut().capacity = bytes;
    }

    /// The files' total size.
    pub fn used_bytes(&self) -> u64 {
        self.0.borrow().named.values().map(|file| file.borrow().cached.len() as u64).sum()
    }

    /// A separate disk with the same files, all of them synced.
    pub fn copy(&self) -> io::Result<MemoryDisk> {
        let mut copy = MemoryDisk::default();
        for (name, file) in &self.0.borrow().named {
            copy.write(name, 0, &[&file.borrow().cached])?;
            copy.sync(name)?;
        }
        copy.sync_folder()?;
        Ok(copy)
    }

    fn change<T>(&self, change: impl FnOnce(&mut Files) -> T) -> io::Result<T> {
        let files = &mut *self.0.borrow_mut();
        let due = files.changes_until_failure == Some(0);
        files.changes_until_failure = files.changes_until_failure.and_then(|left| left.checked_sub(1));
        if due { Err(io::Error::other("simulated I/O error")) } else { Ok(change(files)) }
    }

    fn edit(&self, file: &str, edit: impl FnOnce(&mut File)) -> io::Result<()> {
        self.change(|files| edit(&mut files.named.entry(file.into()).or_default().borrow_mut()))
    }
}

impl Disk for MemoryDisk {
    fn list(&mut self) -> io::Result<Vec<String>> {
        Ok(self.0.borrow().named.keys().cloned().collect())
    }

    fn length(&mut self, file: &str) -> io::Result<u64> {
        Ok(self.0.borrow().named.get(file).map_or(0, |file| file.borrow().cached.len() as u64))
    }

    fn read(&mut self, file: &str, offset: u64, length: u64) -> io::Result<Vec<u8>> {
        let end = self.length(file)?.min(offset.saturating_add(length));
        if offset >= end {
            return Ok(Vec::new());
        }
        let file = self.0.borrow().named[file].clone();
        let file = file.borrow();
        match file.unreadable.filter(|byte| (offset..end).contains(byte)) {
            Some(_) => Err(io::Error::other("simulated bad sector")),
            None => Ok(file.cached[offset as usize..end as usize].to_vec()),
        }
    }

    fn write(&mut self, file: &str, offset: u64, parts: &[&[u8]]) -> io::Result<()> {
        let bytes = parts.concat();
        let (start, end) = (offset as usize, offset as usize + bytes.len());
        if (end as u64).saturating_sub(self.length(file)?) > self.free_bytes()? {
            return Err(ErrorKind::StorageFull.into());
        }
        self.edit(file, |file| {
            file.unreadable.take_if(|byte| (start..end).contains(&(*byte as usize)));
            file.clean_to = file.clean_to.min(start);
            file.cached.resize(file.cached.len().max(end), 0);
            file.cached[start..end].copy_from_slice(&bytes);
        })
    }

    fn truncate(&mut self, file: &str, length: u64) -> io::Result<()> {
        self.edit(file, |file| {
            file.clean_to = file.clean_to.min(length as usize);
            file.cached.resize(length as usize, 0);
        })
    }

    fn sync(&mut self, file: &str) -> io::Result<()> {
        self.edit(file, |file| {
            file.durable.truncate(file.clean_to);
            file.durable.extend_from_slice(&file.cached[file.clean_to..]);
            file.clean_to = file.cached.len();
        })
    }

    fn rename(&mut self, from: &str, to: &str) -> io::Result<()> {
        self.change(|files| files.named.remove(from).map(|file| files.named.insert(to.into(), file)))?
            .map(drop)
            .ok_or(ErrorKind::NotFound.into())
    }

    fn remove(&mut self, file: &str) -> io::Result<()> {
        self.change(|files| drop(files.named.remove(file)))
    }

    fn sync_folder(&mut self) -> io::Result<()> {
        self.change(|files| files.durably_named = files.named.clone())
    }

    fn free_bytes(&mut self) -> io::Result<u64> {
        let capacity = self.0.borrow().capacity;
        Ok(capacity.map_or(u64::MAX, |capacity| capacity.saturating_sub(self.used_bytes())))
    }
}
