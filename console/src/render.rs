//! Serves `POST /markdown` and `POST /diff`, which parse a text for a page to draw.
//!
//! They return data and never markup, so a page still makes only text nodes and elements of its own choice.

use std::time::Duration;

use axum::Json;
use pulldown_cmark::{Alignment, CodeBlockKind, Event, Options, Parser, Tag};
use serde_json::{Value, json};
use similar::TextDiff;

use crate::session::Session;

/// Anything deeper is added to its parent, so that no text can exhaust a stack here or in the browser.
const DEEPEST: usize = 40;

struct Node {
    tag: &'static str,
    /// A link's address, a list's first number, a cell's alignment or the language of some code.
    detail: String,
    children: Vec<Value>,
}

/// Returns a list of nodes, each a text or `[tag, detail, children]`.
pub(crate) async fn markdown(_: Session, Json(text): Json<String>) -> Json<Vec<Value>> {
    Json(tokio::task::spawn_blocking(move || tree(&text)).await.unwrap_or_default())
}

fn tree(text: &str) -> Vec<Value> {
    let options = Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH | Options::ENABLE_TASKLISTS;
    let mut open = vec![Node { tag: "", detail: String::new(), children: Vec::new() }];
    let mut alignments = Vec::new();
    let mut too_deep = 0;
    for event in Parser::new_ext(text, options) {
        let child = match event {
            Event::Start(_) if open.len() > DEEPEST => {
                too_deep += 1;
                continue;
            }
            Event::End(_) if too_deep > 0 => {
                too_deep -= 1;
                continue;
            }
            Event::Start(tag) => {
                let (tag, detail) = describe(tag, &open[open.len() - 1], &mut alignments);
                open.push(Node { tag, detail, children: Vec::new() });
                continue;
            }
            Event::End(_) => {
                open.pop().map(|node| json!([node.tag, node.detail, node.children])).unwrap_or_default()
            }
            Event::Text(text) | Event::Html(text) | Event::InlineHtml(text) => json!(&*text),
            Event::Code(text) => json!(["code", "", [&*text]]),
            Event::SoftBreak | Event::HardBreak => json!(["br", "", []]),
            Event::Rule => json!(["hr", "", []]),
            Event::TaskListMarker(is_done) => json!(if is_done { "☑ " } else { "☐ " }),
            _ => continue,
        };
        let Some(parent) = open.last_mut() else { break };
        // The parser cuts a text at characters such as `_`, and the page looks for whole paths in it.
        match (parent.children.last_mut(), child) {
            (Some(Value::String(last)), Value::String(more)) => *last += &more,
            (_, child) => parent.children.push(child),
        }
    }
    open.pop().map(|root| root.children).unwrap_or_default()
}

fn describe(tag: Tag<'_>, parent: &Node, alignments: &mut Vec<Alignment>) -> (&'static str, String) {
    let plain = match tag {
        Tag::Link { dest_url, .. } => return ("link", dest_url.into_string()),
        Tag::Image { dest_url, .. } => return ("image", dest_url.into_string()),
        Tag::List(Some(first)) => return ("ol", first.to_string()),
        Tag::CodeBlock(CodeBlockKind::Fenced(language)) => return ("pre", language.into_string()),
        Tag::TableCell => {
            let alignment = alignments.get(parent.children.len()).unwrap_or(&Alignment::None);
            return (
                if parent.tag == "thead" { "th" } else { "td" },
                format!("{alignment:?}").to_lowercase(),
            );
        }
        Tag::Table(columns) => {
            *alignments = columns;
            "table"
        }
        // The page's own title is its only `h1`.
        Tag::Heading { level, .. } => ["h2", "h3", "h4"][(level as usize - 1).min(2)],
        Tag::CodeBlock(CodeBlockKind::Indented) | Tag::HtmlBlock => "pre",
        Tag::Paragraph => "p",
        Tag::BlockQuote(_) => "blockquote",
        Tag::List(None) => "ul",
        Tag::Item => "li",
        Tag::TableHead => "thead",
        Tag::TableRow => "tr",
        Tag::Emphasis => "em",
        Tag::Strong => "strong",
        Tag::Strikethrough => "del",
        _ => "span",
    };
    (plain, String::new())
}

/// Takes `[old, new]`, and returns every line with its sign, which is `-`, `+` or a space.
pub(crate) async fn diff(_: Session, Json([old, new]): Json<[String; 2]>) -> Json<Vec<[String; 2]>> {
    let compare = move || {
        let diff = TextDiff::configure().timeout(Duration::from_secs(1)).diff_lines(&old, &new);
        diff.iter_all_changes().map(|change| [change.tag().to_string(), change.value().into()]).collect()
    };
    Json(tokio::task::spawn_blocking(compare).await.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn html_stays_text_and_depth_is_bounded() {
        assert_eq!(json!(tree("a_b <i x=1>*c*")), json!([["p", "", ["a_b <i x=1>", ["em", "", ["c"]]]]]));
        let deep = json!(tree(&format!("{} plum", ">".repeat(100_000)))).to_string();
        assert_eq!((deep.matches("blockquote").count(), deep.contains("plum")), (DEEPEST, true));
    }
}
