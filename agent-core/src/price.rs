//! Prices of models, and budgets.

use std::{
    fmt,
    ops::Range,
    time::{SystemTime, UNIX_EPOCH},
};

use serde::{Deserialize, Serialize};

use crate::Usage;

pub(crate) const DAY_SECONDS: i64 = 24 * 60 * 60;
/// No call has more tokens than this. A server that claims so must not overflow a sum.
pub(crate) const MOST_TOKENS: u64 = 1 << 32;

/// What a million tokens of one model cost, in a currency of your choice.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Price {
    /// The price of input.
    pub input: f64,
    /// The price of output, with reasoning.
    pub output: f64,
    /// The price of input that is read from the provider's cache, if it is not that of other input.
    pub cache_read: Option<f64>,
    /// The price of input that is written to that cache, if it is not that of other input.
    pub cache_write: Option<f64>,
}

impl Price {
    /// These prices for a million tokens.
    pub fn new(input: f64, output: f64) -> Self {
        Self { input, output, cache_read: None, cache_write: None }
    }

    pub(crate) fn of(self, usage: Usage) -> f64 {
        let cached = usage.cache_read_tokens.saturating_add(usage.cache_write_tokens);
        let parts = [
            (usage.input_tokens.saturating_sub(cached), self.input),
            (usage.cache_read_tokens, self.cache_read.unwrap_or(self.input)),
            (usage.cache_write_tokens, self.cache_write.unwrap_or(self.input)),
            (usage.output_tokens, self.output),
        ];
        parts.iter().map(|(tokens, price)| (*tokens).min(MOST_TOKENS) as f64 * price / 1e6).sum()
    }
}

/// The most that a user or a tenant may spend in each period. The default has no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Budget {
    /// Input and output tokens together.
    pub tokens: Option<u64>,
    /// Cost, in the currency of the prices.
    pub cost: Option<f64>,
    /// When it starts over.
    pub period: BudgetPeriod,
}

/// When a [`Budget`] starts over. Days and months are those of UTC.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum BudgetPeriod {
    /// Each day.
    Day,
    /// Each calendar month.
    #[default]
    Month,
    /// Never.
    Total,
}

impl fmt::Display for BudgetPeriod {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl BudgetPeriod {
    /// The days since 1970 that count at the time `now`.
    pub(crate) fn days(self, now: SystemTime) -> Range<i64> {
        let today = day_of(now);
        let first = match self {
            Self::Day => today,
            Self::Month => {
                let date = humantime::format_rfc3339_seconds(now).to_string();
                today + 1 - date[8..10].parse::<i64>().unwrap_or(1)
            }
            Self::Total => 0,
        };
        first..i64::MAX
    }
}

pub(crate) fn day_of(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs() as i64 / DAY_SECONDS
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_month_starts_on_its_first_day() {
        let at = |text| humantime::parse_rfc3339(text).unwrap();
        for now in ["2028-02-01T00:00:00Z", "2028-02-29T23:59:59Z"] {
            assert_eq!(BudgetPeriod::Month.days(at(now)).start, day_of(at("2028-02-01T12:00:00Z")));
        }
    }

    #[test]
    fn cached_input_is_charged_once() {
        let price = Price { cache_read: Some(0.5), ..Price::new(2.0, 10.0) };
        let million = 1_000_000;
        let usage = Usage {
            input_tokens: 7 * million,
            cache_read_tokens: 4 * million,
            cache_write_tokens: million,
            output_tokens: million,
            reasoning_tokens: million,
        };
        assert_eq!(price.of(usage), 4.0 + 2.0 + 2.0 + 10.0);
    }
}
