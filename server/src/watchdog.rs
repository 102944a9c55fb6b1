//! The file that says what a dead process was running, and the watch on a process that does not die.

use std::{
    fs::OpenOptions,
    io,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::Path,
    time::Duration,
};

use anyhow::anyhow;
use memmap2::MmapRaw;
use tokio::time::{MissedTickBehavior, interval};
use twinlog_engine::{Marks, SharedMarks};

use crate::hub::Handle;

/// How often within its deadline a handler is looked at.
const LOOKS: u32 = 20;

/// Marks in a mapped file. It is never synced: the page cache outlives a process, and no input cuts the power.
pub(crate) struct MarkFile(MmapRaw);

impl MarkFile {
    pub fn open(folder: &Path) -> io::Result<MarkFile> {
        let file = OpenOptions::new()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .open(folder.join("running"))?;
        // Written out, since a store into a hole would end the process if the disk is full.
        if file.metadata()?.len() < size_of::<Marks>() as u64 {
            file.write_all_at(&[0; size_of::<Marks>()], 0)?;
        }
        MmapRaw::map_raw(&file).map(MarkFile)
    }
}

impl AsRef<Marks> for MarkFile {
    #[expect(
        unsafe_code,
        reason = "two writes to the file take 3 µs, and all the rest of an input takes 0.4 µs"
    )]
    fn as_ref(&self) -> &Marks {
        // SAFETY: the mapping starts at a page, is long enough, and lives as long as `self`. `Marks` is made of
        // atomic integers alone, so any bytes are valid and may change at any time.
        unsafe { &*self.0.as_ptr().cast() }
    }
}

/// Ends the node when one run of application code has outlasted `deadline`.
///
/// It counts its own looks instead of reading a clock, so a process that was paused convicts nobody.
pub(crate) async fn watch(marks: SharedMarks, deadline: Duration, node: Handle) {
    let (mut looks, threads) = (interval(deadline / LOOKS), &(*marks).as_ref().threads);
    looks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    // What the last process left stays until it has been committed.
    let mut seen = threads.each_ref().map(|mark| (mark.run(), None));
    loop {
        looks.tick().await;
        for (mark, (run, count)) in threads.iter().zip(&mut seen) {
            let is_the_same = std::mem::replace(run, mark.run()) == *run;
            *count = if is_the_same { count.map(|count| count + 1) } else { run.map(|_| 0) };
            if *count == Some(LOOKS) {
                mark.declare_hung();
                return node.fail(anyhow!("a handler has not returned within {deadline:?}"));
            }
        }
    }
}
