//! Settings that must not be logged.

use std::{
    env, fmt, fs,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Deserializer, de::Error};
use toml::Value;

/// Where a secret is: `{ env = "NAME" }` or `{ file = "PATH" }`. It is read anew for each connection.
#[derive(Clone)]
pub struct Secret(Place);

#[derive(Clone, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Place {
    Env(String),
    File(PathBuf),
    #[serde(skip)]
    Given(String),
}

impl Secret {
    /// A `url` may also be written out, or be a list.
    pub(crate) fn or_given<'de, D: Deserializer<'de>>(value: D) -> Result<Secret, D::Error> {
        let text = |value: &Value| value.as_str().map(str::to_owned);
        let value = Value::deserialize(value)?;
        let list = || value.as_array()?.iter().map(text).collect::<Option<Vec<_>>>();
        match text(&value).or_else(|| Some(list()?.join("\n"))) {
            Some(given) => Ok(Secret(Place::Given(given))),
            None => Secret::deserialize(value).map_err(D::Error::custom),
        }
    }

    pub(crate) fn read(&self, folder: &Path) -> Result<String, String> {
        let text = match &self.0 {
            Place::Given(text) => return Ok(text.clone()),
            Place::Env(name) => {
                env::var(name).map_err(|_| format!("the environment has no text in {name}"))?
            }
            Place::File(path) => fs::read_to_string(folder.join(path))
                .map_err(|error| format!("cannot read {}: {error}", path.display()))?,
        };
        Ok(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).into())
    }
}

/// Its error does not quote what stands there, since that may be the secret itself.
impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Secret, D::Error> {
        let rule = |_| D::Error::custom(r#"a secret is given as { env = "NAME" } or { file = "PATH" }"#);
        Place::deserialize(Value::deserialize(value)?).map(Secret).map_err(rule)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("***")
    }
}
