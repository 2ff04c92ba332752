//! The kinds of personal data, and what takes the place of each.

use std::{
    net::IpAddr,
    ops::Range,
    sync::{Arc, Mutex, PoisonError},
};

use regex::Regex;
use regex_automata::{
    Anchored, Input,
    hybrid::dfa::{Cache, DFA},
};
use sha2::{Digest, Sha256};

use crate::{Error, Result};

const HASH_DIGITS: usize = 8;

/// Takes one kind of personal data out of prompts, decisions, tool results and replies, before they
/// are stored, shown or sent to a model. It binds subagents and background tasks too. It goes by
/// patterns, so data in another spelling or in an image gets through.
///
/// Add it to the agent itself. If other middleware calls one of its hooks, the run fails.
#[derive(Clone, Debug)]
#[must_use]
pub struct Pii {
    kind: String,
    pattern: Regex,
    /// The same pattern, in a form that can tell whether more text could complete a match.
    automaton: Option<Arc<(DFA, Mutex<Cache>)>>,
    /// The length of the part of a match that really is of the kind, if any is.
    confirm: fn(&str) -> Option<usize>,
    strategy: PiiStrategy,
    replies: Replies,
}

/// What happens to the model's own words.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Replies {
    Kept,
    CleanedAsTheyStream,
    CheckedWhole,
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
    /// A message ends the run with [`ErrorKind::Blocked`](crate::ErrorKind::Blocked); a result becomes an error.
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
        let automaton = DFA::builder().configure(DFA::config().unicode_word_boundary(true)).build(pattern);
        let automaton = automaton.ok().map(|automaton| {
            let cache = Mutex::new(automaton.create_cache());
            Arc::new((automaton, cache))
        });
        let pattern = Regex::new(pattern)
            .map_err(|error| Error::config(format!("the pattern for {kind} is wrong: {error}")))?;
        let confirm = |found: &str| Some(found.len()).filter(|length| *length > 0);
        Ok(Self {
            kind: kind.into(),
            pattern,
            automaton,
            confirm,
            strategy: PiiStrategy::default(),
            replies: Replies::CleanedAsTheyStream,
        })
    }

    /// What to do with a find.
    pub fn strategy(self, strategy: PiiStrategy) -> Self {
        Self { strategy, ..self }
    }

    /// Holds each of the model's replies back until it is whole, so that [`PiiStrategy::Block`]
    /// refuses replies too. Otherwise they are cleaned as they stream.
    pub fn in_replies(self) -> Self {
        Self { replies: Replies::CheckedWhole, ..self }
    }

    /// Leaves the model's replies as they are, as when it is to give out an address from its system prompt.
    pub fn not_in_replies(self) -> Self {
        Self { replies: Replies::Kept, ..self }
    }

    pub(crate) fn kind(&self) -> &str {
        &self.kind
    }

    pub(crate) fn blocks(&self) -> bool {
        self.strategy == PiiStrategy::Block
    }

    pub(crate) fn covers_replies(&self) -> bool {
        self.replies != Replies::Kept
    }

    pub(crate) fn checks_whole_replies(&self) -> bool {
        self.replies == Replies::CheckedWhole
    }

    pub(crate) fn acts_as(&self, other: &Self) -> bool {
        self.kind == other.kind && self.strategy == other.strategy
    }

    /// Finds the ranges that hold data of this kind, from the byte `from` on.
    pub(crate) fn finds(&self, text: &str, from: usize) -> Vec<Range<usize>> {
        let mut finds = Vec::new();
        let mut at = from;
        while let Some(found) = (at < text.len()).then(|| self.pattern.find_at(text, at)).flatten() {
            let start = found.start();
            let found = found.as_str();
            if let Some(length) = (self.confirm)(found) {
                at = start + length;
                finds.push(start..at);
            } else {
                // A card's number may begin at any group of digits.
                at = text.ceil_char_boundary(start + found.find([' ', '-']).unwrap_or(found.len()).max(1));
            }
        }
        finds
    }

    /// The first place, from the byte `from` on, at which more text could make or change a match.
    pub(crate) fn first_open_match(&self, text: &str, from: usize) -> usize {
        let Some((automaton, cache)) = self.automaton.as_deref().filter(|_| !self.checks_whole_replies())
        else {
            return from;
        };
        let mut cache = cache.lock().unwrap_or_else(PoisonError::into_inner);
        let mut starts = (from..text.len()).filter(|start| text.is_char_boundary(*start));
        // Where the automaton cannot tell, the text is held back.
        let open = starts.find(|start| is_open(automaton, &mut cache, text, *start).unwrap_or(true));
        open.unwrap_or(text.len())
    }

    pub(crate) fn label(&self) -> String {
        format!("[REDACTED_{}]", self.kind.to_uppercase())
    }

    pub(crate) fn replacement(&self, value: &str) -> String {
        match self.strategy {
            PiiStrategy::Redact | PiiStrategy::Block => self.label(),
            PiiStrategy::Hash => {
                format!("<{}:{:.HASH_DIGITS$}>", self.kind, hex::encode(Sha256::digest(value)))
            }
            PiiStrategy::Mask => {
                let count = value.chars().count();
                let hidden = count - (count / 2).min(4);
                "*".repeat(hidden) + &value.chars().skip(hidden).collect::<String>()
            }
        }
    }

    /// Where the text has this kind's labels and hashes, in which a pattern must find nothing more.
    pub(crate) fn placeholders(&self, text: &str) -> Vec<Range<usize>> {
        let label = self.label();
        let mut all: Vec<_> = text.match_indices(&label).map(|(at, _)| at..at + label.len()).collect();
        if self.strategy == PiiStrategy::Hash {
            let opening = format!("<{}:", self.kind);
            let hashes = text.match_indices(&opening).map(|(at, _)| at..at + opening.len() + HASH_DIGITS + 1);
            all.extend(hashes.filter(|hash| text.get(hash.clone()).is_some_and(|hash| hash.ends_with('>'))));
        }
        all
    }
}

/// Whether a match that begins at `start` could go on past the end of the text.
fn is_open(automaton: &DFA, cache: &mut Cache, text: &str, start: usize) -> Option<bool> {
    let input = Input::new(text).range(start..).anchored(Anchored::Yes);
    let mut state = automaton.start_state_forward(cache, &input).ok()?;
    for byte in text[start..].bytes() {
        state = automaton.next_state(cache, state, byte).ok().filter(|state| !state.is_quit())?;
        if state.is_dead() {
            return Some(false);
        }
    }
    Some(true)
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
