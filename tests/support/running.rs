//! Running commands, and waiting for conditions.

use std::{
    process::Child,
    thread,
    time::{Duration, Instant},
};

use serde_json::Value;

/// Only a broken product takes this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Polls until `check` gives something.
#[track_caller]
pub fn eventually<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = check() {
            return found;
        }
        assert!(started.elapsed() < PATIENCE, "waited in vain until {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

/// What a command did.
#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub fn of(child: Child) -> Ran {
        let output = child.wait_with_output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Ran { code: output.status.code().unwrap(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    #[track_caller]
    pub fn ok(self) -> Ran {
        assert_eq!(self.code, 0, "{self:#?}");
        self
    }

    #[track_caller]
    pub fn fails(self, code: i32, cause: &str) -> Ran {
        assert!(self.code == code && self.stderr.contains(cause), "expected {code} and {cause:?}: {self:#?}");
        self
    }

    pub fn lines(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("{self:#?}"))
    }

    /// The counts of `send --json` that are not zero, such as `committed=3 rejected=1`.
    pub fn counts(&self) -> String {
        let counts = self.json().as_object().unwrap().clone().into_iter().filter(|(_, count)| count != 0);
        counts.map(|(name, count)| format!("{name}={count}")).collect::<Vec<_>>().join(" ")
    }
}
