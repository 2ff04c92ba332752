//! Keeping personal data from the model.

use std::net::IpAddr;

use async_trait::async_trait;
use regex::Regex;
use sha2::{Digest, Sha256};

use crate::{
    Block, Context, Error, ErrorKind, Invocation, Middleware, ModelRequest, NextModel, NextTool, Reply,
    Result, Role, State, ToolError, tools::Output,
};

/// Finds one kind of personal data in the user's messages and in tool results, before the model or
/// a subagent sees them. It goes by patterns, so data in another spelling or in an image gets through.
/// Add it after any middleware that adds messages, such as [`AsyncSubagents`](crate::AsyncSubagents).
#[derive(Clone, Debug)]
#[must_use]
pub struct Pii {
    kind: String,
    pattern: Regex,
    /// The length of the part of a match that really is of the kind, if any is.
    confirm: fn(&str) -> Option<usize>,
    strategy: PiiStrategy,
    in_replies: bool,
}

/// What [`Pii`] does with a find.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum PiiStrategy {
    /// `[REDACTED_EMAIL]`.
    #[default]
    Redact,
    /// Stars for all but the last four characters.
    Mask,
    /// `<email:1a2b3c4d>`, so that equal values stay equal. A short value can be guessed from it.
    Hash,
    /// A message ends the run with [`ErrorKind::Blocked`]; a result becomes an error.
    Block,
}

impl Pii {
    /// A built-in kind: `email`, `credit_card`, `ip`, `mac_address` or `url`.
    pub fn new(kind: &str) -> Result<Self> {
        // Boundaries are ASCII ones, since Chinese or Japanese text has no spaces around an address.
        let (pattern, confirm): (_, Option<fn(&str) -> _>) = match kind {
            "email" => (r"[A-Za-z0-9._%+'-]+@[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)*\.[A-Za-z]{2,}", None),
            "credit_card" => (r"(?-u:\b)[2-6]([ -]?[0-9]){12,18}", Some(card_length)),
            "ip" => (
                r"(?i)[0-9a-f]{0,4}(:[0-9a-f]{0,4}){2,7}(\.[0-9]{1,3}){0,3}|(?-u:\b)[0-9]{1,3}(\.[0-9]{1,3}){3}(?-u:\b)",
                Some(address_length),
            ),
            "mac_address" => (r"(?i)(?-u:\b)[0-9a-f]{2}([:-][0-9a-f]{2}){5}(?-u:\b)", None),
            "url" => (r#"(?i)(https?://|www\.)[^\s<>"']*[^\s<>"'.,;:!?)\]]"#, None),
            _ => {
                return Err(Error::config(format!(
                    "{kind:?} is not a built-in kind of personal data; use email, credit_card, ip, mac_address or url, or give a pattern"
                )));
            }
        };
        let pii = Self::custom(kind, pattern)?;
        Ok(Self { confirm: confirm.unwrap_or(pii.confirm), ..pii })
    }

    /// A kind of the caller's own, by a regular expression.
    pub fn custom(kind: &str, pattern: &str) -> Result<Self> {
        let pattern = Regex::new(pattern)
            .map_err(|error| Error::config(format!("the pattern for {kind} is wrong: {error}")))?;
        let confirm = |found: &str| Some(found.len()).filter(|length| *length > 0);
        Ok(Self { kind: kind.into(), pattern, confirm, strategy: PiiStrategy::default(), in_replies: false })
    }

    /// What to do with a find.
    pub fn strategy(self, strategy: PiiStrategy) -> Self {
        Self { strategy, ..self }
    }

    /// Also cleans the text of the model's replies, which are then not streamed.
    pub fn in_replies(self) -> Self {
        Self { in_replies: true, ..self }
    }

    /// The text without the data, if it had any.
    fn cleaned(&self, text: &str) -> Option<String> {
        let (mut cleaned, mut copied, mut at) = (String::new(), 0, 0);
        while let Some(found) = (at < text.len()).then(|| self.pattern.find_at(text, at)).flatten() {
            let (start, found) = (found.start(), found.as_str());
            if let Some(length) = (self.confirm)(found) {
                cleaned += &text[copied..start];
                cleaned += &self.replacement(&found[..length]);
                (copied, at) = (start + length, start + length);
            } else {
                // A card's number may begin at any group of digits.
                at = text.ceil_char_boundary(start + found.find([' ', '-']).unwrap_or(found.len()).max(1));
            }
        }
        (copied > 0).then(|| cleaned + &text[copied..])
    }

    fn replacement(&self, value: &str) -> String {
        match self.strategy {
            PiiStrategy::Redact | PiiStrategy::Block => format!("[REDACTED_{}]", self.kind.to_uppercase()),
            PiiStrategy::Hash => format!("<{}:{:.8x}>", self.kind, Sha256::digest(value)),
            PiiStrategy::Mask => {
                let count = value.chars().count();
                let hidden = count - (count / 2).min(4);
                "*".repeat(hidden) + &value.chars().skip(hidden).collect::<String>()
            }
        }
    }

    /// Whether there was anything to clean.
    fn clean(&self, blocks: &mut [Block]) -> bool {
        let clean_one = |block: &mut Block| match block {
            Block::Text { text } => self.cleaned(text).map(|cleaned| *text = cleaned).is_some(),
            Block::ToolResult(result) => self.clean(&mut result.blocks),
            _ => false,
        };
        blocks.iter_mut().map(clean_one).filter(|changed| *changed).count() > 0
    }

    fn refusal(&self, found: bool, what: &str) -> Result<()> {
        if found && self.strategy == PiiStrategy::Block {
            return Err(Error::new(
                ErrorKind::Blocked,
                format!("{what} holds personal data ({}), which is blocked", self.kind),
            ));
        }
        Ok(())
    }

    fn clean_from(&self, first: usize, state: &mut State) -> Result<()> {
        let mut found = false;
        for index in first..state.messages().len() {
            let mut message = state.messages()[index].clone();
            if message.role != Role::Assistant && self.clean(&mut message.blocks) {
                state.messages_mut()[index] = message;
                found = true;
            }
        }
        self.refusal(found, "the message")
    }
}

/// The longest start that passes the Luhn check and ends a group, as an expiry date may follow.
fn card_length(found: &str) -> Option<usize> {
    let ends_group = |end: &usize| found.as_bytes().get(*end).is_none_or(|next| !next.is_ascii_digit());
    (13..=found.len()).rev().filter(ends_group).find(|end| {
        let digits: Vec<_> = found[..*end].chars().rev().filter_map(|c| c.to_digit(10)).collect();
        let weigh =
            |(index, digit): (usize, &u32)| if index % 2 == 1 { digit * 2 % 10 + digit / 5 } else { *digit };
        digits.len() >= 13 && digits.iter().enumerate().map(weigh).sum::<u32>() % 10 == 0
    })
}

/// Code is full of `a::b`, so an address must have a digit.
fn address_length(found: &str) -> Option<usize> {
    let is_address =
        |text: &&str| text.contains(|c: char| c.is_ascii_digit()) && text.parse::<IpAddr>().is_ok();
    [found, found.trim_end_matches(':')].into_iter().find(is_address).map(str::len)
}

#[async_trait]
impl Middleware for Pii {
    fn covers_subagents(&self) -> bool {
        true
    }

