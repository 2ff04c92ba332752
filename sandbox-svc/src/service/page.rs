//! Paging, which works the same way for every listing.

use crate::domain::{CallError, validate};

const DEFAULT_SIZE: u32 = 100;
const LARGEST_SIZE: u32 = 1000;
/// The most bytes in one page. Most clients refuse a reply of over 4 MiB.
const PAGE_BYTES: usize = 3 << 20;
/// A page token is this prefix and the last item's position. The prefix leaves room for other kinds of
/// token.
const AFTER: &str = "after:";

pub(super) struct Page<'a> {
    /// The position after which the page begins. It is empty for the first page.
    pub(super) after: &'a str,
    size: u32,
}

impl<'a> Page<'a> {
    pub(super) fn new(size: u32, token: &'a str) -> Result<Self, CallError> {
        let after = if token.is_empty() { "" } else { token.strip_prefix(AFTER).ok_or_else(bad_token)? };
        let size = if size == 0 { DEFAULT_SIZE } else { size.min(LARGEST_SIZE) };
        Ok(Self { after, size })
    }

    /// How many items to fetch. It is one more than a page holds, which shows whether there is a next page.
    pub(super) fn to_fetch(&self) -> u32 {
        self.size + 1
    }

    /// Returns the items that fit in the page, and the token for the next page, which is empty after the
    /// last.
    pub(super) fn cut<T, M: prost::Message>(
        &self,
        fetched: &[T],
        position: impl Fn(&T) -> String,
        describe: impl Fn(&T) -> M,
    ) -> (Vec<M>, String) {
        let mut bytes = 0;
        let fits = |item: &M| {
            bytes += item.encoded_len();
            bytes < PAGE_BYTES
        };
        let items: Vec<M> = fetched.iter().take(self.size as usize).map(describe).take_while(fits).collect();
        let last = fetched[..items.len()].last().filter(|_| items.len() < fetched.len());
        let next_token = last.map(|last| format!("{AFTER}{}", position(last))).unwrap_or_default();
        (items, next_token)
    }
}

pub(super) fn bad_token() -> CallError {
    validate::invalid("`page_token` is not one that this call returned; leave it empty for the first page")
}
