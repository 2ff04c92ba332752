//! Applying the rules: denials around the backend, and approvals as middleware.

use async_trait::async_trait;
use serde_json::Value;

use super::{
    Mode,
    Operation::{self, Read, Write},
    Permission, Rules, rebase,
};
use crate::{
    Context, Gate, Middleware, ToolCall,
    backend::{
        Backend, BackendError, BackendErrorKind, Bytes, Content, Edit, Entry, Files, Found, Listing, Match,
        Search, path,
    },
};

type Result<T> = std::result::Result<T, BackendError>;

pub(crate) struct Guard {
    rules: Rules,
    backend: Backend,
}

/// A path as it was asked for, and where its links lead. Both must pass.
struct Names([String; 2]);

impl Guard {
    pub(crate) fn new(permissions: &[Permission], backend: Backend) -> crate::Result<Self> {
        Ok(Self { rules: Rules::new(permissions, &backend)?, backend })
    }

    async fn names(&self, path: &str, context: &Context) -> Result<Names> {
        let asked = path::absolute(self.working_directory(), path)?;
        // No rule is about such a path, and no link there leads into a route.
        let real = match self.backend.shell_reaches(&asked) {
            true => asked.clone(),
            false => self.backend.files.real_path(&asked, context).await?,
        };
        Ok(Names([asked, real]))
    }

    fn verdict(&self, operation: Operation, Names(names): &Names) -> Mode {
        names.iter().map(|name| self.rules.at(operation, name)).max().unwrap_or_default()
    }

    fn may_give(&self, mode: Mode, operation: Operation, Names(names): &Names) -> bool {
        names.iter().any(|name| self.rules.may_give(mode, operation, name))
    }

    /// The backend gets the path that was checked, so that it cannot read `..` in another way.
    async fn check(&self, operations: &[Operation], path: &str, context: &Context) -> Result<Names> {
        let names = self.names(path, context).await?;
        match operations.iter().find(|operation| self.verdict(**operation, &names) == Mode::Deny) {
            Some(operation) => Err(denied(*operation, &names.0[0])),
            None => Ok(names),
        }
    }

    fn is_visible(&self, Names([asked, real]): &Names, found: &str) -> bool {
        self.verdict(Read, &Names([found.into(), rebase(found, asked, real)])) != Mode::Deny
    }

    async fn is_file(&self, path: &str, context: &Context) -> bool {
        let listing = self.backend.files.ls(path, context).await;
        listing.is_err_and(|error| {
            matches!(error.kind(), BackendErrorKind::NotADirectory | BackendErrorKind::NotFound)
        })
    }

    /// Whether a call could touch a path that needs approval.
    async fn needs_approval(&self, call: &ToolCall, context: &Context) -> Result<bool> {
        let arguments: Value = serde_json::from_str(&call.arguments).unwrap_or_default();
        let (operations, field, default, deep): (&[_], _, _, _) = match call.name.as_str() {
            "read_file" => (&[Read], "file_path", "", false),
            "write_file" => (&[Write], "file_path", "", false),
            "edit_file" => (&[Read, Write], "file_path", "", false),
            "delete" => (&[Write], "file_path", "", true),

            "ls" | "glob" | "grep" => (&[Read], "path", ".", true),
            _ => return Ok(false),
        };
        let given = arguments[field].as_str().filter(|path| !path.is_empty());
        let asks = |path: &str| {
            operations.iter().any(|operation| self.rules.may_give(Mode::Interrupt, *operation, path))
        };
        if !asks("/") || (given.is_none() && default.is_empty()) {
            return Ok(false);
        }
        let names = self.names(given.unwrap_or(default), context).await?;
        if operations.iter().any(|operation| self.verdict(*operation, &names) == Mode::Deny) {
            return Ok(false);
        } else if given.is_none() && call.name != "ls" {
            // Such a search also covers every route.
            return Ok(true);
        }
        let deep = deep && !self.is_file(&names.0[0], context).await;
        Ok(operations.iter().any(|&operation| match deep {
            true => self.may_give(Mode::Interrupt, operation, &names),
            false => self.verdict(operation, &names) == Mode::Interrupt,
        }))
    }
}

