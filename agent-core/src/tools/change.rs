//! The tools that change files.
//!
//! Each runs alone. Telling whether two calls touch the same file would take the sandbox's links,
//! and a command's effects cannot be told at all, so a change is ordered against every other call.

use std::sync::Arc;

use async_trait::async_trait;
use serde::Deserialize;
use serde_json::json;

use crate::{
    Context, Invocation, Tool, ToolCall, ToolSpec,
    backend::{Content, Edit, Files},
    run::{Output, object_schema, text_output},
};

pub(super) struct WriteFile(pub(super) Arc<dyn Files>);

#[async_trait]
impl Tool for WriteFile {
    fn spec(&self) -> ToolSpec {
        let description = "Write a text file, replacing any that is there and making its parent directories. \
            To change part of a file, use edit_file.";
        let properties = json!({"file_path": {"type": "string"}, "content": {"type": "string"}});
        ToolSpec::new("write_file", description, object_schema(properties, &["file_path", "content"]))
    }

    fn runs_alone(&self) -> bool {
        true
    }

    fn is_repeatable(&self, _: &ToolCall) -> bool {
        true
    }

    async fn call(&self, invocation: &Invocation, context: &Context) -> Output {
        #[derive(Deserialize)]
        struct Arguments {
            file_path: String,
            content: String,
        }
        let Arguments { file_path, content } = invocation.call.parse()?;
        // A file that is missing, huge or not to be read has no form to keep.
        let old = self.0.download(&file_path, context).await.unwrap_or_default();
        let new = berth_files::rewrite(&old, &content);
        self.0.write(&file_path, new.bytes.into(), context).await?;
        let mut result = format!("Updated file {file_path}");
        if !new.kept.is_empty() {
            let kept = new.kept.join(" and ");
            result +=
                &format!("\n[It has {kept}, as before. To drop that, delete the file and write it again.]");
        }
        if let Some(encoding) = new.lost_encoding {
            result += &format!("\n[It is now in UTF-8, since {encoding} cannot hold all of its text.]");
        }
        text_output(result)
    }
}

pub(super) struct EditFile(pub(super) Arc<dyn Files>);

#[async_trait]
impl Tool for EditFile {
    fn spec(&self) -> ToolSpec {
        let description = "Replace text in a file. old_string must match exactly, whitespace included, so read the file \
            first. It must occur once, unless replace_all is true: add nearby lines to make it unique. Changes to files \
            in one reply are made in the order given.";
        let properties = json!({
            "file_path": {"type": "string"},
            "old_string": {"type": "string"},
            "new_string": {"type": "string"},
            "replace_all": {"type": "boolean", "description": "Default false."},
        });
        ToolSpec::new(
            "edit_file",
            description,
            object_schema(properties, &["file_path", "old_string", "new_string"]),
        )
    }

    fn runs_alone(&self) -> bool {
        true
    }

    async fn call(&self, invocation: &Invocation, context: &Context) -> Output {
        #[derive(Deserialize)]
        struct Arguments {
            file_path: String,
            old_string: String,
            new_string: String,
            replace_all: Option<bool>,
        }
        let Arguments { file_path, old_string, new_string, replace_all } = invocation.call.parse()?;
        let is_ascii = new_string.is_ascii();
        let edit = Edit { replace_all: replace_all.unwrap_or(false), ..Edit::new(old_string, new_string) };
        let count = self.0.edit(&file_path, &edit, context).await?;
        let mut result = format!("Edited {file_path}: replaced {count} instance(s)");
        // A wrong guess would do no harm to ASCII, so most edits are spared this read.
        if !is_ascii && let Ok(Content::Text(page)) = self.0.read(&file_path, 0, 1, context).await {
            result
                .extend(page.guessed_encoding.iter().map(|name| format!(", written as {name:.20}, a guess")));
        }
        text_output(result)
    }
}

pub(super) struct Delete(pub(super) Arc<dyn Files>);

#[async_trait]
impl Tool for Delete {
    fn spec(&self) -> ToolSpec {
        let description = "Delete a file, or a directory with everything in it. This cannot be undone.";
        ToolSpec::new(
            "delete",
            description,
            object_schema(json!({"file_path": {"type": "string"}}), &["file_path"]),
        )
    }

    fn runs_alone(&self) -> bool {
        true
    }

    async fn call(&self, invocation: &Invocation, context: &Context) -> Output {
        #[derive(Deserialize)]
        struct Arguments {
            file_path: String,
        }
        let Arguments { file_path } = invocation.call.parse()?;
        self.0.delete(&file_path, context).await?;
        text_output(format!("Deleted {file_path}"))
    }
}
