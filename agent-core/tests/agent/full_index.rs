//! Searching by meaning in a namespace that has more passages than its index takes.

use agent_core::{Database, Embedder, Result, Store};

/// It only tells the texts that have the word "needle" from the others.
struct Needles;

#[agent_core::async_trait]
impl Embedder for Needles {
    fn name(&self) -> String {
        "needles".into()
    }

    async fn embed_query(&self, text: &str) -> Result<Vec<f32>> {
        Ok(vec![1.0, if text.contains("needle") { 1.0 } else { -1.0 }])
    }

    async fn embed_passages(&self, texts: &[&str]) -> Result<Vec<Vec<f32>>> {
        futures_util::future::try_join_all(texts.iter().map(|text| self.embed_query(text))).await
    }
}

#[tokio::test]
async fn a_full_index_says_what_it_left_out_and_affects_nobody_else() {
    let folder = tempfile::tempdir().unwrap();
    let store = Database::open(folder.path().join("db")).await.unwrap();
    let (full, other) = (["ada".to_owned()], ["bob".to_owned()]);
    let search = async |namespace| store.search(namespace, "needle", 1, &Needles).await.unwrap();
    let ten_thousand_passages = format!("{}\n\n", "x".repeat(90)).repeat(10_000);
    for number in 0..5 {
        store.put(&full, &format!("hay{number}"), ten_thousand_passages.clone().into()).await.unwrap();
        assert_eq!(search(&full).await.unsearched, 0);
    }

    for namespace in [&full, &other] {
        store.put(namespace, "note", "a needle".into()).await.unwrap();
    }
    let found = search(&full).await;
    assert!(found.unsearched == 1 && found.hits[0].key != "note", "{found:?}");
    assert_eq!(search(&other).await.hits[0].key, "note");

    store.remove(&full, "hay0").await.unwrap();
    store.put(&full, "note", "a needle".into()).await.unwrap();
    let found = search(&full).await;
    assert_eq!((found.unsearched, &*found.hits[0].key), (0, "note"));
}
