//! A shared backend is a backend, so one can be chosen at run time.

use std::sync::Arc;

use async_trait::async_trait;

use super::{
    Bytes, Command, Content, Edit, Entry, Execution, Files, Found, Listing, Match, Result, Sandbox, Search,
};
use crate::Context;

#[async_trait]
impl<F: Files + ?Sized> Files for Arc<F> {
    fn working_directory(&self) -> &str {
        (**self).working_directory()
    }

    async fn real_path(&self, path: &str, context: &Context) -> Result<String> {
        (**self).real_path(path, context).await
    }

    async fn ls(&self, path: &str, context: &Context) -> Result<Listing> {
        (**self).ls(path, context).await
    }

    async fn read(&self, path: &str, offset: u64, limit: u64, context: &Context) -> Result<Content> {
        (**self).read(path, offset, limit, context).await
    }

    async fn download(&self, path: &str, context: &Context) -> Result<Bytes> {
        (**self).download(path, context).await
    }

    async fn write(&self, path: &str, content: Bytes, context: &Context) -> Result<()> {
        (**self).write(path, content, context).await
    }

    async fn edit(&self, path: &str, edit: &Edit, context: &Context) -> Result<u64> {
        (**self).edit(path, edit, context).await
    }

    async fn delete(&self, path: &str, context: &Context) -> Result<()> {
        (**self).delete(path, context).await
    }

    async fn glob(&self, pattern: &str, path: Option<&str>, context: &Context) -> Result<Found<Entry>> {
        (**self).glob(pattern, path, context).await
    }

    async fn grep(&self, search: &Search, context: &Context) -> Result<Found<Match>> {
        (**self).grep(search, context).await
    }
}

#[async_trait]
impl<S: Sandbox + ?Sized> Sandbox for Arc<S> {
    fn outside_shell(&self) -> Vec<String> {
        (**self).outside_shell()
    }

    async fn execute(&self, command: &Command, context: &Context) -> Result<Execution> {
        (**self).execute(command, context).await
    }

    async fn run_python(&self, variables: &str, cell: &Command, context: &Context) -> Result<Execution> {
        (**self).run_python(variables, cell, context).await
    }

    async fn cancel(&self, id: &str, context: &Context) -> Result<Execution> {
        (**self).cancel(id, context).await
    }
}
