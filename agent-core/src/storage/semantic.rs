//! Searching by meaning: what is embedded of a value, and how a passage is compared with a query.

use std::ops::Range;

use async_trait::async_trait;

use super::Store;
use crate::{Error, ErrorKind, Result};

/// Only this much of the start of a value is searched.
pub(super) const SEARCHED_BYTES: usize = 1 << 20;
/// Some servers take no more texts than this in one request.
pub(super) const PASSAGES_AT_ONCE: usize = 32;
/// This fits the smallest usual models, which read 256 tokens.
const PASSAGE_BYTES: usize = 600;
/// A passage is not cut shorter than this, since a heading alone says little.
const SHORTEST_BYTES: usize = 80;
const QUERY_BYTES: usize = 2000;

/// A model that turns texts into vectors, which lie close together if the texts mean much the same.
#[async_trait]
pub trait Embedder: Send + Sync {
    /// Names the model with its settings. An index is rebuilt when this changes.
    fn name(&self) -> String;

    /// The vector of a text that is looked for.
    async fn embed_query(&self, text: &str) -> Result<Vec<f32>>;

    /// The vectors of up to 32 stored texts, in their order. If one is too long for the model, it fails with
    /// [`ModelRejected`](ErrorKind::ModelRejected), and is then given shorter ones.
    async fn embed_passages(&self, texts: &[&str]) -> Result<Vec<Vec<f32>>>;
}

/// What [`Store::search`] found.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct SearchResults {
    /// One hit for each value, closest first.
    pub hits: Vec<SearchHit>,
    /// How many values were not searched in full, because they are binary, over 1 MiB, not indexed yet, or came
    /// when their namespace had 50,000 passages already.
    pub unsearched: u64,
}

impl SearchResults {
    pub(crate) fn keep_best(&mut self, limit: usize) {
        self.hits.sort_by(|a, b| b.score.total_cmp(&a.score).then_with(|| a.key.cmp(&b.key)));
        self.hits.truncate(limit);
    }
}

/// The passage of one value that is closest to a query.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct SearchHit {
    /// The value's key.
    pub key: String,
    /// The line on which the passage begins, counted from 1.
    pub line: u64,
    /// The passage.
    pub text: String,
    /// The cosine similarity, from -1 to 1.
    pub score: f32,
}

/// The text of one value, and the vectors of its passages once they are known.
pub(super) struct Document {
    text: String,
    pub(super) is_partial: bool,
    pub(super) passages: Vec<(Range<usize>, Vec<f32>)>,
}

impl Document {
    /// `start` must have more than [`SEARCHED_BYTES`], if the value has.
    pub(super) fn new(start: &[u8]) -> Self {
        let is_text = matches!(berth_files::read_bytes("", start, 0, 0), Ok(berth_files::Content::Text(_)));
        // A PDF can be all ASCII, but that is not its text.
        let is_text = is_text && !start.starts_with(b"%PDF-");
        let searched = &start[..start.len().min(SEARCHED_BYTES)];
        let text = if is_text { berth_files::text_of(searched) } else { String::new() };
        let is_partial = !start.is_empty() && (!is_text || start.len() > SEARCHED_BYTES);
        Self { text, is_partial, passages: Vec::new() }
    }

    /// Stands for a value for which the index has no room.
    pub(super) fn left_out() -> Self {
        Self { text: String::new(), is_partial: true, passages: Vec::new() }
    }

    pub(super) fn passage_count(&self) -> usize {
        self.text.len() / PASSAGE_BYTES + 1
    }

    pub(super) fn hit(&self, key: String, range: Range<usize>, score: f32) -> Option<SearchHit> {
        let line = self.text.get(..range.start)?.matches('\n').count() as u64 + 1;
        Some(SearchHit { key, line, text: self.text.get(range)?.into(), score })
    }
}

/// Cuts a text into passages of up to `most` bytes, at the widest gaps that it has.
fn split(text: &str, within: Range<usize>, most: usize) -> Vec<Range<usize>> {
    let mut passages = Vec::new();
    let mut rest = text[within.clone()].trim_start();
    while !rest.is_empty() {
        let window = &rest[..rest.floor_char_boundary(most)];
        let skipped = window.floor_char_boundary(SHORTEST_BYTES.min(most / 2));
        let tail = &window[skipped..];
        let paragraph = ["\n\n", "\n\r\n"].iter().filter_map(|gap| tail.find(gap)).min();
        let smaller_gap =
            || ["\n", ". ", "。", " "].iter().find_map(|gap| Some(tail.rfind(gap)? + gap.len()));
        let cut = if window.len() == rest.len() { paragraph } else { paragraph.or_else(smaller_gap) };
        let length = cut.map_or(window.len(), |cut| skipped + cut);
        let start = within.end - rest.len();
        passages.push(start..start + window[..length].trim_end().len());
        rest = rest[length..].trim_start();
    }
    passages
}

