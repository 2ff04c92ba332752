//! Wildcards within one name.

use std::ops::RangeInclusive;
use std::str::Chars;

#[derive(Debug, Clone)]
pub(super) struct NamePattern(Vec<Token>);

#[derive(Debug, Clone, PartialEq)]
enum Token {
    Literal(char),
    AnyCharacter,
    AnyRun,
    Class { negated: bool, ranges: Vec<RangeInclusive<char>> },
}

impl NamePattern {
    pub(super) fn parse(pattern: &str) -> Self {
        let mut tokens = Vec::new();
        let mut rest = pattern.chars();
        while let Some(character) = rest.next() {
            tokens.push(match character {
                '*' => Token::AnyRun,
                '?' => Token::AnyCharacter,
                '\\' => Token::Literal(rest.next().unwrap_or('\\')),
                '[' => match parse_class(rest.as_str()) {
                    Some((class, after)) => {
                        rest = after;
                        class
                    }
                    None => Token::Literal('['),
                },
                other => Token::Literal(other),
            });
        }
        Self(tokens)
    }

    pub(super) fn matches(&self, name: &str) -> bool {
        if name.starts_with('.') && self.0.first() != Some(&Token::Literal('.')) {
            return false;
        }
        let mut tokens = self.0.iter();
        let mut rest = name.chars();
        // Only the latest `*` ever needs to take more, so one place to go back to is enough.
        let mut retry = None;
        loop {
            match tokens.next() {
                Some(Token::AnyRun) => {
                    retry = Some((tokens.clone(), rest.clone()));
                    continue;
                }
                Some(token) if rest.next().is_some_and(|next| token.accepts(next)) => continue,
                None if rest.as_str().is_empty() => return true,
                _ => {}
            }
            let Some((after_run, unmatched)) = &mut retry else {
                return false;
            };
            if unmatched.next().is_none() {
                return false;
            }
            tokens = after_run.clone();
            rest = unmatched.clone();
        }
    }
}

impl Token {
    fn accepts(&self, character: char) -> bool {
        match self {
            Self::Literal(literal) => *literal == character,
            Self::AnyCharacter | Self::AnyRun => true,
            Self::Class { negated, ranges } => {
                ranges.iter().any(|range| range.contains(&character)) != *negated
            }
        }
    }
}

/// Parses what follows a `[`, and returns `None` if the class is never closed.
fn parse_class(text: &str) -> Option<(Token, Chars<'_>)> {
    let members = text.strip_prefix(['!', '^']);
    let negated = members.is_some();
    let members = members.unwrap_or(text);
    // A `]` in first place is a member.
    let (end, _) = members.char_indices().skip(1).find(|&(_, each)| each == ']')?;
    let mut ranges = Vec::new();
    let mut rest = members[..end].chars();
    while let Some(low) = rest.next() {
        let mut ahead = rest.clone();
        if let (Some('-'), Some(high)) = (ahead.next(), ahead.next()) {
            ranges.push(low..=high);
            rest = ahead;
        } else {
            ranges.push(low..=low);
        }
    }
    Some((Token::Class { negated, ranges }, members[end + 1..].chars()))
}
