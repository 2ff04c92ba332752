//! Applying the rules of a running agent, and of each one above it, to the built-in file tools.

use std::{borrow::Cow, sync::Arc};

use async_trait::async_trait;
use serde_json::Value;

use crate::{
    Context, Gate, ToolCall,
    error::{BackendError, BackendErrorKind},
    path,
    permissions::{
        CheckedPath, Mode,
        Operation::{self, Read, Write},
        Rules,
    },
    run::backend::{Backend, Bytes, Content, Edit, Entry, Files, Found, Listing, Match, Search},
};

type Result<T> = std::result::Result<T, BackendError>;

/// An agent's backend, behind whatever rules the context of each call has.
pub(crate) struct GuardedFiles {
    backend: Backend,
}

/// What the backend is given for an operation that the rules allow.
struct Allowed<'a> {
    path: String,
    context: Cow<'a, Context>,
}

impl GuardedFiles {
    pub(crate) fn new(backend: Backend) -> Self {
        Self { backend }
    }

    async fn resolve(&self, path: &str, context: &Context) -> Result<CheckedPath> {
        let rules = context.scope.guards.rules();
        let asked = path::absolute(self.working_directory(), path)?;
        // With a sandbox, rules are only about routes, and no link that the shell makes leads into one.
        let is_outside_rules =
            self.backend.shell_reaches(&asked) && rules.iter().all(|rules| rules.are_in_routes);
        let real = if is_outside_rules {
            asked.clone()
        } else {
            self.backend.files.real_path(&asked, context).await?
        };
        let refuses_from = if context.is_unapproved { Mode::Interrupt } else { Mode::Deny };
        Ok(CheckedPath { asked, real, rules, refuses_from })
    }

    /// The backend gets the path that was checked, so that it cannot read `..` in another way.
    async fn check<'a>(
        &self,
        operations: &[Operation],
        path: &str,
        context: &'a Context,
    ) -> Result<Allowed<'a>> {
        if context.scope.guards.rules().is_empty() {
            return Ok(Allowed { path: path.into(), context: Cow::Borrowed(context) });
        }
        let checked = self.resolve(path, context).await?;
        operations.iter().try_for_each(|operation| require(*operation, &checked))?;
        let slash = if path.ends_with('/') && operations == [Write] { "/" } else { "" };
        Ok(Allowed { context: Cow::Owned(context.with_checked_path(&checked)), path: checked.asked + slash })
    }

    async fn is_file(&self, path: &str, context: &Context) -> bool {
        let listing = self.backend.files.ls(path, context).await;
        listing.is_err_and(|error| {
            matches!(error.kind(), BackendErrorKind::NotADirectory | BackendErrorKind::NotFound)
        })
    }

    /// The gate that one agent's `rules` put before a call.
    pub(crate) async fn gate(
        &self,
        rules: &Arc<Rules>,
        call: &ToolCall,
        context: &Context,
    ) -> crate::Result<Option<Gate>> {
        let needed = match self.needs_approval(rules, call, context).await {
            Err(error) if error.kind() == BackendErrorKind::Unavailable => return Err(error.into()),
            // If it cannot be told where a path leads, a person decides.
            needed => needed.unwrap_or(true),
        };
        Ok(needed.then(|| Gate::new("This path needs approval.")))
    }

    /// Whether a call could touch a path that needs approval.
    async fn needs_approval(&self, rules: &Arc<Rules>, call: &ToolCall, context: &Context) -> Result<bool> {
        let (operations, field, default, deep): (&[_], _, _, _) = match call.name.as_str() {
            "read_file" => (&[Read], "file_path", "", false),
            "write_file" => (&[Write], "file_path", "", false),
            "edit_file" => (&[Read, Write], "file_path", "", false),
            "delete" => (&[Write], "file_path", "", true),

            "ls" | "glob" | "grep" => (&[Read], "path", ".", true),
            _ => return Ok(false),
        };
        let arguments: Value = serde_json::from_str(&call.arguments).unwrap_or_default();
        let given = arguments[field].as_str().filter(|path| !path.is_empty());
        let may_ask = operations.iter().any(|operation| rules.may_give(Mode::Interrupt, *operation, "/"));
        if !may_ask || (given.is_none() && default.is_empty()) {
            return Ok(false);
        }
        let checked = self.resolve(given.unwrap_or(default), context).await?;
        if operations.iter().any(|operation| checked.verdict(*operation) == Mode::Deny) {
            return Ok(false);
        }
        if given.is_none() && call.name != "ls" {
            // Such a search also covers every route.
            return Ok(true);
        }
        let checked = CheckedPath { rules: vec![rules.clone()], ..checked };
        let deep = deep && !self.is_file(&checked.asked, context).await;
        Ok(operations.iter().any(|&operation| {
            if deep {
                checked.may_give(Mode::Interrupt, operation)
            } else {
                checked.verdict(operation) == Mode::Interrupt
            }
        }))
    }
}

fn require(operation: Operation, checked: &CheckedPath) -> Result<()> {
    match checked.verdict(operation) {
        verdict if verdict < checked.refuses_from => Ok(()),
        Mode::Deny => Err(denied(operation, &checked.asked)),
        _ => {
            let message = format!("{} now needs approval; make the call again to ask for it", checked.asked);
            Err(BackendError::new(BackendErrorKind::Other, message))
        }
    }
}