/// Returns the query's vector, with a length of 1.
pub(super) async fn query_vector(embedder: &dyn Embedder, query: &str) -> Result<Vec<f32>> {
    if query.trim().is_empty() || query.len() > QUERY_BYTES {
        return Err(Error::config(format!(
            "a query must have 1 to {QUERY_BYTES} bytes; say what to look for"
        )));
    }
    unit(embedder.embed_query(query).await?, None)
}

/// Fills in the passages of each document, with vectors that have `dimensions` numbers.
pub(super) async fn embed(
    embedder: &dyn Embedder,
    documents: &mut [Document],
    dimensions: usize,
) -> Result<()> {
    let mut all = Vec::new();
    for (index, Document { text, .. }) in documents.iter().enumerate() {
        all.extend(split(text, 0..text.len(), PASSAGE_BYTES).into_iter().map(|range| (index, range)));
    }
    let mut batches: Vec<Vec<_>> = all.chunks(PASSAGES_AT_ONCE).map(<[_]>::to_vec).collect();
    while let Some(batch) = batches.pop() {
        let texts: Vec<_> =
            batch.iter().map(|(index, range)| &documents[*index].text[range.clone()]).collect();
        match embedder.embed_passages(&texts).await {
            Ok(vectors) if vectors.len() == batch.len() => {
                for ((index, range), vector) in batch.into_iter().zip(vectors) {
                    documents[index].passages.push((range, unit(vector, Some(dimensions))?));
                }
            }
            Ok(_) => return Err(invalid("gave more or fewer vectors than it was given texts")),
            // One passage that the server refuses must not keep the others out of the index.
            Err(error) if error.kind() == ErrorKind::ModelRejected => {
                embedder.embed_passages(&["Is the server working?"]).await?;
                match &batch[..] {
                    [(index, range)] if range.len() <= SHORTEST_BYTES => documents[*index].is_partial = true,
                    [(index, range)] => {
                        let halves = split(&documents[*index].text, range.clone(), range.len() / 2);
                        batches.extend(halves.into_iter().map(|half| vec![(*index, half)]));
                    }
                    several => batches.extend(several.chunks(several.len() / 2).map(<[_]>::to_vec)),
                }
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Scales a vector to a length of 1, so that a dot product is a cosine.
fn unit(mut vector: Vec<f32>, dimensions: Option<usize>) -> Result<Vec<f32>> {
    let length = dot(&vector, &vector).sqrt();
    if !length.is_normal() || dimensions.is_some_and(|wanted| wanted != vector.len()) {
        return Err(invalid("gave a vector that is empty, all zeros or of another size than the last"));
    }
    vector.iter_mut().for_each(|number| *number /= length);
    Ok(vector)
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn invalid(what: &str) -> Error {
    Error::new(ErrorKind::InvalidResponse, format!("the embedding model {what}; check that it is one"))
}

pub(super) async fn search_without_index(
    store: &(impl Store + ?Sized),
    namespace: &[String],
    query: &str,
    limit: usize,
    embedder: &dyn Embedder,
) -> Result<SearchResults> {
    let query = query_vector(embedder, query).await?;
    let mut results = SearchResults::default();
    for items in store.list(namespace, "").await?.chunks(PASSAGES_AT_ONCE) {
        let mut documents = Vec::new();
        for item in items {
            documents.push(Document::new(&store.get(namespace, &item.key).await?.unwrap_or_default()));
        }
        embed(embedder, &mut documents, query.len()).await?;
        for (item, document) in items.iter().zip(&documents) {
            let scored = document.passages.iter().map(|(range, vector)| (range.clone(), dot(&query, vector)));
            let best = scored.max_by(|a, b| a.1.total_cmp(&b.1));
            results.hits.extend(best.and_then(|(range, score)| document.hit(item.key.clone(), range, score)));
            results.unsearched += u64::from(document.is_partial);
        }
        results.keep_best(limit);
    }
    Ok(results)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn passages_are_short_and_lose_no_word(text in "[aé漢。. \r\n]{0,900}", most in 40usize..600) {
            let passages = split(&text, 0..text.len(), most);
            prop_assert!(passages.iter().all(|range| (1..=most).contains(&range.len())));
            let joined: String = passages.into_iter().map(|range| &text[range]).collect();
            prop_assert_eq!(joined.replace(char::is_whitespace, ""), text.replace(char::is_whitespace, ""));
        }
    }
}