    async fn before_model(&self, state: &mut State, _: &Context) -> Result<()> {
        // A history that the caller supplied has not been through here before.
        let is_first = state.model_calls == 0 && state.usage().total() == 0;
        let reply = state.messages().iter().rposition(|message| message.role == Role::Assistant);
        self.clean_from(reply.filter(|_| !is_first).unwrap_or(0), state)
    }

    async fn wrap_model_call(
        &self,
        request: ModelRequest,
        context: &Context,
        next: NextModel<'_>,
    ) -> Result<Reply> {
        if !self.in_replies {
            return next.run(request, context).await;
        }
        let mut reply = next.run(request, &context.without_deltas()).await?;
        self.refusal(self.clean(&mut reply.message.blocks), "the model's reply")?;
        context.emit(crate::Event::TextDelta(reply.message.text()));
        Ok(reply)
    }

    /// Here as well as before the model, so that a result is clean before it is offloaded.
    async fn wrap_tool_call(&self, invocation: Invocation, context: &Context, next: NextTool<'_>) -> Output {
        match next.run(invocation, context).await {
            Ok(mut blocks) => {
                let refusal = self.refusal(self.clean(&mut blocks), "the call ran, but its result");
                refusal.map(|()| blocks).map_err(|error| ToolError::new(error.to_string()))
            }
            Err(ToolError::Correctable(message)) => {
                Err(ToolError::new(self.cleaned(&message).unwrap_or(message)))
            }
            other => other,
        }
    }
}