fn denied(operation: Operation, path: &str) -> BackendError {
    let operation = if operation == Read { "read" } else { "write" };
    BackendError::new(BackendErrorKind::Other, format!("permission denied for {operation} on {path}"))
}

#[async_trait]
impl Middleware for Guard {
    async fn gate(&self, call: &ToolCall, context: &Context) -> crate::Result<Option<Gate>> {
        let needed = match self.needs_approval(call, context).await {
            Err(error) if error.kind() == BackendErrorKind::Unavailable => return Err(error.into()),
            // If it cannot be told where a path leads, a person decides.
            needed => needed.unwrap_or(true),
        };
        Ok(needed.then(|| Gate::new("This path needs approval.")))
    }
}

#[async_trait]
impl Files for Guard {
    fn working_directory(&self) -> &str {
        self.backend.files.working_directory()
    }

    async fn ls(&self, path: &str, context: &Context) -> Result<Listing> {
        let names = self.check(&[Read], path, context).await?;
        let mut listing = self.backend.files.ls(&names.0[0], context).await?;
        listing.entries.retain(|entry| self.is_visible(&names, &entry.path));
        Ok(listing)
    }

    async fn read(&self, path: &str, offset: u64, limit: u64, context: &Context) -> Result<Content> {
        let Names([path, _]) = self.check(&[Read], path, context).await?;
        self.backend.files.read(&path, offset, limit, context).await
    }

    async fn download(&self, path: &str, context: &Context) -> Result<Bytes> {
        let Names([path, _]) = self.check(&[Read], path, context).await?;
        self.backend.files.download(&path, context).await
    }

    async fn write(&self, path: &str, content: Bytes, context: &Context) -> Result<()> {
        let Names([checked, _]) = self.check(&[Write], path, context).await?;
        self.backend
            .files
            .write(&(checked + if path.ends_with('/') { "/" } else { "" }), content, context)
            .await
    }

    /// Whether an edit matches tells what the file holds, so it is a read too.
    async fn edit(&self, path: &str, edit: &Edit, context: &Context) -> Result<u64> {
        let Names([path, _]) = self.check(&[Write, Read], path, context).await?;
        self.backend.files.edit(&path, edit, context).await
    }

    async fn delete(&self, path: &str, context: &Context) -> Result<()> {
        let names = self.check(&[Write], path, context).await?;
        let path = &names.0[0];
        // A link is removed from the directory that really holds it, wherever it leads itself.
        let name = path::name(path);
        let Names([_, holder]) = self.names(&path[..path.len() - name.len()], context).await?;
        let holds_denied = self.may_give(Mode::Deny, Write, &names) && !self.is_file(path, context).await;
        if holds_denied || self.rules.at(Write, &path::join(&holder, name)) == Mode::Deny {
            return Err(denied(Write, &format!("{path} or on something that it may hold")));
        }
        self.backend.files.delete(path, context).await
    }

    async fn glob(&self, pattern: &str, path: Option<&str>, context: &Context) -> Result<Found<Entry>> {
        let names = self.check(&[Read], path.unwrap_or("."), context).await?;
        let mut found = self.backend.files.glob(pattern, path.and(Some(&names.0[0])), context).await?;
        found.items.retain(|entry| self.is_visible(&names, &entry.path));
        Ok(found)
    }

    async fn grep(&self, search: &Search, context: &Context) -> Result<Found<Match>> {
        let names = self.check(&[Read], search.path.as_deref().unwrap_or("."), context).await?;
        // Hidden lines must not count, or "there are more" would tell what a denied file holds.
        let path = search.path.as_ref().map(|_| names.0[0].clone());
        let mut found =
            self.backend.files.grep(&Search { path, max_count: u64::MAX, ..search.clone() }, context).await?;
        found.items.retain(|line| self.is_visible(&names, &line.path));
        search.cap(&mut found);
        Ok(found)
    }
}
