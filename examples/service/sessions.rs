//! One SQLite database for each session, which lives in an actor.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use ringleader::{Cluster, ErrorKind, actor};
use rusqlite::types::ValueRef;

use crate::{Response, failure};

const MAX_SESSIONS: usize = 64;
const MAX_ANSWER: usize = 1 << 20;
const QUERY_TIMEOUT: Duration = Duration::from_secs(2);

struct Database(rusqlite::Connection);

#[actor]
impl Database {
    fn open() -> Result<Self, rusqlite::Error> {
        let connection = rusqlite::Connection::open_in_memory()?;
        // A client gets no way to the server's files.
        connection.set_limit(rusqlite::limits::Limit::SQLITE_LIMIT_ATTACHED, 0)?;
        Ok(Self(connection))
    }

    /// Runs one statement. Each row is a line, with `|` between its values.
    fn query(&self, sql: &str) -> Result<String, Box<dyn std::error::Error>> {
        let mut statement = self.0.prepare(sql)?;
        let (columns, mut answer) = (statement.column_count(), String::new());
        let mut rows = statement.query([])?;
        while let Some(row) = rows.next()? {
            let values: Vec<_> = (0..columns).map(|at| text(row.get_ref_unwrap(at))).collect();
            answer += &(values.join("|") + "\n");
            if answer.len() > MAX_ANSWER {
                return Err(format!("the limit of an answer is {MAX_ANSWER} bytes").into());
            }
        }
        Ok(answer.trim_end_matches('\n').into())
    }
}

fn text(value: ValueRef) -> String {
    match value {
        ValueRef::Null => String::new(),
        ValueRef::Integer(number) => number.to_string(),
        ValueRef::Real(number) => number.to_string(),
        ValueRef::Text(bytes) | ValueRef::Blob(bytes) => String::from_utf8_lossy(bytes).into(),
    }
}

/// By the name that its client has given it.
#[derive(Default)]
pub struct Sessions(Mutex<HashMap<String, DatabaseActor>>);

fn unknown() -> Response {
    ("404 Not Found", "there is no such session: PUT it first".into())
}

impl Sessions {
    pub async fn open(&self, cluster: &Cluster, name: &str) -> Response {
        // In a process of its own, a query that never ends costs no other session.
        let database = match cluster.pool().create_async(DatabaseActor::open().alone()).await {
            Ok(database) => database,
            Err(error) => return failure(error),
        };
        let mut sessions = self.0.lock().unwrap();
        if sessions.contains_key(name) {
            return ("409 Conflict", "that session is open".into());
        } else if sessions.len() == MAX_SESSIONS {
            return ("503 Service Unavailable", format!("the limit is {MAX_SESSIONS} sessions"));
        }
        sessions.insert(name.into(), database);
        ("201 Created", "open".into())
    }

    /// If the client hangs up meanwhile, the statement still runs to its end.
    pub async fn query(&self, name: &str, sql: &str) -> Response {
        let Some(database) = self.0.lock().unwrap().get(name).cloned() else { return unknown() };
        match database.query(sql).timeout(QUERY_TIMEOUT).await {
            Ok(answer) => ("200 OK", answer),
            Err(error) => {
                if error.kind() == ErrorKind::WorkerDied || error.exit_status().is_some() {
                    self.close(name);
                }
                failure(error)
            }
        }
    }

    /// The connection and its process end with the last handle.
    pub fn close(&self, name: &str) -> Response {
        self.0.lock().unwrap().remove(name).map_or_else(unknown, |_| ("200 OK", "closed".into()))
    }
}