fn denied(operation: Operation, path: &str) -> BackendError {
    let operation = if operation == Read { "read" } else { "write" };
    BackendError::new(BackendErrorKind::Other, format!("permission denied for {operation} on {path}"))
}

#[async_trait]
impl Files for GuardedFiles {
    fn working_directory(&self) -> &str {
        self.backend.files.working_directory()
    }

    async fn ls(&self, path: &str, context: &Context) -> Result<Listing> {
        let Allowed { path, context } = self.check(&[Read], path, context).await?;
        let mut listing = self.backend.files.ls(&path, &context).await?;
        listing.entries.retain(|entry| !context.hides(&entry.path));
        Ok(listing)
    }

    async fn read(&self, path: &str, offset: u64, limit: u64, context: &Context) -> Result<Content> {
        let Allowed { path, context } = self.check(&[Read], path, context).await?;
        self.backend.files.read(&path, offset, limit, &context).await
    }

    async fn download(&self, path: &str, context: &Context) -> Result<Bytes> {
        let Allowed { path, context } = self.check(&[Read], path, context).await?;
        self.backend.files.download(&path, &context).await
    }

    async fn write(&self, path: &str, content: Bytes, context: &Context) -> Result<()> {
        let Allowed { path, context } = self.check(&[Write], path, context).await?;
        self.backend.files.write(&path, content, &context).await
    }

    /// Whether an edit matches tells what the file holds, so it is a read too.
    async fn edit(&self, path: &str, edit: &Edit, context: &Context) -> Result<u64> {
        let Allowed { path, context } = self.check(&[Write, Read], path, context).await?;
        self.backend.files.edit(&path, edit, &context).await
    }

    async fn delete(&self, path: &str, context: &Context) -> Result<()> {
        if context.scope.guards.rules().is_empty() {
            return self.backend.files.delete(path, context).await;
        }
        let followed = self.resolve(path, context).await?;
        require(Write, &followed)?;
        // A link is removed from the directory that really holds it, wherever it leads itself.
        let path = &followed.asked;
        let name = path::name(path);
        let holder = self.resolve(&path[..path.len() - name.len()], context).await?;
        let removed = CheckedPath { real: path::join(&holder.real, name), ..followed.clone() };
        require(Write, &removed)?;
        if followed.may_hold_refused(Write) || removed.may_hold_refused(Write) {
            let context = &context.with_checked_path(&followed);
            if !(self.is_file(path, context).await && self.is_file(&removed.real, context).await) {
                return Err(denied(Write, &format!("{path} or on something that it may hold")));
            }
        }
        self.backend.files.delete(path, &context.with_checked_path(&holder)).await
    }

    async fn glob(&self, pattern: &str, path: Option<&str>, context: &Context) -> Result<Found<Entry>> {
        let Allowed { path: root, context } = self.check(&[Read], path.unwrap_or("."), context).await?;
        let mut found = self.backend.files.glob(pattern, path.and(Some(&root)), &context).await?;
        found.items.retain(|entry| !context.hides(&entry.path));
        Ok(found)
    }

    async fn grep(&self, search: &Search, context: &Context) -> Result<Found<Match>> {
        if context.scope.guards.rules().is_empty() {
            return self.backend.files.grep(search, context).await;
        }
        let Allowed { path, context } =
            self.check(&[Read], search.path.as_deref().unwrap_or("."), context).await?;
        // A backend may not skip hidden files. Their lines must not count, or "there are more" would
        // tell what a denied file holds.
        let unlimited =
            Search { path: search.path.as_ref().map(|_| path), max_count: u64::MAX, ..search.clone() };
        let mut found = self.backend.files.grep(&unlimited, &context).await?;
        found.items.retain(|line| !context.hides(&line.path));
        found.binary_files.retain(|path| !context.hides(path));
        search.cap(&mut found);
        Ok(found)
    }
}

impl Context {
    /// This context, for the backend's work on a path that the permissions have let through.
    fn with_checked_path(&self, checked: &CheckedPath) -> Self {
        let mut context = self.clone();
        context.checked = Some(Arc::new(checked.clone()));
        context
    }

    /// For a backend: whether permissions hide this absolute path of its own from the listing or
    /// search that is running. Hidden results are removed afterwards in any case. A backend that limits
    /// its results should skip them first, so that they neither use up the limit nor show through it.
    pub fn hides(&self, path: &str) -> bool {
        self.checked.as_ref().is_some_and(|checked| checked.hides(&path::join(&self.mount, path)))
    }

    /// For a backend with links: fails unless its `path` still leads to the `real` one that the
    /// permissions let through.
    pub(crate) fn check_destination(&self, path: &str, real: &str) -> Result<()> {
        match &self.checked {
            // A path with no links is the one that was asked for, which has passed too.
            Some(checked) if path != real && path::join(&self.mount, real) != checked.real => {
                let message = format!("the links of {} changed during the call; try again", checked.asked);
                Err(BackendError::new(BackendErrorKind::Other, message))
            }
            _ => Ok(()),
        }
    }
}
