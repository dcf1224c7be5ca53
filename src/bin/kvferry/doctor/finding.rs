//! The result of one check.

use std::fmt;

use serde::Serialize;
use serde_json::{Map, Value};

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    /// It matters only to some uses, or could not be found out.
    Note,
    /// kvferry works, but more slowly or with less room than it could.
    Warning,
    /// Something that kvferry does will fail.
    Problem,
}

#[derive(Serialize)]
pub struct Finding {
    /// Scripts read this name.
    pub check: &'static str,
    pub level: Level,
    message: String,
    remedy: Option<String>,
    /// The figures in the message, for scripts.
    facts: Map<String, Value>,
}

impl Finding {
    pub fn ok(check: &'static str, message: impl Into<String>) -> Self {
        Self::new(check, Level::Ok, message.into(), None)
    }

    pub fn note(check: &'static str, message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self::new(check, Level::Note, message.into(), Some(remedy.into()))
    }

    pub fn warning(check: &'static str, message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self::new(check, Level::Warning, message.into(), Some(remedy.into()))
    }

    pub fn problem(check: &'static str, message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self::new(check, Level::Problem, message.into(), Some(remedy.into()))
    }

    fn new(check: &'static str, level: Level, message: String, remedy: Option<String>) -> Self {
        Self { check, level, message, remedy, facts: Map::new() }
    }

    pub fn with(mut self, fact: &str, value: impl Into<Value>) -> Self {
        self.facts.insert(fact.into(), value.into());
        self
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let level = match self.level {
            Level::Ok => "ok",
            Level::Note => "note",
            Level::Warning => "warning",
            Level::Problem => "PROBLEM",
        };
        write!(f, "{level:<8} {:<18} {}", self.check, escape_controls(&self.message))?;
        if let Some(remedy) = &self.remedy {
            write!(f, "\n{:<27} remedy: {}", "", escape_controls(remedy))?;
        }
        Ok(())
    }
}

/// A message may quote a cgroup's name or another library's words, which must not steer the terminal.
fn escape_controls(text: &str) -> String {
    let mut escaped = String::new();
    for character in text.chars() {
        if character.is_control() {
            escaped.extend(character.escape_debug());
        } else {
            escaped.push(character);
        }
    }
    escaped
}
