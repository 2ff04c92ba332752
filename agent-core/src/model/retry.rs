//! How long to wait before sending a request again.

use std::time::{Duration, SystemTime};

use reqwest::header::HeaderMap;

use super::failure::Failure;

const FIRST_DELAY: Duration = Duration::from_millis(500);
const LONGEST_DELAY: Duration = Duration::from_secs(32);
/// The waits before this many retries add up to over a minute, which is the period of most rate limits.
const PATIENT_RETRIES: u32 = 8;
/// A server that is down or broken is reported sooner.
pub(super) const FEW_RETRIES: u32 = 2;
/// A server that asks for a longer wait is better reported than waited for.
const LONGEST_REQUESTED_DELAY: Duration = Duration::from_secs(120);

/// The wait after `failure`, or `None` if the request should not be sent again.
pub(super) fn delay(failure: &Failure, retries_so_far: u32, most_retries: Option<u32>) -> Option<Duration> {
    let usual = if failure.is_worth_waiting { PATIENT_RETRIES } else { FEW_RETRIES };
    let delay = match failure.retry_after {
        // A server that goes on asking for a moment's wait must not use up the retries before its limit is lifted.
        Some(asked) if !asked.is_zero() && retries_so_far >= FEW_RETRIES => {
            asked.max(backoff(retries_so_far))
        }
        asked => asked.unwrap_or_else(|| backoff(retries_so_far)),
    };
    let may_retry = failure.retryable && retries_so_far < most_retries.unwrap_or(usual);
    (may_retry && delay <= LONGEST_REQUESTED_DELAY).then_some(delay)
}

fn backoff(retries_so_far: u32) -> Duration {
    let full = FIRST_DELAY.saturating_mul(2u32.saturating_pow(retries_so_far)).min(LONGEST_DELAY);
    // Up to a quarter less, so that runs which failed together do not return together.
    let random = f64::from(uuid::Uuid::new_v4().as_bytes()[0]) / 255.0;
    full.mul_f64(1.0 - random / 4.0)
}

/// The wait that a response asks for.
pub(super) fn requested_delay(headers: &HeaderMap) -> Option<Duration> {
    let header = |name| headers.get(name)?.to_str().ok();
    let number =
        |name, unit: f64| Duration::try_from_secs_f64(header(name)?.parse::<f64>().ok()? / unit).ok();
    let date =
        || httpdate::parse_http_date(header("retry-after")?).ok()?.duration_since(SystemTime::now()).ok();
    number("retry-after-ms", 1000.0).or_else(|| number("retry-after", 1.0)).or_else(date)
}

/// The server's own verdict on a retry.
pub(super) fn should_retry(headers: &HeaderMap) -> Option<bool> {
    headers.get("x-should-retry")?.to_str().ok()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backoff_doubles_up_to_its_cap() {
        for (retries, full) in [(0, 0.5), (1, 1.0), (3, 4.0), (6, 32.0), (7, 32.0), (u32::MAX, 32.0)] {
            let seconds = backoff(retries).as_secs_f64();
            assert!((full * 0.75..=full).contains(&seconds), "{seconds} s after {retries} retries");
        }
    }

    #[test]
    fn the_default_retries_outlast_a_limit_for_each_minute() {
        for body in ["slow down", "Please try again in 20ms."] {
            let failure = Failure::of_status(429, body, None, None);
            let waits = (0..).map_while(|retries| delay(&failure, retries, None));
            assert!(waits.sum::<Duration>() > Duration::from_secs(65), "{body}");
        }
    }

    #[test]
    fn an_unusable_retry_after_is_ignored() {
        for value in ["-1", "NaN", "inf", "soon", "", "Sun, 06 Nov 1994 08:49:37 GMT"] {
            let headers = HeaderMap::from_iter([(reqwest::header::RETRY_AFTER, value.parse().unwrap())]);
            assert_eq!(requested_delay(&headers), None, "{value}");
        }
    }
}
